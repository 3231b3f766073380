"""Which kernel `auto` takes, on a CPU and on GPUs that need not be there."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode

from attn_rewrite.kernels.ops import attend
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.registry import choose
from attn_rewrite.spec import expr
from attn_rewrite.spec.algebra import call, cast
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.expr import AGE, KEY
from tests.support import assert_close, largest_allocation, qkv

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


@pytest.mark.parametrize(
    ("kind", "capability", "changes", "kernel"),
    [
        ("plain", (9, 0), {}, "sdpa"),
        ("causal", (9, 0), {}, "sdpa"),
        ("causal", (8, 6), {}, "triton"),
        ("causal", (9, 0), {"dtype": torch.float32}, "triton"),
        ("mildly causal", (9, 0), {}, "triton"),
        ("padding", (9, 0), {}, "triton"),
        ("softcap", (9, 0), {"dtype": torch.float64}, "tiled"),
        ("plain", (9, 0), {"width": 512}, "tiled"),
    ],
)
def test_on_a_gpu(monkeypatch, kind, capability, changes, kernel):
    pytest.importorskip("triton")
    fake = problem(kind, "cuda", **changes)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    assert choose("auto", fake) == kernel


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
