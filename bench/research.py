"""Attention that no single kernel takes. Batch 2, 4 heads of 64."""

import math
from functools import partial

import torch
from torch import Tensor

from bench.work import Work

HEADS, WIDTH = 4, 64


def mixed_heads(q: Tensor, k: Tensor, v: Tensor, mix: Tensor) -> Tensor:
    p = torch.einsum("bhij,hg->bgij", q @ k.mT / 8, mix).softmax(-1)
    return torch.einsum("bhij,hg->bgij", p, mix) @ v


def top_keys(q: Tensor, k: Tensor, v: Tensor, mix: Tensor) -> Tensor:
    s = q @ k.mT  # sharp, so that a tie at the threshold has no weight
    return s.masked_fill(s < s.topk(32).values[..., -1:], -math.inf).softmax(-1) @ v


def sigmoid(q: Tensor, k: Tensor, v: Tensor, mix: Tensor) -> Tensor:
    return (q @ k.mT / 8 - 7).sigmoid() @ v


def epsilon(q: Tensor, k: Tensor, v: Tensor, mix: Tensor) -> Tensor:
    s = q @ k.mT / 8
    e = (s - s.amax(-1, keepdim=True)).exp()
    return e / (e.sum(-1, keepdim=True) + 1e-3) @ v


def entropy(q: Tensor, k: Tensor, v: Tensor, mix: Tensor) -> Tensor:
    p = (q @ k.mT / 8).softmax(-1)
    return p @ v - (p * (p + 1e-9).log()).sum(-1).mean()


def weights_read(q: Tensor, k: Tensor, v: Tensor, mix: Tensor) -> Tensor:
    p = (q @ k.mT / 8).softmax(-1)
    return _read(p @ v, p)


@torch.compiler.disable
def _read(out: Tensor, weights: Tensor) -> Tensor:
    return out + weights.mean((1, 3))[:, None, :, None]


SPELLINGS = {
    f.__name__.replace("_", " "): f
    for f in (mixed_heads, top_keys, sigmoid, epsilon, entropy, weights_read)
}


def work(name: str, length: int, dtype: torch.dtype, device: str) -> Work:
    random = partial(torch.randn, dtype=dtype, device=device, requires_grad=True)
    qkv = (random(2, HEADS, length, WIDTH) for _ in "qkv")
    return Work(SPELLINGS[name], (*qkv, random(HEADS, HEADS)))
