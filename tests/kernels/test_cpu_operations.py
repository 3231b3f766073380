"""Vector code means what PyTorch means, at infinities, NaN, negative numbers and overflow."""

import pytest
import torch
from llvmlite import ir

from attn_rewrite.internals import threads
from attn_rewrite.kernels.cpu import language as ll
from attn_rewrite.kernels.cpu import pointwise, target
from attn_rewrite.kernels.cpu.pairs import Pairs
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.spec.expr import KEY, QUERY, load
from tests.kernels.operations import VALUES, expressions
from tests.kernels.reference import evaluate_eagerly


def run(emit, *tensors):
    """`emit` is given an array for each tensor."""
    module, index = ir.Module(), ll.type_of(ll.I64)
    with ll.function(module, "f", [index, index, ll.POINTER]):
        emit(*(ll.array_at(ll.value(x.data_ptr()), x.dtype) for x in tensors))
    executable = target.Executable(module, "f", target.host())
    threads.run(executable.address, 1, 0)


@pytest.mark.parametrize("dtype", VALUES, ids=str)
def test_operations_match_torch(dtype):
    values, cases = torch.tensor(VALUES[dtype], dtype=dtype), list(expressions(dtype))
    side = len(values)
    results = [torch.empty(side, side, dtype=x.dtype) for x in cases]

    def emit(source, *outs):
        for row in ll.loop(side):
            pairs = Pairs(None, [])
            pairs.values[load(0, dtype, QUERY)] = source[row].load()
            pairs.values[load(1, dtype, KEY)] = source.load(side)
            for expr, out in zip(cases, outs, strict=True):
                out[row * side].store(pairs(expr).spread(side))

    run(emit, values, *results)
    problem = Problem(None, *[torch.empty(1, side, 1)] * 3)
    for expr, got in zip(cases, results, strict=True):
        want = evaluate_eagerly(expr, problem, [values, values]).expand(got.shape)
        exact = expr.op in ("round", "cast", "div", "sqrt") or not want.is_floating_point()
        rtol = 0 if exact else 4 * torch.finfo(want.dtype).eps
        torch.testing.assert_close(
            got, want, rtol=rtol, atol=0, equal_nan=True, msg=f"{expr}: {{}}".format
        )


@pytest.mark.parametrize(
    ("name", "low", "high", "epsilons"),
    [
        ("exp", -87, 88, 2),
        ("softmax_exp", -86, 0, 12),  # of which 10 are float32's own log2(e), at the far end
        ("tanh", -10, 10, 4),
        ("sigmoid", -80, 80, 3),
        ("log", 1e-3, 1e3, 0.5),
        ("log2", 1e-3, 1e3, 0.5),
        ("log1p", -0.9, 0.9, 0.5),
    ],
)
def test_accuracy(name, low, high, epsilons):
    x, got = torch.linspace(low, high, 2**16), torch.empty(2**16)
    function = pointwise.OPS.get(name, pointwise.softmax_exp)

    def emit(source, out):
        for n in ll.loop(0, len(x), 16):
            out[n].store(function(source[n].load(16)))

    run(emit, x, got)
    want = getattr(torch, name.removeprefix("softmax_"))(x.double())
    torch.testing.assert_close(got.double(), want, rtol=epsilons * 2**-23, atol=0)
