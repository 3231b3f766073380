"""The dropout mask, read off the output: with equal scores and V = I, it is the weights."""

from dataclasses import replace

import pytest
import torch

from attn_rewrite.kernels import ops
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.spec.attention import Attention
from tests.kernels.cases import SCALED, dropped

N, P = 128, 0.3

pytestmark = [
    pytest.mark.usefixtures("quick_interpreter"),
    pytest.mark.parametrize("kernel", ["triton", "tiled"]),
]


def problem_with(seed, device):
    zeros = torch.zeros(2, 2, N, 16, device=device)
    identity = torch.eye(N, device=device).expand(2, 2, N, N)
    seed = torch.tensor(seed, device=device)
    return Problem(Attention(SCALED, dropped(P, 0)), zeros, zeros, identity, None, [seed])


def kept(kernel, seed, device):
    return ops.attend(kernel, problem_with(seed, device)) != 0


def assert_rate(flags, rate):
    deviation = (rate * (1 - rate) / flags.numel()) ** 0.5
    assert abs(flags.double().mean().item() - rate) < 4 * deviation


def test_keep_rate_and_scale(kernel, triton_device):
    weights = ops.attend(kernel, problem_with(1, triton_device))
    assert_rate(weights != 0, 1 - P)
    assert torch.allclose(weights[weights != 0].cpu(), torch.tensor(1 / N / (1 - P)))


def test_independence(kernel, triton_device):
    mask = kept(kernel, 1, triton_device)
    pairs = {
        "batch entries": (mask[0], mask[1]),
        "heads": (mask[:, 0], mask[:, 1]),
        "rows": (mask[..., ::2, :], mask[..., 1::2, :]),
        "columns": (mask[..., ::2], mask[..., 1::2]),
        "calls": (mask, kept(kernel, 2**40 + 12345, triton_device)),
    }
    for a, b in pairs.values():
        assert_rate(a & b, (1 - P) ** 2)


def test_the_seed_alone_fixes_the_mask(kernel, triton_device):
    assert torch.equal(kept(kernel, 7, triton_device).cpu(), kept("tiled", 7, "cpu"))


def test_backward_draws_the_same_mask(kernel, triton_device):
    mask = kept(kernel, 3, triton_device)
    q, k, v = (torch.randn(2, 2, N, 16, device=triton_device, requires_grad=True) for _ in "qkv")
    got = ops.attend(kernel, replace(problem_with(3, triton_device), q=q, k=k, v=v))
    want = ((q @ k.mT / 4).softmax(-1) * mask / (1 - P)) @ v
    grad = torch.randn_like(got)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(x, (q, k, v), grad) for x in (got, want)))
