"""Which pairs a score expression hides, so that kernels may skip them.

A finite fill is a value: a row whose keys are all hidden averages over every one of them. So
"hidden" only promises a score of at most HIDDEN. Skipping is exact for a row whose maximum
exceeds STARVED, because exp(HIDDEN - STARVED) is 0 even in float64. Any other row is *starved*,
and kernels redo it over all keys.
"""

import math
from dataclasses import dataclass
from functools import partial

from attn_rewrite.spec.algebra import all_of, assuming, call, conjuncts
from attn_rewrite.spec.expr import FALSE, KEY_AXIS, QUERY_AXIS, Expr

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
    def of(cls, score: Expr, product: float = SCORE_LIMIT) -> "Visibility":
        by_age, by_key, by_pair = [], [], []
        for condition in conjuncts(call("not", at_most(score, HIDDEN, product))):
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


def at_most(x: Expr, limit: float, product: float = SCORE_LIMIT) -> Expr:
    """A condition, free of the scores, under which `x <= limit`. The limit is negative.

    No query and key have a product beyond `product`.
    """
    low = partial(at_most, product=product)
    match x.op, x.args:
        case "const", _:
            return call("le", x, limit)
        case "where", (c, a, b):
            low_a, low_b = low(a, limit), low(b, limit)
            return (
                call("and", low_a, low_b) if c.depends_on_scores else call("where", c, low_a, low_b)
            )
        case "add", (a, b):
            room_a, room_b = (limit - min(_largest(y, product), SCORE_LIMIT) for y in (b, a))
            return call("or", low(a, room_a), low(b, room_b))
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
