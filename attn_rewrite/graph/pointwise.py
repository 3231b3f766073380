"""ATen's pointwise ops as expressions. A rule takes the op's arguments in the schema's order."""

import math
from collections.abc import Callable
from functools import cache, partial

import torch

from attn_rewrite.graph.nodes import OpaqueError
from attn_rewrite.internals import dispatch
from attn_rewrite.spec.algebra import Term, call, cast
from attn_rewrite.spec.derivative import add, div, lt, mul, neg, sub, where
from attn_rewrite.spec.expr import Expr

Rule = Callable[..., Expr]


def _named(rules: dict[str, Rule | str]) -> dict[str, Rule]:
    """One entry per name. A string stands for the expression op of that name."""
    return {
        name: partial(call, rule) if isinstance(rule, str) else rule
        for names, rule in rules.items()
        for name in names.split()
    }


def _divide(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "trunc":  # towards zero: floor the magnitudes
        magnitude = call("floordiv", call("abs", a), call("abs", b))
        return where(call("xor", lt(a, 0), lt(b, 0)), neg(magnitude), magnitude)
    return call("floordiv" if rounding_mode else "div", a, b)


def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    """Not maximum and minimum, which halve the gradient at a bound."""
    bounds = [bound for bound in (low, high) if bound is not None]
    if x.dtype.is_floating_point and any(bound.constant is None for bound in bounds):
        raise OpaqueError("clamps to a tensor")
    beyond = partial(call, "lt" if _clamp_has_gradient_at_bounds() else "le")
    x = x if low is None else where(beyond(x, low), low, x)
    return x if high is None else where(beyond(high, x), high, x)


@cache
def _clamp_has_gradient_at_bounds() -> bool:
    """It has in torch 2.11 and not in 2.14, and half-precision scores do land on a bound."""
    with dispatch.real_tensors(), torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=0), x)[0])


def _power(x: Expr, exponent: Expr) -> Expr:
    if exponent.constant in (1, 2, 3):
        return x if exponent.constant == 1 else mul(_power(x, sub(exponent, 1)), x)
    if not x.dtype.is_floating_point:
        raise OpaqueError("is an integer power")
    return call("pow", x, exponent)


def _softplus(x: Expr, beta: Term = 1, threshold: Term = 20) -> Expr:
    scaled = mul(x, beta)
    linear = lt(threshold, scaled)  # exp would overflow there, and poison the gradient
    return where(linear, x, div(call("log1p", call("exp", where(linear, 0, scaled))), beta))


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        cubic = add(x, mul(mul(mul(x, x), x), 0.044715))
        curve = call("tanh", mul(cubic, math.sqrt(2 / math.pi)))
    else:
        curve = call("erf", mul(x, math.sqrt(0.5)))
    return mul(mul(x, 0.5), add(curve, 1))


def _extreme(op: str) -> Rule:
    def rule(a: Expr, b: Expr | None = None, *rest: object) -> Expr:
        if b is None or rest:
            raise OpaqueError("is a reduction")
        return call(op, a, b)

    return rule


# Arguments are converted to the result's type.
ARITHMETIC = _named(
    {
        "add": lambda a, b, alpha: add(a, mul(b, alpha)),
        "sub subtract": lambda a, b, alpha: sub(a, mul(b, alpha)),
        "rsub": lambda a, b, alpha: sub(b, mul(a, alpha)),
        "mul multiply": "mul",
        "div divide true_divide": _divide,
        "floor_divide": "floordiv",
        "remainder": "mod",
        "fmod": lambda a, b: sub(a, mul(_divide(a, b, "trunc"), b)),
        "addcmul": lambda a, b, c, value: add(a, mul(mul(b, value), c)),
        "pow": _power,
        "square": lambda x: mul(x, x),
        "reciprocal": lambda x: div(1, x),
        "rsqrt": lambda x: div(1, call("sqrt", x)),
        "neg negative": "neg",
        "abs absolute": "abs",
        "sign": lambda x: sub(cast(lt(0, x), x.dtype), cast(lt(x, 0), x.dtype)),
        "ceil": lambda x: neg(call("floor", neg(x))),
        **{op: op for op in ("floor", "exp", "log", "log2", "log1p", "sqrt")},
        **{op: op for op in ("tanh", "sigmoid", "erf", "sin", "cos")},
        "exp2": lambda x: call("pow", 2, x),
        "relu": lambda x: where(call("le", x, 0), 0, x),
        "leaky_relu": lambda x, slope: where(lt(0, x), x, mul(x, slope)),
        "silu": lambda x: mul(x, call("sigmoid", x)),
        "gelu": _gelu,
        "softplus": _softplus,
        "log_sigmoid": lambda x: neg(_softplus(neg(x))),
        "and iand bitwise_and": "and",
        "or ior bitwise_or": "or",
        "xor ixor bitwise_xor": "xor",
        "bitwise_not": "not",
        "lshift bitwise_left_shift": "shl",
        "rshift bitwise_right_shift": "shr",
    }
)
# Likewise, and the result is one of the arguments, so Python numbers are rounded to its type.
SELECTIONS = _named(
    {
        "where": "where",
        "masked_fill": lambda x, mask, fill: where(mask, fill, x),
        "maximum max": _extreme("maximum"),
        "minimum min": _extreme("minimum"),
        "clamp clip": _clamp,
        "clamp_min": _clamp,
        "clamp_max": lambda x, high: _clamp(x, None, high),
        "hardtanh": lambda x, low, high: where(
            call("le", x, low), low, where(call("le", high, x), high, x)
        ),
    }
)
# Arguments are converted to their common type.
COMPARISONS = _named(
    {
        "eq": "eq",
        "ne not_equal": "ne",
        "lt less": "lt",
        "le less_equal": "le",
        "gt greater": lambda a, b: lt(b, a),
        "ge greater_equal": lambda a, b: call("le", b, a),
        "isinf": lambda x: call(
            "eq", call("abs", x if x.dtype.is_floating_point else cast(x, torch.float32)), math.inf
        ),
        "isnan": lambda x: call("ne", x, x),
    }
)
# Arguments are converted to bool.
LOGIC = _named({f"logical_{op}": op for op in ("and", "or", "xor", "not")})

RULES = ARITHMETIC | SELECTIONS | COMPARISONS | LOGIC
# On booleans, PyTorch's arithmetic saturates.
ON_BOOLEANS = _named({"add maximum max": "or", "mul multiply minimum min": "and"})
