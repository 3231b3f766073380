"""Two ops that keep backward from reading what has changed since forward.

Both are opaque to the compiler, which would remove a `clone` and recompute arithmetic.
"""

from typing import Any

import torch
from torch import Tensor

from attn_rewrite.internals import ambient, operators
from attn_rewrite.internals.library import define_composite_op, define_opaque_op
from attn_rewrite.kernels.storage import chunks, distinct
from attn_rewrite.kernels.triton import kernel as triton

CHUNK = 2**17  # words summed at once on a CPU
_MIXERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D  # odd, with well-spread bits
CHANGED = (
    "a mask or bias of fused attention was changed between forward and backward. Backward reads it"
    " again, and it is too large to copy for each layer: pass a new tensor in place of refilling it"
)


def copied(x: Tensor) -> Tensor:
    """A copy in which what `x` only repeats is stored once."""
    stored = distinct(x)
    return x.clone() if stored is x else stored.clone().expand(x.shape).detach()


def _checksum(x: Tensor) -> Tensor:
    """The sum of each word times a scrambled odd number for its place, modulo 2**64.

    Words have at most 32 bits, so a change escapes with a chance of about 2**-32.
    """
    x = distinct(x)
    x = x.permute(sorted(range(x.dim()), key=lambda dim: -x.stride()[dim]))
    in_one_pass = x.is_cuda and triton.device_obstacle(x.device) is None
    limit = 4 * CHUNK // x.itemsize
    if not x.is_cpu:  # where each call costs more
        limit = x.numel() if in_one_pass and x.is_contiguous() else max(limit, x.numel() // 64)
    total = x.new_zeros((), dtype=torch.int64)
    weights = total.new_empty(0)
    for part in chunks(x, limit) if x.numel() else ():
        words = part.contiguous().view(-1).view(torch.uint8)
        if not (len(words) % 4 or words.storage_offset() % 4):
            words = words.view(torch.int32)
        if in_one_pass:
            added = triton.checksum(words, _MIXERS)
        else:
            weights = weights if len(weights) >= len(words) else _weights(len(words), x.device)
            added = words.long().mul_(weights[: len(words)]).sum()
        total = added.add_(total, alpha=_MIXERS[0])
    return total


def _weights(count: int, device: torch.device) -> Tensor:
    weights = torch.arange(1, 1 + count, device=device)
    for mixer in _MIXERS:
        weights *= mixer
        weights ^= weights >> 29
    return weights.bitwise_or_(1)


def _unchanged(x: Tensor, checksum: Tensor, grad: Tensor) -> Tensor:
    """1. It takes `grad` so that no compiler can move it into forward."""
    operators.assert_async(_checksum(x) == checksum, CHANGED)
    return grad.new_ones(())


class _Snapshot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return _SNAPSHOT_FORWARD(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Watch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, x: Tensor) -> Tensor:
        # One op gives both, or a compiler would put the checksum off until backward.
        result, checksum = _WATCH_FORWARD(result, x)
        ctx.save_for_backward(ambient.saveable(x), checksum)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        return grad * _UNCHANGED(*ctx.saved_tensors, grad.detach()), None


snapshot = define_composite_op("snapshot(Tensor x) -> Tensor", _Snapshot.apply)
_SNAPSHOT_FORWARD = define_opaque_op("snapshot_forward(Tensor x) -> Tensor", copied, copied)
# A copy of `result`, whose backward raises if `x` has changed
watch = define_composite_op(
    "watch(Tensor result, Tensor x) -> Tensor", lambda result, x: _Watch.apply(result, x.detach())
)
_WATCH_FORWARD = define_opaque_op(
    "watch_forward(Tensor result, Tensor x) -> (Tensor, Tensor)",
    real=lambda result, x: (result.clone(), _checksum(x)),
    fake=lambda result, x: (result.clone(), x.new_empty((), dtype=torch.int64)),
)
_UNCHANGED = define_opaque_op(
    "unchanged(Tensor x, Tensor checksum, Tensor grad) -> Tensor",
    real=_unchanged,
    fake=lambda x, checksum, grad: grad.new_empty(()),
)
