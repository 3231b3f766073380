"""Which pairs a score expression hides, so that kernels may skip them.

A finite fill is a value: a row whose keys are all hidden averages over every one of them. So
"hidden" only promises a score of at most HIDDEN. Skipping is exact for a row whose maximum
exceeds STARVED, because exp(HIDDEN - STARVED) is 0 even in float64. Any other row is *starved*,
and kernels redo it over all keys.

A finite mask that is added hides a pair only if no other term lifts it back. `lifts` names those
terms, each call checks them, and where one is large the *wary* reading applies.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from attn_rewrite.spec.algebra import all_of, assuming, call, conjuncts
from attn_rewrite.spec.expr import FALSE, KEY_AXIS, QUERY_AXIS, Expr, walk

HIDDEN = -5e3
STARVED = -4e3
SCORE_LIMIT = 1e8  # the contract's bound on scores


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
    SCORE_LIMIT.
    """
    low = partial(at_most, product=product, wary=wary)

    def room_beside(term: Expr) -> float:
        if wary and any(_terms(term)):
            return -math.inf
        return limit - min(_largest(term, product), SCORE_LIMIT)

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


def lifts(score: Expr) -> tuple[Expr, ...]:
    """The terms of `score` that are added to something which a finite value may hide."""
    found: list[Expr] = []
    for x in walk(score, into=lambda x: x.op != "load"):
        if x.op in ("add", "sub") and x.dtype.is_floating_point:
            a, b = x.args[0], x.args[1] if x.op == "add" else call("neg", x.args[1])
            for mask, other in ((a, b), (b, a)):
                if at_most(mask, -SCORE_LIMIT) is not at_most(mask, -math.inf):
                    found += _terms(other)
    return tuple(dict.fromkeys(found))


def _terms(x: Expr, factor: float = 1.0) -> Iterator[Expr]:
    """What `x * factor` holds besides scores and small constants."""
    match x.op, x.args:
        case "const", _ if (x.constant or 0) * factor <= -HIDDEN:
            return
        case "add" | "sub", (a, b) if x.depends_on_scores or "const" not in (a.op, b.op):
            yield from _terms(a, factor)
            yield from _terms(b, factor if x.op == "add" else -factor)
        case "where" | "maximum" | "minimum", (*_, a, b):
            yield from _terms(a, factor)
            yield from _terms(b, factor)
        case "mul", (a, Expr("const") as c) if x.depends_on_scores:
            yield from _terms(a, factor * (c.constant or 0))
        case "neg", (a,):
            yield from _terms(a, -factor)
        case "round" | "cast" | "detach", (a,) if a.dtype.is_floating_point:
            yield from _terms(a, factor)
        case _ if not x.depends_on_scores:
            yield call("mul", x, factor)


def _largest(x: Expr, product: float) -> float:
    """A bound on the magnitude of `x`."""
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
