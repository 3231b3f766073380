"""Writes, hooks and the caller's state, through Inductor, which removes what protects naively."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import attn_rewrite
from attn_rewrite.graph.replace import protect
from tests.support import Compiled, Fused, ages, assert_declined, assert_fused, leaf, plain, qkv

N = 12


def masked(q, k, v, mask):
    return (q @ k.mT + mask).softmax(-1) @ v


def repeats_a_bank(q, bank):
    k = bank[:, :1].repeat_interleave(3, 1)
    out = plain(q, k, k)
    bank.copy_(q.detach())
    return out


def clones_a_bank(q, bank):
    k = bank.clone()
    out = plain(q, k, k)
    bank.copy_(q.detach())
    return out


def refills_a_bias(q, bank):
    bank[..., :2] = q.detach()[..., :2]
    return masked(q, q, q, bank[..., None, :, 0])


def decays_a_gate(q, bank):
    out = ((q @ q.mT + bank[..., None, :, 0]).softmax(-1).cumsum(-1)) @ q
    bank.mul_(0.5)
    return out


@pytest.mark.parametrize("step", [repeats_a_bank, clones_a_bank, refills_a_bias, decays_a_gate])
def test_backward_reads_what_forward_did(step):
    compiled, q = Compiled(step, compiler="inductor", strict=True), leaf(2, 3, N, 8)

    def gradient(f):
        bank = torch.linspace(-1, 1, q.numel()).view_as(q).clone()
        return torch.autograd.grad(f(q, bank).square().sum() + f(q * -2, bank).square().sum(), q)

    torch.testing.assert_close(gradient(compiled), gradient(step), rtol=1e-4, atol=1e-4)
    assert {site.verified for site in compiled.sites} == {True}


WRITERS = {"torch": lambda x: x, "data": lambda x: x.data, "numpy": torch.Tensor.numpy}


def refilled_gradient(f, through, rows):
    torch.manual_seed(0)
    (q, k, v), mask, loss = qkv(N), torch.zeros(2, 1, rows, N), 0
    for length in (3, 9):
        through(mask)[:], through(mask)[..., length:] = 0, -1e9
        loss = loss + f(q, k, v, mask).square().sum()
    return torch.autograd.grad(loss, (q, k, v))


def two_layers(q, k, v, mask):
    return masked(masked(q, k, v, mask[:, :, :N]), k, v, mask[:, :, :N])


@pytest.mark.parametrize(
    ("function", "rows", "small"), [(masked, 1, 0), (masked, N, 2**20), (two_layers, N, 0)]
)
def test_a_mask_may_be_refilled_where_one_copy_is_cheap(function, rows, small, monkeypatch):
    monkeypatch.setattr(protect, "SMALL", small)
    compiled = Compiled(function, compiler="inductor", strict=True)
    for through in WRITERS.values():
        got, want = (refilled_gradient(f, through, rows) for f in (compiled, function))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_a_large_mask_is_copied_once_for_all_layers_or_not_at_all(monkeypatch):
    monkeypatch.setattr(protect, "SMALL", 0)
    for function, copies in (two_layers, 1), (masked, 0):
        args = *qkv(N), torch.zeros(2, 1, N, N)
        out = Compiled(function, strict=True)(*args)
        saved = out.grad_fn.saved_tensors
        masks = {x.data_ptr() for x in saved if x.shape[-2:] == (N, N)}
        assert len(masks - {args[3].data_ptr()}) == copies


def test_refilling_a_large_mask_raises(monkeypatch):
    monkeypatch.setattr(protect, "SMALL", 0)
    compiled = Compiled(masked, compiler="inductor").matches_eager(*qkv(N), torch.randn(2, 1, N, N))
    for through in WRITERS.values():
        with pytest.raises(RuntimeError, match=r"between forward and backward|inplace operation"):
            refilled_gradient(compiled, through, N)


def hooks_the_keys(q, k, v, table):
    k = k[:, :1].repeat_interleave(3, 1)
    out = plain(q, k, v)
    k.register_hook(lambda grad: grad / 10)
    return out


def hooks_a_bias(q, k, v, table):
    bias = table[ages(N).abs()]
    out = masked(q, k, v, bias)
    bias.register_hook(lambda grad: grad / 10)
    return out


def hooks_upstream(q, k, v, table):
    q = q * table[0]
    q.register_hook(lambda grad: grad.clamp(-1, 1))
    return plain(q, k, v)


@pytest.mark.parametrize("function", [hooks_the_keys, hooks_a_bias, hooks_upstream])
def test_a_hook_acts(function):
    if torch.__version__ < "2.12":
        pytest.skip("Dynamo captures no hook on an intermediate")
    assert_fused(function, *qkv(N), leaf(N), compiler="inductor")


@pytest.mark.parametrize("kernel", ["cpu", "sdpa", "tiled", "triton"])
@pytest.mark.parametrize("position", [-1, 2 * N - 1])
def test_an_index_outside_its_table_raises(kernel, position):
    def attention(q, k, v, table, shift):
        bias = F.embedding(ages(N) + shift, table)[..., 0]
        return masked(q, k, v, bias if kernel != "sdpa" else bias[0])

    if kernel == "triton" and (torch.cuda.is_available() or not pytest.importorskip("triton")):
        pytest.skip("CPU tensors need the interpreter")
    args = *qkv(N), torch.randn(2 * N - 1, 1)
    compiled = Compiled(attention, kernel=kernel).matches_eager(*args, torch.tensor(N - 1))
    assert [site.kernel for site in compiled.sites] == [kernel]
    with pytest.raises(IndexError):
        compiled(*args, torch.tensor(N - 2 if position < 0 else N))


@pytest.mark.parametrize("by_age", [False, True])
def test_a_key_that_another_term_lifts_back_is_read(by_age):
    def attention(q, k, v, keep, lift):
        keep = ages(N) >= 0 if by_age else keep
        return masked(q, k, v, (~keep) * -1e9 + lift * 1e9)

    compiled, keep = Compiled(attention, strict=True), (torch.arange(N) < 3).repeat(N, 1)
    for lift in torch.zeros(N), torch.eye(N)[-1]:
        q, k, v = (x.detach() / 2 for x in qkv(N))
        compiled.matches_eager(q, k, v, keep, lift)


def test_rounding_on_the_way_to_a_site_is_kept():
    def attention(q, slopes, keep):
        return masked(q, q, q, (slopes.bfloat16() * keep.cumsum(-1)).float())

    args = torch.randn(1, 2, 600, 4), torch.rand(2, 1, 1), torch.ones(600, dtype=torch.long)
    assert_fused(attention, *args, compiler="inductor", tolerance=1e-3)


class Counting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        count.data.add_(1)
        return x * count

    @staticmethod
    def backward(ctx, grad):
        return grad, None


CALLS = []


@torch.library.custom_op("attn_rewrite_tests::logged", mutates_args=())
def logged(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(x)
    return x.clone()


logged.register_fake(torch.empty_like)


def test_verification_repeats_no_write_through_data():
    count = torch.zeros(())
    compiled = Compiled(lambda q, k, v: plain(Counting.apply(q, count), k, v))
    compiled(*qkv())
    assert (count.item(), compiled.sites[0].verified) == (1, True)


def test_verification_calls_no_custom_operator():
    CALLS.clear()
    site = assert_fused(lambda q, k, v: plain(logged(q.detach()), k, v), *qkv())
    assert len(CALLS) == 2  # once compiled, and once in eager
    assert "made-up results" in site.findings[0]


@pytest.mark.parametrize("inner", [plain, lambda q, k, v: (q + k + v).softmax(-1)])
def test_a_checkpoint_around_the_compiled_call(inner):
    compiled, args = Compiled(inner, strict=True), qkv()
    got = checkpoint(compiled, *args, use_reentrant=False)
    grads = [torch.autograd.grad(out.square().sum(), args) for out in (got, inner(*args))]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
    assert [site.verified for site in compiled.sites] == [True] * (inner is plain)


AMBIENT = {
    "hooks": lambda: torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, torch.zeros_like),
    "device": lambda: torch.device("meta"),
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "anomalies": torch.autograd.detect_anomaly,
}


@pytest.mark.filterwarnings("ignore:Anomaly")
@pytest.mark.parametrize("state", AMBIENT.values(), ids=AMBIENT)
def test_the_callers_state_does_not_reach_verification(state):
    args, compiled = (*qkv(N), torch.full((N, N), -math.inf).triu()), Compiled(masked)
    graph = torch.fx.symbolic_trace(masked)
    with state():
        compiled(*args)
        _, report = attn_rewrite.rewrite(graph, args)
    assert [site.verified for site in (*compiled.sites, *report.sites)] == [True, True]


@pytest.mark.parametrize("small", [0, 2**20])
def test_a_mask_made_under_inference_mode(small, monkeypatch):
    monkeypatch.setattr(protect, "SMALL", small)
    with torch.inference_mode():
        mask = torch.full((N, N), -1e9).triu(1)
    assert_fused(lambda q, k, v: masked(q, k, v, mask), *qkv(N))


def test_a_gradient_penalty_in_the_graph_is_declined():
    def penalty(q, k, v):
        (grad,) = torch.autograd.grad(plain(q, k, v).square().sum(), q, create_graph=True)
        return grad.square().sum()

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert_declined(penalty, *qkv(), code="second-derivative")


def test_named_modules_are_left_alone():
    class Attend(nn.Module):
        def forward(self, x):
            return plain(x, x, x)

    model = nn.Sequential(nn.Sequential(Attend()), Attend())
    compiled = Compiled(model, exclude="0", strict=True).matches_eager(leaf(2, N, 8))
    assert [(site.module, site.code) for site in compiled.sites] == [
        ("0.0", "excluded"),
        ("1", None),
    ]


def test_scores_far_smaller_than_the_inputs_are_left_alone():
    assert_declined(plain, *qkv(4, batch=(4000,), width=16), code="no-gain", strict=True)
    torch.compiler.reset()
    assert_fused(plain, *qkv(4, batch=(4000,), width=16), dynamic=True)


@pytest.mark.parametrize(
    "way", [partial(Compiled, compiler="inductor"), partial(Fused, at_any_size=True)]
)
@pytest.mark.parametrize("written", range(3))
def test_a_factor_that_eager_copies_may_be_overwritten(way, written):
    """Heads that lie side by side do not fold into a batch, so eager's backward reads a copy."""

    def gradients(f):
        torch.manual_seed(0)
        args = [leaf(2, N, 3, 8).transpose(1, 2) for _ in "qkv"]
        out = f(*args)
        args[written].detach().numpy()[:] = 0
        return torch.autograd.grad(out.square().sum(), args)

    fast = way(plain, strict=True)
    torch.testing.assert_close(gradients(fast), gradients(plain), rtol=1e-4, atol=1e-4)
    assert [site.verified for site in fast.sites] == [True]


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_the_caller_may_write_the_result_before_backward(compiler):
    def gradients(function):
        return torch.autograd.grad(function(*args).add_(args[0]).square().sum(), args)

    args, compiled = qkv(), Compiled(plain, compiler=compiler, strict=True)
    torch.testing.assert_close(gradients(compiled), gradients(plain), rtol=1e-4, atol=1e-4)
    assert [site.verified for site in compiled.sites] == [True]
