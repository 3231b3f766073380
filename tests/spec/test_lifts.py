"""A key under an added finite mask is read whenever its scaled product could lift it back."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import attn_rewrite
from attn_rewrite.kernels import bounds
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.spec import expr
from attn_rewrite.spec.algebra import call, cast
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.expr import AGE, KEY, TRUE
from attn_rewrite.spec.visibility import Lift
from tests.support import Compiled, Fused, ages, assert_close

N, LIFTED = 256, 200  # the keys, and one of them in a block that is wholly masked
S, SCALE, STORED = expr.score(), expr.load(1, torch.float32), expr.load(0, torch.float32, KEY)
CAUSAL = call("where", call("lt", AGE, 0), -1e9, 0.0)

# Each takes the products and a tensor of 100, and makes more than 1e9 of a product of 2.5e7.
SCALINGS = {
    "constant": lambda s, gain: s * 100,
    "negative": lambda s, gain: -s * -100,
    "tensor": lambda s, gain: s * gain,
    "divisor": lambda s, gain: s / (1 / gain),
    "gated": lambda s, gain: F.silu(s) * 100,
    "softplus": lambda s, gain: F.softplus(s) * 100,
    "squared": lambda s, gain: s * s,
}
MASKS = {
    "stored": lambda stored: stored,
    "causal": lambda stored: torch.where(ages(N) < 0, -1e9, 0.0),
}


def inputs(lifted):
    q, k, v = torch.randn(3, 1, 1, N, 8) / 8
    if lifted:
        q[..., 0], k[..., 0], k[..., LIFTED, 0] = 5000, 0, 5000
    return q, k, v, torch.where(torch.arange(N) < N // 2, 0, -1e9), torch.tensor([100.0])


def assert_attends_to_the_lifted_key(rewritten):
    rewritten.matches_eager(*inputs(lifted=False))
    assert [site.verified for site in rewritten.sites] == [True]
    args = inputs(lifted=True)
    v = args[2]
    assert_close(rewritten(*args), v[..., [LIFTED], :].expand_as(v), 1e-6)
    assert len(rewritten.sites) == 1


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_any_scaling(scaling, mask):
    def attention(q, k, v, stored, gain):
        return (SCALINGS[scaling](q @ k.mT, gain) + MASKS[mask](stored)).softmax(-1) @ v

    assert_attends_to_the_lifted_key(Compiled(attention))


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kernel", ["cpu", "sdpa", "tiled", "triton"])
def test_every_kernel(kernel, mask):
    def attention(q, k, v, stored, gain):
        return (q @ k.mT * 100 + MASKS[mask](stored)).softmax(-1) @ v

    if kernel == "triton":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("CPU tensors need the interpreter")
    assert_attends_to_the_lifted_key(Compiled(attention, kernel=kernel))


@pytest.mark.parametrize(
    "way", [Compiled, partial(Fused, at_any_size=True)], ids=["compile", "fuse"]
)
def test_the_lifted_key_gets_its_gradient(way):
    def attention(q, k, v, stored, gain):
        return (q @ k.mT * gain + stored).softmax(-1) @ v

    rewritten = way(attention)
    for lifted in False, True:
        q, k, v, *rest = inputs(lifted)
        rewritten(q, k, v.requires_grad_(), *rest).sum().backward()
    assert {site.verified for site in rewritten.sites} == {True}
    assert_close(v.grad[0, 0, :, 0], N * torch.eye(N)[LIFTED], 1e-6)


def test_a_bias_that_a_tensor_scales_up():
    def attention(q, k, v, stored, gain, bias):
        return ((q @ k.mT + bias) * gain + stored).softmax(-1) @ v

    compiled, args = Compiled(attention), inputs(lifted=False)
    for height in 0, 2.5e7:
        compiled.matches_eager(*args, torch.eye(N)[LIFTED] * height)
    assert [site.verified for site in compiled.sites] == [True]


def test_a_call_by_name():
    q, k, v, bias, _ = inputs(lifted=True)
    out = attn_rewrite.flash_attention(q, k, v, bias=bias, scale=100)
    assert_close(out, v[..., [LIFTED], :].expand_as(v), 1e-6)


def spec_of(scaled, mask, **more):
    return Attention(call("add", scaled, mask), expr.weight(), **more)


@pytest.mark.parametrize(
    "spec",
    [
        spec_of(call("mul", S, 0.125), STORED),
        spec_of(S, STORED),
        spec_of(call("mul", S, cast(call("sigmoid", S), torch.bfloat16)), STORED),
        spec_of(call("log1p", call("exp", S)), STORED),
        spec_of(call("mul", call("tanh", call("mul", S, 100)), 50), STORED),
        spec_of(call("mul", S, 8), CAUSAL),  # the fill is deeper than the largest score
        spec_of(call("mul", S, 100), STORED, largest_product=65504.0),
        spec_of(call("mul", S, SCALE), call("where", call("lt", AGE, 0), -math.inf, 0.0)),
    ],
)
def test_ordinary_scales_skip_with_nothing_to_check(spec):
    assert spec.lifts == ()
    assert {spec.visibility.by_age, spec.visibility.by_key} != {TRUE}


def test_a_large_scale_still_skips_while_the_products_are_small():
    spec = spec_of(call("mul", S, SCALE), STORED)
    assert spec.lifts == (Lift(call("abs", SCALE), times_product=True),)
    for lifted in False, True:
        q, k, v, stored, gain = inputs(lifted)
        k[..., -1, :] = math.nan  # under the mask, where it must not hide the other keys' size
        problem = Problem(spec, q, k, v, None, [stored, gain[0]])
        assert bounds.wary_if_lifted(problem).spec.wary == lifted


def test_a_small_tensor_scale_does_not_read_the_keys(monkeypatch):
    monkeypatch.delattr(bounds, "_longest_row")
    q, k, v, stored, _ = inputs(lifted=True)
    spec = spec_of(call("mul", S, SCALE), STORED)
    problem = Problem(spec, q, k, v, None, [stored, torch.tensor(0.125)])
    assert bounds.wary_if_lifted(problem) is problem
