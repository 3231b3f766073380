"""Every pointwise operation, applied to two operands of awkward values."""

import math

import torch
import triton
import triton.language as tl

from attn_rewrite.kernels.triton.arguments import Call, Operand
from attn_rewrite.kernels.triton.codegen import Module
from attn_rewrite.kernels.triton.program import jitted
from attn_rewrite.spec.algebra import call
from attn_rewrite.spec.expr import KEY, QUERY, load, node
from attn_rewrite.spec.functions import COMPARISONS, FUNCTIONS

SIDE = tl.constexpr(16)
FLOATS = [0, -0.0, 1, -1, 2, 3, -7.5, 0.1, 0.26, -1e-6, 1.00390625, 70000.0, -30]
FLOATS += [math.inf, -math.inf, math.nan]
INTEGERS = [1, -1, 2, -2, 3, -3, 5, 7, -8, 31, 32, 64, 200, -300, 2**31 - 1, 1 - 2**31]
VALUES = {
    torch.float32: FLOATS,
    torch.float64: FLOATS,
    torch.int32: INTEGERS,
    torch.int64: INTEGERS,
    torch.bool: [False, True] * 8,
}
BITWISE = {"and", "or", "xor", "not", "shl", "shr"}
REAL = {"div", "exp", "log", "log2", "log1p", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos"}
UNARY = (REAL - {"div"}) | {"neg", "abs", "floor", "not", "detach"}
BOOLEAN = {"add", "mul", "minimum", "maximum", "and", "or", "xor", "not", "where", "detach"}


def expressions(dtype):
    """Operations on a column, operand 0, and a row, operand 1. Unsimplified."""
    a, b = load(0, dtype, QUERY), load(1, dtype, KEY)
    ops = FUNCTIONS.keys() - (BITWISE if dtype.is_floating_point else REAL)
    for op in sorted(BOOLEAN | COMPARISONS if dtype == torch.bool else ops):
        args = (a,) if op in UNARY else (a, b)
        if op == "where":
            args = (node("lt", torch.bool, a, b), a, b)
        yield node(op, torch.bool if op in COMPARISONS else dtype, *args)
    if dtype == torch.bool:
        return
    for op in "pow", "mod", "floordiv", "maximum":
        for n in (2, 3, 0.5, -math.inf, math.nan) if dtype.is_floating_point else (2, 3, 8):
            value = float(n) if dtype.is_floating_point else n
            yield node(op, dtype, a, node("const", dtype, value=value))
    for name in ("float16", "bfloat16") if dtype.is_floating_point else ("int8", "uint8", "int16"):
        yield node("round", dtype, a, value=name)
    if dtype.is_floating_point:  # casting what no integer holds is undefined
        a = call("where", call("lt", call("abs", a), 1e6), a, 0)
    for other in torch.float32, torch.float64, torch.int32, torch.int64:
        yield node("cast", other, a)


@triton.jit
def apply(out, inputs, FUNCTION: tl.constexpr):
    query, key = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    tl.store(out + query * SIDE + key, FUNCTION(query, key, (), inputs))


def arguments(expr, values):
    """What `apply` takes to evaluate `expr` at every pair of `values`, the result first."""
    module = Module("tl.int32", ())
    module.define("function", [], expr)
    side = len(values)
    inputs = Call((Operand.of(values),) * 2, (), (1,), side, side, side, (), 1)
    return values.new_empty((side, side), dtype=expr.dtype), inputs, jitted(module)["function"]
