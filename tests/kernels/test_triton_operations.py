"""Generated code means what PyTorch means, at infinities, NaN, negative numbers and overflow."""

import pytest
import torch

from attn_rewrite.kernels.problem import Problem
from attn_rewrite.spec.expr import walk
from attn_rewrite.spec.functions import FUNCTIONS
from tests.kernels.reference import evaluate_eagerly

pytest.importorskip("triton")
from attn_rewrite.kernels.triton import compiled
from tests.kernels.operations import VALUES, apply, arguments, expressions


def test_every_function_is_covered():
    used = {x.op for dtype in VALUES for x in walk(*expressions(dtype))}
    assert used >= FUNCTIONS.keys()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", VALUES, ids=str)
def test_operations_match_torch(dtype, triton_device):
    values = torch.tensor(VALUES[dtype], dtype=dtype)
    values = values.to(triton_device)  # a CPU's square root may be an ulp off
    problem = Problem(None, *[values.new_empty(1, len(values), 1)] * 3)
    for expr in expressions(dtype):
        out, *rest = arguments(expr, values)
        apply[(1,)](out, *rest, **compiled._OPTIONS)
        want = evaluate_eagerly(expr, problem, [values, values]).expand(out.shape)
        exact = expr.op in ("round", "cast", "div", "sqrt") or not want.is_floating_point()
        torch.testing.assert_close(
            out,
            want,
            rtol=0 if exact else 16 * torch.finfo(want.dtype).eps,
            atol=0,
            equal_nan=True,
            msg=f"{expr}: {{}}".format,
        )
