"""Sparse masks: exact by default, approximate on request."""

import math

import pytest
import torch
from torch import nn

from attn_rewrite.verify import check
from tests.support import Compiled, ages, assert_close, assert_fused, leaf, plain, qkv

N = 300


def logsparse(age, window=1):
    return (age >= 0) & ((age <= window) | (age & (age - 1) == 0))


class Masked(nn.Module):
    def __init__(self, visible):
        super().__init__()
        self.register_buffer("visible", visible)

    def forward(self, q, k, v):
        n = q.shape[-2]
        return (q @ k.mT / 3).masked_fill(~self.visible[:n, :n], -1e9).softmax(-1) @ v


def inline(q, k, v):
    return (q @ k.mT / 3).masked_fill(~logsparse(ages(q.shape[-2])), -math.inf).softmax(-1) @ v


FIRST = torch.arange(N) < 3
MASKS = {
    "pure": logsparse(ages(N + 50)),
    "both ways": logsparse(ages(N).abs(), 4),
    "restarts": logsparse(ages(N) % 96) & (ages(N) >= 0),
    "global tokens": logsparse(ages(N).abs()) | FIRST | FIRST[:, None],
}


@pytest.mark.parametrize("visible", MASKS.values(), ids=MASKS)
def test_a_sparse_buffer_gets_the_sparse_kernel(visible):
    assert assert_fused(Masked(visible), *qkv(N)).kernel == "cpu-sparse"


def test_a_window_gets_block_skipping():
    site = assert_fused(Masked((ages(N) >= 0) & (ages(N) < 40)), *qkv(N))
    assert (site.kernel, site.recognised[-1][:17]) == ("cpu", "causal, window 40")


@pytest.mark.parametrize("kernel", ["cpu", "tiled"])
@pytest.mark.parametrize("stored", [False, True])
def test_keys_outside_the_pattern_are_never_read(kernel, stored):
    """Were they, their NaN would spread. The tiled kernel takes 128 rows at a time."""
    if stored and kernel == "tiled":
        pytest.skip("it skips by age alone")
    n, rows = 2048 + 128, 128 if kernel == "tiled" else 1
    compiled = Compiled(Masked(logsparse(ages(n))) if stored else inline, kernel=kernel)
    q, k, v = (x.detach() for x in qkv(n, batch=(1,)))
    want = compiled(q, k, v)
    v[:, ~logsparse(ages(n))[-rows:].any(0)] = math.nan
    assert_close(compiled(q, k, v)[:, -rows:], want[:, -rows:], 0)


CHANGES = {
    "in place": lambda model, new: model.visible.copy_(new),
    "through data": lambda model, new: model.visible.data.copy_(new),
    "state dict": lambda model, new: model.load_state_dict({"visible": new}),
    "new tensor": lambda model, new: setattr(model, "visible", new),
}


@pytest.mark.parametrize("kernel", ["auto", "triton"])
@pytest.mark.slow
def test_a_changed_mask_takes_effect_at_once(kernel):
    if kernel == "triton":
        pytest.importorskip("triton")
    device = "cuda" if kernel == "triton" and torch.cuda.is_available() else "cpu"
    model = Masked(logsparse(ages(N))).to(device)
    args = [x.detach().to(device).requires_grad_() for x in qkv(N, batch=(1,))]
    compiled = Compiled(model, kernel=kernel).matches_eager(*args)
    for n, change in enumerate(CHANGES.values()):
        new = logsparse(ages(N) - n)
        new[N - 1 - n, 7 * n :: 5] = True
        change(model, new.to(device))
        compiled.matches_eager(*args)
    assert [site.verified for site in compiled.sites] == [True]


class Layer(nn.Module):
    def __init__(self, causal=False):
        super().__init__()
        self.q, self.kv, self.causal = nn.Linear(8, 8), nn.Linear(8, 16), causal

    def forward(self, x, memory=None, pattern=None):
        k, v = self.kv(x if memory is None else memory).chunk(2, -1)
        s = self.q(x) @ k.mT
        if self.causal:
            s = s.masked_fill(ages(x.shape[1]) < 0, -math.inf)
        if pattern is not None:
            s = s.masked_fill(~pattern, -math.inf)
        return s.softmax(-1) @ v


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 3])
def test_approximation_is_the_model_within_the_pattern(causal, window):
    model, x = Layer(causal), leaf(2, N, 8)
    compiled = Compiled(model, approximate="logsparse", logsparse_window=window)
    got, want = compiled(x), model(x, pattern=logsparse(ages(N).abs(), window or 8))
    assert_close(got, want, 1e-5)
    assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (got, want)), 1e-4)
    (site,) = compiled.sites
    assert (site.approximate, site.verified, site.kernel) == (True, True, "cpu-sparse")
    assert 0.7 < site.weight_lost < 0.97


def test_cross_attention_stays_exact_even_at_equal_lengths():
    site = assert_fused(Layer(), leaf(2, N, 8), leaf(2, N, 8), approximate="logsparse")
    assert not site.approximate


def test_only_the_named_modules_are_approximated():
    model = nn.Sequential(Layer(), nn.Sequential(Layer()), Layer())
    compiled = Compiled(model, approximate="logsparse", logsparse_modules=["1"])
    compiled(leaf(2, N, 8))
    assert [(site.module, site.approximate) for site in compiled.sites] == [
        ("0", False),
        ("1.0", True),
        ("2", False),
    ]


def test_approximate_decoding_lines_up_with_the_cache():
    model, x = Layer(causal=True), leaf(2, N, 8)

    def decode(token, cache):
        k, v = torch.cat([cache, model.kv(token)], 1).chunk(2, -1)
        return (model.q(token) @ k.mT).softmax(-1) @ v

    compiled = Compiled(decode, approximate="logsparse", logsparse_window=3)
    got = compiled(x[:, -1:].detach(), model.kv(x[:, :-1]).detach())
    assert_close(got, model(x, pattern=logsparse(ages(N), 3))[:, -1:], 1e-5)
    assert compiled.sites[0].verified


def test_the_approximation_is_verified_on_sampled_rows(monkeypatch):
    monkeypatch.setattr(check, "BUDGET", 2**12)
    compiled = Compiled(plain, approximate="logsparse")
    compiled(*qkv(200))
    (site,) = compiled.sites
    assert site.approximate and site.verified and site.sampled_rows
