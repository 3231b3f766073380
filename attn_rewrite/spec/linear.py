"""Linear combinations: of softmaxes, which let a kernel normalise last, and of products."""

import math

from attn_rewrite.spec.algebra import call, cast, substitute
from attn_rewrite.spec.expr import Expr, walk


class NotLinearError(ValueError):
    pass


def linear_part(weights: Expr, softmax: Expr) -> Expr | None:
    """The part of `weights` that is proportional to the leaf `softmax`. None stands for zero."""
    match weights.op, weights.args:
        case "weight", _:
            return weights if weights is softmax else None
        case "const", _ if weights.constant == 0:
            return None
        case "add" | "sub", (a, b):
            left, right = linear_part(a, softmax), linear_part(b, softmax)
            if left and right:
                return call(weights.op, left, right)
            return left or (right and (right if weights.op == "add" else call("neg", right)))
        case "mul" | "div", (x, gain) if x.depends_on_scores and not gain.depends_on_scores:
            return (part := linear_part(x, softmax)) and call(weights.op, part, gain)
        case "mul", (gain, x) if x.depends_on_scores and not gain.depends_on_scores:
            return (part := linear_part(x, softmax)) and call("mul", part, gain)
        case "neg", (x,):
            return (part := linear_part(x, softmax)) and call("neg", part)
        case "cast", (x,) if x.dtype.is_floating_point and weights.dtype.is_floating_point:
            return (part := linear_part(x, softmax)) and cast(part, weights.dtype)
        case "where", (condition, a, b):
            left, right = linear_part(a, softmax), linear_part(b, softmax)
            if not (left or right):
                return None
            if not condition.depends_on_scores or _is_nan(condition, softmax):
                return call("where", condition, left or 0, right or 0)
    raise NotLinearError


def _is_nan(condition: Expr, softmax: Expr) -> bool:
    """x != x does not change when x is rescaled, as a kernel's unnormalised weights are."""
    alone = all(part is softmax for part in walk(condition) if part.op == "weight")
    if not (alone and condition.op in ("ne", "eq") and condition.args[0] is condition.args[1]):
        return False
    return linear_part(condition.args[0], softmax) is not None


def as_one_product(score: Expr) -> tuple[Expr, dict[Expr, float]] | None:
    """If `score` reads several products only through one weighted sum of them, that sum.

    Returns `score` over the first product alone, and the weights, of which the first is 1.
    """
    sums = {x: found for x in walk(score, into=lambda x: not _weights(x)) if (found := _weights(x))}
    first, *_ = leaves = [x for x in walk(score) if x.op == "score"]
    if not all(found.get(first) for found in sums.values()):
        return None
    ratios = {tuple(found.get(x, 0) / found[first] for x in leaves) for found in sums.values()}
    if len(ratios) != 1:
        return None
    scaled = {x: call("mul", first, found[first]) for x, found in sums.items()}
    return substitute(score, scaled), dict(zip(leaves, ratios.pop(), strict=True))


def _weights(x: Expr) -> dict[Expr, float]:
    """Of each product, if `x` is a weighted sum of products. Otherwise empty."""
    match x.op, x.args:
        case "score", _:
            return {x: 1.0}
        case "neg", (a,):
            return {leaf: -weight for leaf, weight in _weights(a).items()}
        case "mul", (a, Expr("const") as c) if math.isfinite(c.constant or math.inf):
            return {leaf: weight * (c.constant or 0) for leaf, weight in _weights(a).items()}
        case "add" | "sub", (a, b) if (left := _weights(a)) and (right := _weights(b)):
            sign = 1 if x.op == "add" else -1
            return {leaf: left.get(leaf, 0) + sign * right.get(leaf, 0) for leaf in left | right}
    return {}
