"""Dropout of a stored tensor: the fused kernels' mask, in eager's layout and with no temporary."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from attn_rewrite.kernels import dropout, ops
from attn_rewrite.kernels.cpu import kernel as cpu
from attn_rewrite.kernels.dropout import let_inductor_fuse_dropout, seeded_dropout
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.schedule.dropout import scale_on, threshold_on
from attn_rewrite.kernels.triton import kernel as triton
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.dropout import threshold_and_scale
from tests.kernels.cases import SCALED, dropped

P, SEED = 0.3, 2**61 + 5
LAYOUTS = {
    "dense": lambda x: x,
    "heads inside": lambda x: x.transpose(1, 2),
    "transposed": lambda x: x.mT,
    "batch innermost": lambda x: x.permute(3, 1, 2, 0),
    "with gaps": lambda x: x[:, 1:, ::2, 3:-1],
    "expanded": lambda x: x[:, :1, :, :1].expand(x.shape),
    "one row": lambda x: x.flatten()[::3],
    "one column": lambda x: x[..., 5:6],
}


def as_tensor(p):
    return torch.tensor(p, dtype=torch.float64)


RATES = pytest.mark.parametrize("p", [P, as_tensor(P)], ids=["float", "tensor"])


def expected(x):
    """With equal scores and V = I, attention's result is zero where a weight is dropped."""
    rows, columns = x.numel() // x.shape[-1], x.shape[-1]
    q, k = torch.zeros(1, 1, rows, 1), torch.zeros(1, 1, columns, 1)
    v, spec = torch.eye(columns)[None, None], Attention(SCALED, dropped(P, 0))
    kept = ops.attend("tiled", Problem(spec, q, k, v, None, [torch.tensor(SEED)])) != 0
    wide = x.cpu().to(torch.promote_types(x.dtype, torch.float32))
    return (wide * kept.view(x.shape) * (1 / (1 - P))).to(x)


def assert_as_expected(drop, x):
    got = drop(x, P, torch.tensor(SEED, device=x.device))
    torch.testing.assert_close(got, expected(x), rtol=0, atol=0, equal_nan=True)
    assert got.squeeze().stride() == F.dropout(x).squeeze().stride()


def through_the_op(x, p, seed):
    return seeded_dropout(x, p, True, seed)


@pytest.fixture(params=["op", "in parts", "triton"])
def drop(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
        return triton.dropout
    if request.param == "in parts":
        monkeypatch.setattr(cpu, "host_obstacle", lambda: "it is not installed")
        monkeypatch.setattr(triton, "device_obstacle", lambda device: "it is not installed")
        monkeypatch.setattr(dropout, "_PART", 500)
    return through_the_op


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_mask_is_the_kernels_in_any_layout(drop, layout, triton_device):
    assert_as_expected(drop, LAYOUTS[layout](torch.randn(2, 3, 19, 37, device=triton_device)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_every_type_is_rounded_once_and_a_dropped_nan_stays(drop, dtype, triton_device):
    x = torch.randn(70, 530, dtype=dtype, device=triton_device)  # several tiles and tasks
    x[0] = torch.nan
    assert_as_expected(drop, x)


def test_edge_rates_and_shapes(device):
    x, seed = torch.randn(3, 20, device=device), torch.tensor(SEED, device=device)
    assert seeded_dropout(x, 0.0, True, seed) is seeded_dropout(x, P, False, seed) is x
    assert not seeded_dropout(x, 1.0, True, seed).any()
    assert seeded_dropout(x[:, :0], P, True, seed).shape == (3, 0)
    assert seeded_dropout(x[0, 0], P, True, seed) == expected(x)[0, 0]


@pytest.mark.parametrize("p", [1e-12, 2.5 / 2**32, 3.5 / 2**32, 0.1, 0.5, 1 - 1e-12])
def test_a_tensor_rate_gives_the_same_threshold_and_scale(p):
    got = threshold_on("cpu", as_tensor(p)), scale_on("cpu", torch.float64, as_tensor(p))
    assert tuple(x.item() for x in got) == threshold_and_scale(p)


@RATES
def test_second_derivatives_and_batched_gradients(p, device):
    x = torch.randn(2, 3, 5, dtype=torch.float64, device=device, requires_grad=True)
    seed = torch.tensor(SEED, device=device)

    def cubed(x):
        return seeded_dropout(x, p, True, seed) ** 3

    assert torch.autograd.gradcheck(cubed, x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(cubed, x, check_batched_grad=True)
    out, grads = seeded_dropout(x, p, True, seed), torch.randn(4, *x.shape).to(x)
    (got,) = torch.vmap(lambda g: torch.autograd.grad(out, x, g, retain_graph=True))(grads)
    torch.testing.assert_close(got, torch.stack([*map(expected, grads)]))


def test_each_pass_allocates_only_its_result():
    x, seed = torch.randn(4, 100, 100, requires_grad=True), torch.tensor(SEED)
    with torch.profiler.profile(profile_memory=True) as profile:
        seeded_dropout(x, P, True, seed).backward(x.detach())
    events = profile.profiler.kineto_results.events()
    sizes = [event.nbytes() for event in events if event.name() == "[memory]"]
    assert [size for size in sizes if size > 0] == [x.nbytes, x.nbytes]


@RATES
@pytest.mark.parametrize("pre_dispatch", [True, False])
def test_a_trace_holds_one_op(p, pre_dispatch):
    x = torch.randn(3, 5, requires_grad=True)
    traced = make_fx(through_the_op, pre_dispatch=pre_dispatch)(x, p, torch.tensor(SEED))
    (call,) = [node for node in traced.graph.nodes if node.op == "call_function"]
    assert call.target.overloadpacket is torch.ops.attn_rewrite.dropout


@RATES
def test_inductor_computes_the_same_mask_without_the_op(p, device):
    let_inductor_fuse_dropout()
    compiled = torch.compile(through_the_op, fullgraph=True, dynamic=True)
    x = torch.randn(2, 19, 37, device=device, requires_grad=True)
    seed, grad = torch.tensor(SEED, device=device), torch.randn_like(x)
    torch.testing.assert_close(
        torch.autograd.grad(compiled(x, p, seed), x, grad)[0], expected(grad)
    )
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(compiled(x, p, seed), expected(x))
    assert "attn_rewrite::dropout" not in {event.name for event in profile.events()}


@pytest.mark.gpu
@RATES
def test_a_gpu_is_not_waited_for_and_holds_no_temporary(p):
    x = torch.randn(8, 512, 512, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    seed = torch.tensor(SEED, device="cuda")
    want = expected(x.detach())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = seeded_dropout(x, p, True, seed)
        (grad,) = torch.autograd.grad(out, x, x.detach())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before == 2 * x.nbytes
    assert torch.equal(out, want) and torch.equal(grad, want)
