"""A checkpoint's two passes draw the same mask and save the same tensors, and both save memory."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attn_rewrite
from tests.support import Fused, largest_allocation

N = 512


def attend(q, k, v, bias=0, change=lambda scores: None):
    scores = q @ k.mT / 4 + bias
    change(scores)
    return F.dropout(scores.softmax(-1), 0.3) @ v


class Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, *args):
        ctx.function, ctx.seed = function, int(torch.randint(1000, ()))
        ctx.save_for_backward(*args)
        torch.manual_seed(ctx.seed)
        return function(*args)

    @staticmethod
    def backward(ctx, grad):
        args = [x.detach().requires_grad_(x.requires_grad) for x in ctx.saved_tensors]
        torch.manual_seed(ctx.seed)
        with torch.enable_grad():
            ctx.function(*args).backward(grad)
        return None, *(x.grad for x in args)


class OwnWithoutContext(Own):
    @staticmethod
    def forward(function, *args):
        torch.manual_seed(7)
        return function(*args)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function, ctx.seed = inputs[0], 7
        ctx.save_for_backward(*inputs[1:])


reentrant, hooked = (partial(checkpoint, use_reentrant=x) for x in (True, False))
CHECKPOINTS = {
    "reentrant": reentrant,
    "hooked": hooked,
    "own": Own.apply,
    "hooked in reentrant": lambda f, *args: reentrant(partial(hooked, f), *args),
    "reentrant in hooked": lambda f, *args: hooked(partial(reentrant, f), *args),
    "hooked in hooked": lambda f, *args: hooked(partial(hooked, f), *args),
}
CHANGES = {
    "nothing": lambda scores: None,
    "a hook": lambda scores: scores.requires_grad and scores.register_hook(lambda grad: None),
    "a read without gradients": lambda scores: scores.requires_grad or scores.tolist(),
}


def qkv(device="cpu"):
    return [torch.randn(1, 4, N, 16, device=device, requires_grad=True) for _ in "qkv"]


def assert_one_mask(function, args):
    """The output is linear in v, so <v.grad, v> is <out, out> if both passes dropped the same."""
    out = function(*args)
    out.backward(out.detach())
    assert_close((args[2].grad * args[2]).sum(), out.square().sum(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("checkpointed", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_both_passes_draw_one_mask(checkpointed, change, device):
    fused = Fused(lambda *args: checkpointed(partial(attend, change=change), *args))
    for _ in range(4):
        assert_one_mask(fused, qkv(device))
    assert fused.sites


def test_a_checkpoint_whose_backward_cannot_be_reached_runs_as_written():
    fused = Fused(partial(OwnWithoutContext.apply, attend))
    assert_one_mask(fused, qkv())
    assert [site.code for site in fused.sites] == ["inside-transform"]


class Biased(nn.Module):
    def __init__(self, checkpointed, learns):
        super().__init__()
        self.checkpointed, self.table = checkpointed, nn.Parameter(torch.randn(9, 4), learns)

    def forward(self, q, k, v):
        ages = torch.arange(N)[:, None] - torch.arange(N)
        self.bias = self.table[ages.clamp(-4, 4) + 4].permute(2, 0, 1)
        for _ in range(2):
            v = self.checkpointed(attend, q, k, v, self.bias)
        return v


@pytest.mark.parametrize(
    ("kind", "learns"), [("hooked", True), ("hooked", False), ("reentrant", False)]
)
def test_a_bias_from_outside_is_never_stored(kind, learns):
    fused = Fused(Biased(CHECKPOINTS[kind], learns), strict=True)
    assert_one_mask(fused, qkv())
    assert largest_allocation(lambda: assert_one_mask(fused, qkv())) < N * N * 4


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("checkpointed", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_a_bias_that_is_read_before_backward(checkpointed, learns):
    model = attn_rewrite.fuse(Biased(checkpointed, learns))

    def reading(*args):
        out = model(*args)
        assert model.bias.detach().numpy().shape == (4, N, N)
        return out

    assert_one_mask(reading, qkv())
    assert (model.table.grad is not None) == learns


def test_a_checkpoint_around_a_fused_module_and_another():
    class Attention(nn.Module):
        def forward(self, q, k, v):
            return attend(q, k, v)

    first, second = Fused(Attention()), Attention()
    assert_one_mask(partial(hooked, lambda q, k, v: second(q, k, first(q, k, v))), qkv())
    assert [site.verified for site in first.sites] == [True]


def test_both_passes_agree_at_sizes_around_the_least_that_is_fused():
    class Attention(nn.Module):
        def forward(self, q, k, v):
            return attend(q, k, v)

    fused = Fused(Attention())
    for n in 165, 165, 165, 190:
        args = [torch.randn(1, 8, n, 16, requires_grad=True) for _ in "qkv"]
        assert_one_mask(partial(reentrant, fused) if n == 190 else fused, args)
    assert {site.verified for site in fused.sites} == {True}
