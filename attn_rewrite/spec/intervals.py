"""Bounds on an expression's values, from bounds on its leaves."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from attn_rewrite.spec.algebra import const
from attn_rewrite.spec.expr import Expr


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    def within(self, other: "Interval") -> bool:
        return other.low <= self.low and self.high <= other.high


def interval(root: Expr, known: Mapping[Expr, Interval]) -> Interval:
    """Holds every value of `root` but NaN, given such intervals for the nodes in `known`."""
    found = dict(known)

    def of(x: Expr) -> Interval:
        if x not in found:
            found[x] = _representable(_choice(x, known) if x.op == "where" else _step(x, of), x)
        return found[x]

    return of(root)


def _step(x: Expr, of: Callable[[Expr], Interval]) -> Interval:
    if x.constant is not None:
        return Interval(x.constant, x.constant)
    if x.op not in _RULES or x.dtype == torch.bool:
        return Interval()
    return _RULES[x.op](x, *map(of, x.args))


def _corners(function: Callable[[float, float], float]) -> Callable[..., Interval]:
    """The rule for a function that is monotonic in each argument."""

    def rule(x: Expr, a: Interval, b: Interval) -> Interval:
        values = [function(p, q) for p in a for q in b]
        return Interval() if any(map(math.isnan, values)) else Interval(min(values), max(values))

    return rule


def _cast(x: Expr, a: Interval) -> Interval:
    truncates = x.args[0].dtype.is_floating_point and not x.dtype.is_floating_point
    return Interval() if truncates else a  # NaN may become any integer


def _round(x: Expr, a: Interval) -> Interval:
    """Rounding to a narrower float is monotonic. A narrower integer wraps."""
    if not x.dtype.is_floating_point:
        return Interval()
    stored = getattr(torch, str(x.value))
    return Interval(*(const(float(end), stored).constant or 0.0 for end in a))


def _by_positive(rule: Callable[..., Interval]) -> Callable[..., Interval]:
    return lambda x, a, b: rule(x, a, b) if b.low > 0 else Interval()


_RULES: dict[str, Callable[..., Interval]] = {
    "add": _corners(operator.add),
    "sub": _corners(operator.sub),
    "mul": _corners(operator.mul),
    "minimum": _corners(min),
    "maximum": _corners(max),
    "div": _by_positive(_corners(operator.truediv)),
    "floordiv": _by_positive(_corners(operator.floordiv)),
    "mod": _by_positive(lambda x, a, b: Interval(0, b.high - (not x.dtype.is_floating_point))),
    "neg": lambda x, a: Interval(-a.high, -a.low),
    "abs": lambda x, a: Interval(max(a.low, -a.high, 0), max(-a.low, a.high)),
    "detach": lambda x, a: a,
    "sigmoid": lambda x, a: Interval(0, 1),
    **dict.fromkeys(("tanh", "erf", "sin", "cos"), lambda x, a: Interval(-1, 1)),
    "cast": _cast,
    "round": _round,
}


def _choice(x: Expr, known: Mapping[Expr, Interval]) -> Interval:
    """Each branch of a `where`, given what its condition says. That is what proves a clamp."""
    condition, *branches = x.args
    cases: list[Mapping[Expr, Interval]] = [known, known]
    if condition.op in ("lt", "le") and not condition.args[0].dtype.is_floating_point:
        (a, b), strict = condition.args, condition.op == "lt"
        cases = [_ordered(a, b, strict, known), _ordered(b, a, not strict, known)]
    possible = [
        interval(branch, case)
        for branch, case in zip(branches, cases, strict=True)
        if all(low <= high for low, high in case.values())
    ] or [Interval()]
    return Interval(min(part.low for part in possible), max(part.high for part in possible))


def _ordered(a: Expr, b: Expr, gap: int, known: Mapping[Expr, Interval]) -> dict[Expr, Interval]:
    """`known`, where a + gap <= b."""
    left, right = interval(a, known), interval(b, known)
    return {
        **known,
        a: Interval(left.low, min(left.high, right.high - gap)),
        b: Interval(max(right.low, left.low + gap), right.high),
    }


def _representable(found: Interval, x: Expr) -> Interval:
    """An integer that overflows may be any."""
    if x.dtype.is_floating_point:
        return found
    info = torch.iinfo(x.dtype) if x.dtype != torch.bool else None
    limits = Interval(info.min, info.max) if info else Interval(0, 1)
    return found if found.within(limits) else limits
