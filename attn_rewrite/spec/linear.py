"""Weights as a linear combination of softmaxes, which is what lets a kernel normalise last."""

from attn_rewrite.spec.algebra import call, cast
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
