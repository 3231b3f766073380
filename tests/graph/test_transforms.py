"""Graphs with a torch.func transform: attention outside it is fused, and inside it is reported."""

import pytest
import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp, vjp, vmap
from torch.utils.checkpoint import checkpoint

from tests.support import (
    Compiled,
    Fused,
    assert_declined,
    assert_fused,
    largest_allocation,
    leaf,
    plain,
    qkv,
)


def on_every_pair(function, q):
    """`function(batch, head, query, key)` at each position, as transformers builds its masks."""
    for axis in reversed(range(4)):
        function = vmap(function, tuple(0 if n == axis else None for n in range(4)))
    batch, heads, length, _ = q.shape
    with TransformGetItemToIndex():
        return function(*map(torch.arange, (batch, heads, length, length)))


def masked(q, k, v, present):
    def is_visible(b, h, i, j):
        return i.new_ones((), dtype=torch.bool) & (j <= i) & (j > i - 20) & present[b, j]

    return (q @ k.mT).masked_fill(~on_every_pair(is_visible, q), -1e9).softmax(-1) @ v


def masked_inputs(n):
    return *qkv(n), torch.rand(2, n) > 0.2


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_vmapped_mask(compiler):
    assert_fused(masked, *masked_inputs(37), compiler=compiler)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_vmapped_mask_is_never_stored(dynamic):
    n, compiled = 1500, Compiled(masked, dynamic=dynamic)
    compiled.matches_eager(*masked_inputs(37))
    inputs = masked_inputs(n)
    compiled(*inputs)
    assert [site.rewritten for site in compiled.sites] == [True] * (1 if dynamic else 2)
    assert largest_allocation(lambda: compiled(*inputs).sum().backward()) < n * n


def test_a_vmapped_mask_under_fuse():
    fused = Fused(masked).matches_eager(*masked_inputs(300))
    assert [site.rewritten for site in fused.sites] == [True]


def test_a_vmapped_bias_keeps_its_gradient_and_its_detach():
    def biased(q, k, v, slopes):
        def bias(slope):
            at = torch.arange(q.shape[-2])
            return (slope + slope.detach().square()) * (at[:, None] - at) * torch.tensor(0.1)

        return (q @ k.mT + vmap(bias)(slopes)).softmax(-1) @ v

    assert_fused(biased, *qkv(), leaf(3))


def energy(x):
    return x.sin().square().sum()


def running_sum(x):
    return vmap(lambda y: y.cumsum(0))(x)


def without_gradients(x):
    with torch.no_grad():
        change = grad(energy)(x)
    return x + change


TRANSFORMS = {
    "vmap of a product": vmap(lambda x: x @ x[0, :8] / 4),
    "vmap of a write": lambda x: vmap(lambda y: y.mul_(2))(x.clone()),
    "vmap in a checkpoint": lambda x: checkpoint(running_sum, x, use_reentrant=False),
    "grad": grad(energy),
    "grad under no_grad": without_gradients,
    "vmap of grad": vmap(grad(energy)),
    "jvp": lambda x: jvp(torch.sin, (x,), (x,))[1],
    "vjp": lambda x: vjp(torch.sin, x)[1](x)[0],
    "jacrev": lambda x: x @ jacrev(torch.sin)(x[0, 0, 0]),
    "jacfwd": lambda x: x @ jacfwd(torch.sin)(x[0, 0, 0]),
}


@pytest.mark.parametrize(
    ("name", "compiler"),
    [*((name, "aot_eager") for name in TRANSFORMS), ("vmap of grad", "inductor")],
)
def test_attention_between_two_transforms(name, compiler):
    transform = TRANSFORMS[name]

    def between(q, k, v):
        return transform(plain(transform(q), k, v))

    assert_fused(between, *qkv(), compiler=compiler, fullgraph=True)


def test_attention_between_vjp_and_its_pullback():
    def between(q, k, v):
        q, pullback = vjp(torch.sin, q)
        return pullback(plain(q, k, v))

    assert_fused(between, *qkv(), fullgraph=True)


INSIDE = {
    "vmap": vmap(plain),
    "grad": grad(lambda *args: plain(*args).square().sum()),
    "jvp": lambda *args: jvp(plain, args, args)[1],
}


@pytest.mark.parametrize("name", INSIDE)
def test_attention_inside_a_transform_is_declined_alone(name):
    inside = INSIDE[name]
    assert_declined(lambda *args: inside(*args), *qkv(), code="inside-transform")
    both = Compiled(lambda q, k, v: plain(inside(q, k, v), k, v)).matches_eager(*qkv())
    assert [site.code for site in both.sites] == [None, "inside-transform"]


def test_attention_under_forward_mode_differentiation():
    def tangent(q, k, v):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(plain(forward_ad.make_dual(q, k), k, v)).tangent

    assert_declined(tangent, *(x.detach() for x in qkv()), code="inside-transform")
