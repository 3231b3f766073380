"""Which pairs a score expression hides, so that kernels may skip them.

A finite fill is a value: a row whose keys are all hidden averages over every one of them. So
"hidden" only promises a score of at most HIDDEN. Skipping is exact for a row whose maximum
exceeds STARVED, because exp(HIDDEN - STARVED) is 0 even in float64. Any other row is *starved*,
and kernels redo it over all keys.
"""

from dataclasses import dataclass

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
    def of(cls, score: Expr) -> "Visibility":
        by_age, by_key, by_pair = [], [], []
        for condition in conjuncts(call("not", at_most(score, HIDDEN))):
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


def at_most(x: Expr, limit: float) -> Expr:
    """A condition, free of the scores, under which `x <= limit`. The limit is negative."""
    match x.op, x.args:
        case "const", _:
            return call("le", x, limit)
        case "where", (c, a, b):
            low_a, low_b = at_most(a, limit), at_most(b, limit)
            return call("and", low_a, low_b) if c.live else call("where", c, low_a, low_b)
        case "add", (a, b):  # the other term is at most SCORE_LIMIT
            return call("or", at_most(a, limit - SCORE_LIMIT), at_most(b, limit - SCORE_LIMIT))
        case "sub", (a, b) if not b.live:
            return at_most(call("add", a, call("neg", b)), limit)
        case "mul", (a, Expr("const") as c) if x.live and 0 < (c.constant or 0) < SCORE_LIMIT:
            return at_most(a, limit / (c.constant or 1))
        case "maximum", (a, b):
            return call("and", at_most(a, limit), at_most(b, limit))
        case "minimum", (a, b):
            return call("or", at_most(a, limit), at_most(b, limit))
        case "round" | "cast" | "detach", (a,) if a.dtype.is_floating_point:
            return at_most(a, limit * 1.01)  # rounding moves a value by under 1%
    return call("le", x, limit) if not x.live and _may_be_a_mask(x) else FALSE


def _may_be_a_mask(x: Expr) -> bool:
    """Whether `x` is stored values, rescaled. Scanning ALiBi or a table for fills is wasted."""
    if x.op == "load":
        return "age" not in x.ops and not any("load" in position.ops for position in x.args)
    varying = [arg for arg in x.args if arg.op != "const"]
    return bool(varying) and all(map(_may_be_a_mask, varying))
