"""Which pairs a score expression hides, so that kernels may skip them.

A finite fill is a value: a row whose keys are all hidden averages over every one of them. So
"hidden" only promises a score of at most HIDDEN. Skipping is exact for a row whose maximum
exceeds STARVED, because exp(HIDDEN - STARVED) is 0 even in float64. Any other row is *starved*,
and kernels redo it over all keys.

A finite mask that is added hides a pair only if nothing lifts it back: neither another term, nor
the product once it is scaled. Both are taken to stay below SCORE_LIMIT. `lifts` names those that
might not, each call checks them, and where one is large the *wary* reading applies. For example:

    score / 8 + mask            nothing to check: the contract bounds the product
    score / 8 + bias + mask     `bias` is checked
    score * 100 + mask          100 times the call's largest product is checked
    exp(score) + mask           no multiple of the product bounds it, so only -inf hides
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from attn_rewrite.spec.algebra import all_of, assuming, call, cast, conjuncts, const
from attn_rewrite.spec.expr import FALSE, KEY_AXIS, QUERY_AXIS, Expr, walk
from attn_rewrite.spec.intervals import interval

HIDDEN = -5e3
STARVED = -4e3
SCORE_LIMIT = 1e8  # the contract's bound on products, and the room that is left beside a mask

_ZERO, _ONE, _UNBOUNDED = (const(x, torch.float32) for x in (0.0, 1.0, math.inf))


class Lift(NamedTuple):
    """Something that is added to a mask: `term`, or `term` times the size of a product."""

    term: Expr  # free of the scores
    times_product: bool = False


@dataclass(frozen=True)
class Visibility:
    """A pair is hidden unless all three conditions hold. Each is TRUE when it says nothing."""

    by_age: Expr  # reads only `age` and sizes: causality, windows, LogSparse offsets
    by_key: Expr  # reads the key and batch positions: padding
    by_pair: Expr  # reads anything else: stored masks, documents, blocks
    interior: Expr  # the score where `by_age` holds

    @classmethod
    def of(cls, score: Expr, product: float = SCORE_LIMIT, wary: bool = False) -> "Visibility":
        by_age, by_key, by_pair = [], [], []
        for condition in conjuncts(call("not", at_most(score, HIDDEN, product, wary))):
            if KEY_AXIS not in condition.axes:
                continue  # hides whole rows, which are starved anyway
            if condition.ops.isdisjoint({"axis", "load"}):
                by_age.append(condition)
            elif QUERY_AXIS not in condition.axes:
                by_key.append(condition)
            else:
                by_pair.append(condition)
        ages = all_of(*by_age)
        return cls(ages, all_of(*by_key), all_of(*by_pair), assuming(score, ages))


def at_most(x: Expr, limit: float, product: float = SCORE_LIMIT, wary: bool = False) -> Expr:
    """A condition, free of the scores, under which `x <= limit`. The limit is negative.

    No query and key have a product beyond `product`. Unless `wary`, no term of a sum is beyond
    SCORE_LIMIT, which the caller must check for those in `lifts`.
    """
    low = partial(at_most, product=product, wary=wary)

    def room_beside(term: Expr) -> float:
        gain, unproven = _gain(term), _lifts_in(term, product)
        if gain is _UNBOUNDED:
            return -math.inf
        if not (wary and unproven):
            return limit - min(_largest(term, product), SCORE_LIMIT)
        if unproven == [Lift(gain, times_product=True)] and gain.constant is not None:
            return limit - gain.constant * product
        return -math.inf

    match x.op, x.args:
        case "const", _:
            return call("le", x, limit)
        case "where", (c, a, b):
            low_a, low_b = low(a, limit), low(b, limit)
            return (
                call("and", low_a, low_b) if c.depends_on_scores else call("where", c, low_a, low_b)
            )
        case "add", (a, b):
            return call("or", low(a, room_beside(b)), low(b, room_beside(a)))
        case "sub", (a, b) if not b.depends_on_scores:
            return low(call("add", a, call("neg", b)), limit)
        case "mul", (a, Expr("const") as c) if (
            x.depends_on_scores and 0 < (c.constant or 0) < SCORE_LIMIT
        ):
            return low(a, limit / (c.constant or 1))
        case "maximum", (a, b):
            return call("and", low(a, limit), low(b, limit))
        case "minimum", (a, b):
            return call("or", low(a, limit), low(b, limit))
        case "round" | "cast" | "detach", (a,) if a.dtype.is_floating_point:
            return low(a, limit * 1.01)  # rounding moves a value by under 1%
    return call("le", x, limit) if not x.depends_on_scores and _may_be_a_mask(x) else FALSE


def lifts(score: Expr, product: float = SCORE_LIMIT) -> tuple[Lift, ...]:
    """What `score` adds to something that a finite value may hide, and could exceed SCORE_LIMIT."""
    found: list[Lift] = []
    for x in walk(score, into=lambda x: x.op != "load"):
        if x.op in ("add", "sub") and x.dtype.is_floating_point:
            a, b = x.args[0], x.args[1] if x.op == "add" else call("neg", x.args[1])
            for mask, other in ((a, b), (b, a)):
                may_be_finite = at_most(mask, -SCORE_LIMIT) is not at_most(mask, -math.inf)
                if may_be_finite and _gain(other) is not _UNBOUNDED:
                    found += _lifts_in(other, product)
    return tuple(dict.fromkeys(found))


@lru_cache(1024)
def _lifts_in(x: Expr, product: float) -> list[Lift]:
    """The parts of `x` that only a look at the inputs can show to be below SCORE_LIMIT."""
    found, gain = [Lift(term) for term in _terms(x, const(1.0, x.dtype))], _gain(x)
    if interval(gain, {}).high * product > SCORE_LIMIT:
        found.append(Lift(gain, times_product=True))
    return found


@lru_cache(1024)
def _gain(x: Expr) -> Expr:
    """A `g`, free of the scores, such that the product adds at most `g * abs(product)` to `x`."""
    if not x.depends_on_scores or _reach(x) < math.inf:
        return _ZERO
    if x.op == "score":
        return _ONE
    if bound := _above_softplus(x):
        return _gain(bound)
    if scaled := _as_scaled(x):
        gain, factor = _gain(scaled[0]), call("abs", cast(scaled[1], torch.float32))
        return gain if gain in (_ZERO, _UNBOUNDED) else call("mul", gain, factor)
    if x.op in ("neg", "abs", "round", "cast", "detach"):
        return _gain(x.args[0])
    if x.op in ("add", "sub", "where", "maximum", "minimum"):
        a, b = map(_gain, x.args[-2:])
        if _UNBOUNDED not in (a, b):
            return call("add" if x.op in ("add", "sub") else "maximum", a, b)
    return _UNBOUNDED


def _terms(x: Expr, factor: Expr) -> Iterator[Expr]:
    """What `x * factor` holds besides products and small constants."""
    factor = cast(factor, x.dtype)
    negated = call("neg", factor)
    if x.depends_on_scores and _reach(x) < math.inf:
        yield from _terms(const(_reach(x), x.dtype), call("abs", factor))
        return
    if bound := _above_softplus(x):
        yield from _terms(bound, call("abs", factor))
        return
    if scaled := _as_scaled(x):
        inner, factor = scaled[0], call("mul", scaled[1], factor)
        yield from _terms(inner, factor)
        if all(arg.depends_on_scores for arg in x.args):  # the factor only bounds a magnitude
            yield from _terms(inner, call("neg", factor))
        return
    match x.op, x.args:
        case "const", _ if x.constant == 0 or interval(call("mul", x, factor), {}).high <= -HIDDEN:
            return
        case "add" | "sub", (a, b) if x.depends_on_scores or "const" not in (a.op, b.op):
            yield from _terms(a, factor)
            yield from _terms(b, factor if x.op == "add" else negated)
        case "where" | "maximum" | "minimum", (*_, a, b):
            yield from _terms(a, factor)
            yield from _terms(b, factor)
        case "neg", (a,):
            yield from _terms(a, negated)
        case "abs", (a,) if x.depends_on_scores:
            yield from _terms(a, factor)
            yield from _terms(a, negated)
        case "round" | "cast" | "detach", (a,) if a.dtype.is_floating_point:
            yield from _terms(a, factor)
        case _ if not x.depends_on_scores:
            yield call("mul", x, factor)


def _above_softplus(x: Expr) -> Expr | None:
    """If `x` is log(1 + exp(a)) for a function `a` of the scores, its bound |a| + 1."""
    if x.op == "log1p" and x.args[0].op == "exp" and x.depends_on_scores:
        return call("add", call("abs", x.args[0].args[0]), 1)
    return None


def _as_scaled(x: Expr) -> tuple[Expr, Expr] | None:
    """If `x` is a function of the scores times a factor that is free of them, those two.

    A bounded function of the scores, as in `s * sigmoid(s)`, counts as the constant that bounds it.
    """
    if x.op == "div" and x.depends_on_scores and not x.args[1].depends_on_scores:
        return x.args[0], call("div", 1, x.args[1])
    if x.op == "mul":
        for inner, factor in (x.args, x.args[::-1]):
            if inner.depends_on_scores and not factor.depends_on_scores:
                return inner, factor
            if inner.depends_on_scores and _reach(factor) < math.inf:
                return inner, const(_reach(factor), x.dtype)
    return None


@lru_cache(1024)
def _reach(x: Expr) -> float:
    """A bound on the magnitude of `x` that holds for any inputs, as under a tanh."""
    low, high = interval(x, {})
    return max(-low, high)


def _largest(x: Expr, product: float) -> float:
    """A bound on the magnitude of `x`, in the few forms that often need less than SCORE_LIMIT."""
    match x.op, x.args:
        case "score", _:
            return product if product < SCORE_LIMIT else math.inf
        case "tanh" | "sigmoid", _:
            return 1.0
        case "mul", (a, Expr("const") as c) if c.constant:
            return _largest(a, product) * abs(c.constant)
    return math.inf


def _may_be_a_mask(x: Expr) -> bool:
    """Whether `x` is stored values, rescaled. Scanning ALiBi or a table for fills is wasted."""
    if x.op == "load":
        return "age" not in x.ops and not any("load" in position.ops for position in x.args)
    varying = [arg for arg in x.args if arg.op != "const"]
    return bool(varying) and all(map(_may_be_a_mask, varying))
