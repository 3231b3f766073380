"""Stored masks under `fuse`: read as they were, copied seldom, and with no wait for a GPU."""

import contextlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from attn_rewrite.recording import inputs
from tests.support import Fused, largest_allocation

N = 512
MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


@pytest.fixture(params=["cpu", "as a gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """The CPU also stands in for a device whose values cannot be looked at."""
    if request.param == "as a gpu":
        monkeypatch.setattr(inputs, "can_look_at", lambda x: False)
    return "cuda" if request.param == "cuda" else "cpu"


def qkv(device, grad=False):
    return [torch.randn(2, 2, N, 16, device=device, requires_grad=grad) for _ in "qkv"]


class Layer(nn.Module):
    def forward(self, q, k, v, mask):
        return (q @ k.mT / 4 + mask).softmax(-1) @ v


class Stack(nn.Module):
    """Layers that share masks in turn. `between` is a module that runs after each."""

    def __init__(self, between=None):
        super().__init__()
        self.layers, self.between = nn.ModuleList(Layer() for _ in range(4)), between

    def forward(self, q, k, v, *masks):
        for n, layer in enumerate(self.layers):
            q = layer(q, k, v, masks[n % len(masks)])
            if self.between:
                self.between(masks[0])
        return q


def window(device, width=100):
    ages = torch.arange(N, device=device)[:, None] - torch.arange(N, device=device)
    return torch.where(ages.abs() < width, 0.0, -1e9)


WRITES = {
    "in place": lambda mask: mask.copy_(mask.roll(90, 1)),
    "through data": lambda mask: mask.data.copy_(mask.roll(90, 1)),
    "by index": lambda mask: mask.__setitem__((slice(None), slice(300)), mask[:, 1:301] - 1),
    "as out": lambda mask: torch.maximum(mask, mask.roll(90, 1), out=mask),
}


class Writes(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, mask):
        WRITES[self.kind](mask)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("write", WRITES)
def test_a_mask_that_is_rewritten_between_layers(write, mode, device):
    fused = Fused(Stack(Writes(write)), strict=True)
    with mode():
        for _ in range(3):
            fused.matches_eager(*qkv(device, mode is torch.enable_grad), window(device))
    assert [site.verified for site in fused.sites] == [True]


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_mask_that_is_rewritten_before_it_is_used(write, mode, device):
    def attention(q, k, v, mask):
        scores = q @ k.mT + mask
        write(mask)
        return scores.softmax(-1) @ v

    with mode():
        args = *qkv(device, mode is torch.enable_grad), window(device)
        assert Fused(attention, strict=True).matches_eager(*args).sites[0].verified


def test_a_mask_that_numpy_shares_is_copied():
    def attention(q, k, v):
        scores = q @ k.mT + mask
        array[:] = 0
        return scores.softmax(-1) @ v

    args, mask = qkv("cpu"), window("cpu")
    array, want = mask.numpy(), Layer()(args[0] * 4, *args[1:], mask)
    with torch.no_grad():
        assert_close(Fused(attention, strict=True)(*args), want, rtol=1e-4, atol=1e-4)


def test_a_write_that_nothing_could_see_coming_raises():
    zero = torch.jit.CompilationUnit("def zero(x):\n    x.zero_()\n").zero

    def attention(q, k, v, mask):
        scores = q @ k.mT + mask
        zero(mask)
        return scores.softmax(-1) @ v

    with torch.no_grad(), pytest.raises(RuntimeError, match="changed by compiled code"):
        Fused(attention)(*qkv("cpu"), window("cpu"))


@pytest.mark.parametrize("masks", [1, 2])
def test_layers_share_one_copy_of_each_mask(masks, device):
    fused, saved = Fused(Stack(), strict=True), []
    args = *qkv(device, True), *(window(device, 50 + n) for n in range(masks))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        fused(*args)
    assert len({x.data_ptr() for x in saved if x.numel() == N * N}) == masks


def test_without_gradients_a_mask_is_not_copied():
    fused, args = Fused(Stack(), strict=True), (*qkv("cpu"), window("cpu"))
    with torch.no_grad():
        fused(*args)
        assert largest_allocation(lambda: fused(*args)) < args[-1].nbytes / 2


def test_layers_share_one_map_of_each_mask(monkeypatch, device):
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("CPU tensors need the interpreter")
    calls, block_map = [], inputs.BLOCK_MAP
    monkeypatch.setattr(inputs, "BLOCK_MAP", lambda *args: calls.append(1) or block_map(*args))
    args = [x[:1, :1, :64] for x in qkv(device)] + [window(device, n)[:64, :64] for n in (9, 20)]
    fused = Fused(Stack(), at_any_size=True, kernel="triton", strict=True)
    with torch.no_grad():
        assert_close(fused(*args), fused.function(*args), rtol=1e-3, atol=1e-3)
    assert len(calls) == 2


class Relative(Stack):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(17))

    def forward(self, q, k, v):
        rows, columns = (torch.arange(N, device=q.device) + 0 for _ in "qk")
        bias = self.table[(rows[:, None] - columns).clamp(-8, 8) + 8]
        return super().forward(q, k, v, bias)


def on_a_gpu(kind):
    model, masks = (Stack(), [window("cuda")]) if kind == "stored" else (Relative(), [])
    return Fused(model.cuda(), strict=True), (*qkv("cuda", True), *masks)


@pytest.mark.parametrize("model", [Stack, Relative])
def test_a_warm_call_compares_no_values_where_that_would_wait(model, monkeypatch):
    monkeypatch.setattr(inputs, "can_look_at", lambda x: False)
    fused, args = (
        Fused(model(), strict=True),
        [*qkv("cpu", True), window("cpu")][: 3 + (model is Stack)],
    )
    fused.matches_eager(*args)
    monkeypatch.setattr(torch, "equal", None)
    for _ in range(3):
        fused.matches_eager(*args)
    assert [site.verified for site in fused.sites] == [True]


@contextlib.contextmanager
def no_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["stored", "relative"])
def test_a_warm_call_does_not_wait_for_the_gpu(kind):
    fused, args = on_a_gpu(kind)
    fused.matches_eager(*args)
    with no_waits():
        fused(*args).sum().backward()
    assert [site.verified for site in fused.sites] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["stored", "relative"])
@torch.no_grad()
def test_a_warm_call_can_be_captured(kind):
    (fused, args), graph = on_a_gpu(kind), torch.cuda.CUDAGraph()
    for _ in range(2):
        fused(*args)
    with torch.cuda.graph(graph):
        out = fused(*args)
    for x in args:
        x.copy_(x.flip(-1))
    graph.replay()
    assert_close(out, fused.function(*args), rtol=1e-3, atol=1e-3)
    assert [site.verified for site in fused.sites] == [True]


def test_positions_are_distances_until_they_are_written(monkeypatch, device):
    def attention(q, k, v, shuffles):
        position = torch.arange(N, device=device) + 0
        if shuffles:
            position.data.remainder_(7)
        return (q @ k.mT - (position[:, None] - position).abs() / 9).softmax(-1) @ v

    specs, fused = [], Fused(attention, strict=True)
    monkeypatch.setattr("attn_rewrite.kernels.ops.check_bounds", lambda p: specs.append(p.spec))
    for shuffles in False, False, False, True:
        fused.matches_eager(*qkv(device, True), shuffles)
    assert ["age" in spec.score.ops for spec in dict.fromkeys(specs)] == [True, False]


@pytest.mark.gpu
def test_a_factory_takes_a_gpu_by_its_number():
    def attention(q, k, v):
        future = torch.ones(N, N, device=0, dtype=torch.bool).triu(1)
        return (q @ k.mT).masked_fill(future, -1e9).softmax(-1) @ v, future

    assert Fused(attention, strict=True).matches_eager(*qkv("cuda", True)).sites[0].verified
