"""Which kernel `auto` takes, on a CPU and on GPUs that need not be there."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend

from attn_rewrite.kernels import sdpa
from attn_rewrite.kernels.ops import attend
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.registry import KERNELS, choose
from attn_rewrite.kernels.triton import tiles
from attn_rewrite.spec import expr
from attn_rewrite.spec.algebra import call, cast
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.expr import AGE, KEY
from tests.support import Compiled, assert_close, largest_allocation, leaf, plain, qkv

S = call("mul", expr.score(), 0.125)
SCORES = {
    "plain": S,
    "causal": call("where", call("le", 0, AGE), S, -math.inf),
    "mildly causal": call("where", call("le", 0, AGE), S, -1e4),
    "padding": call("where", expr.load(0, torch.bool, KEY), S, -1e9),
    "distance": call(
        "sub", S, call("mul", cast(call("abs", call("add", AGE, 3)), torch.float32), 0.1)
    ),
    "softcap": call("tanh", S),
}


def problem(kind, device, dtype=torch.bfloat16, width=64):
    with FakeTensorMode():
        q = torch.empty(2, 4, 512, width, dtype=dtype, device=device)
        mask = torch.empty(512, dtype=torch.bool, device=device)
    return Problem(Attention(SCORES[kind], expr.weight()), q, q, q, None, [mask])


@pytest.mark.parametrize("kind", SCORES)
def test_on_a_cpu(kind):
    assert choose("auto", problem(kind, "cpu")) == "cpu"


CUDNN, FLASH, MATH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH


@pytest.mark.parametrize(
    ("kind", "capability", "backend", "changes", "kernel"),
    [
        ("plain", (9, 0), CUDNN, {}, "sdpa"),
        ("causal", (9, 0), CUDNN, {}, "sdpa"),
        ("causal", (12, 0), FLASH, {}, "triton"),
        ("causal", (9, 0), CUDNN, {"dtype": torch.float32}, "triton"),
        ("mildly causal", (9, 0), CUDNN, {}, "triton"),
        ("padding", (9, 0), CUDNN, {}, "triton"),
        ("softcap", (9, 0), MATH, {"dtype": torch.float64}, "tiled"),
        ("plain", (9, 0), MATH, {"width": 512}, "tiled"),
        ("plain", (7, 5), SDPBackend.EFFICIENT_ATTENTION, {"dtype": torch.float16}, "sdpa"),
        ("plain", (7, 5), MATH, {}, "tiled"),
    ],
)
def test_on_a_gpu(monkeypatch, kind, capability, backend, changes, kernel):
    pytest.importorskip("triton")
    fake = problem(kind, "cuda", **changes)
    monkeypatch.setattr(tiles, "is_present", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    monkeypatch.setattr(sdpa, "_asked", lambda *_: backend.value)
    assert choose("auto", fake) == kernel


@pytest.mark.parametrize("heads", [4, 2])
def test_the_gpus_route_through_sdpa_follows_changing_sizes(heads, monkeypatch):
    def attention(q, k, v):
        k, v = (x.repeat_interleave(4 // heads, 1).flatten(0, 1) for x in (k, v))
        return plain(q.flatten(0, 1), k, v)

    monkeypatch.setitem(KERNELS, "sdpa", sdpa.KERNEL._replace(composite=sdpa.through_public_call))
    compiled = Compiled(attention, kernel="sdpa", strict=True)
    for batch, n in (2, 20), (3, 20), (5, 31):
        q, (_, k, v) = leaf(batch, 4, n, 8), qkv(n, batch=(batch, heads))
        compiled.matches_eager(q, k, v)
    assert {site.verified for site in compiled.sites} == {True}


@pytest.mark.parametrize(("queries", "keys"), [(1, 40), (40, 9), (700, 900)])
def test_sdpa_takes_a_bias_by_distance_without_storing_it(queries, keys):
    args = qkv(queries, keys, batch=(1,))
    biased = Problem(Attention(SCORES["distance"], expr.weight()), *args)
    got, want = attend("sdpa", biased), attend("tiled", biased)
    assert_close(got, want, 1e-5)
    for a, b in zip(
        *(torch.autograd.grad(y.square().sum(), args) for y in (got, want)), strict=True
    ):
        assert_close(a, b, 1e-4)
    if queries > 100:
        assert largest_allocation(lambda: attend("sdpa", biased)) < queries * keys * 4
