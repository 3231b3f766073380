"""Every kernel against NumPy in float64 and against eager PyTorch: outputs and all gradients."""

from dataclasses import replace

import pytest
import torch

from attn_rewrite.kernels import ops
from attn_rewrite.kernels.registry import KERNELS
from tests.kernels import reference
from tests.kernels.cases import CASES

# Of the largest magnitude in the tensor. Half-precision kernels round the weights and the scores'
# gradients once each, and then their results.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

pytestmark = pytest.mark.usefixtures("small_tiles", "quick_interpreter")


def run(kernel, problem, grad_out, wanted=()):
    """The output and the gradients, named as the references name them."""
    given = {"q": problem.q, "k": problem.k, "v": problem.v, "sink": problem.sink}
    named = {name: x.detach().requires_grad_() for name, x in given.items() if x is not None}
    numbered = {n: problem.operands[n].detach().requires_grad_() for n in wanted}
    operands = [numbered.get(n, x) for n, x in enumerate(problem.operands)]
    out = ops.attend(kernel, replace(problem, **named, operands=operands))
    leaves = named | numbered
    gradients = torch.autograd.grad(out, list(leaves.values()), grad_out)
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_agree(results, expected, dtype):
    assert results.keys() == expected.keys()
    # A gradient that is zero but for cancellation borrows its scale from the other results.
    sizes = {name: x.nan_to_num(0, 0, 0).abs().max().item() for name, x in expected.items()}
    least = max(sizes.values()) / 16
    for name, want in expected.items():
        want = want.cpu().double()
        atol = TOLERANCE[dtype] * max(sizes[name], least * (name != "out"))
        got = results[name].cpu().double()
        torch.testing.assert_close(
            got, want, rtol=0, atol=atol, equal_nan=True, msg=f"{name}: {{}}".format
        )


def check(kernel, problem, wanted=(), references=(reference.numpy_float64, reference.eager)):
    grad_out = problem.new_output().normal_()
    results = run(kernel, problem, grad_out, wanted)
    assert results["out"].dtype == problem.v.dtype
    for expected in references:
        assert_agree(results, expected(problem, grad_out, wanted), problem.v.dtype)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_case(kernel, name, device):
    if kernel == "triton" and device == "cpu" and torch.cuda.is_available():
        pytest.skip("with a GPU, Triton compiles and does not interpret")
    case = CASES[name]
    problem = case.problem(device, stretch=1 if device == "cpu" else 5)
    why = KERNELS[kernel].obstacle(problem)
    if why and (kernel == "sdpa" or "CPU tensors, and" in why or "not installed" in why):
        pytest.skip(why)
    check(kernel, problem, case.wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize(
    "name", ["causal", "left_padding", "stored_starved", "t5_buckets", "dropout", "logsparse"]
)
def test_long_half_precision(name, width, monkeypatch):
    """With tensor descriptors and the largest tiles."""
    monkeypatch.setattr("attn_rewrite.kernels.triton.descriptors.MIN_PAIRS", 1)
    case = replace(CASES[name], dtype=torch.bfloat16, width=width, value_width=width)
    problem = replace(case, queries=2100, keys=2100).problem("cuda")
    check("triton", replace(problem, q=problem.q / 4), case.wanted, [reference.eager])


@pytest.mark.gpu
def test_more_heads_than_a_grid_axis_holds():
    case = replace(CASES["causal"], batch=(300, 256), queries=9, keys=9)
    check("triton", case.problem("cuda"), references=[reference.eager])


@pytest.mark.parametrize("kernel", ["cpu", "triton"])
def test_a_tables_gradient_is_not_the_rounding_of_the_output(kernel, triton_device):
    """A softmax ignores a constant, so the gradients of a table that covers every key sum to 0."""
    case = replace(CASES["t5_buckets"], dtype=torch.bfloat16)
    problem = case.problem("cpu" if kernel == "cpu" else triton_device)
    if why := KERNELS[kernel].obstacle(problem):
        pytest.skip(why)
    problem = replace(problem, v=problem.v + 30)
    found = run(kernel, problem, problem.new_output().normal_(), case.wanted)[0]
    assert found.sum(0).abs().max() < 0.1 * found.abs().max()
