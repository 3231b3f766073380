"""The kernels' dropout as an op on stored tensors.

It is ATen's dropout with the seed drawn beforehand. Backward is the same op on the gradient, so
no mask is stored.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.internals import compilers, operators
from attn_rewrite.internals.library import define_opaque_op
from attn_rewrite.kernels.cpu import kernel as cpu
from attn_rewrite.kernels.schedule.dropout import Rate, dropped
from attn_rewrite.kernels.triton import kernel as triton

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PART = 2**16  # elements that PyTorch's operators work on at once, at least
_PARTS_ON_A_GPU = 32  # where each call costs more


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(2**62, (), device=device)


def seeded_dropout(x: Tensor, p: Rate, train: bool, seed: Tensor) -> Tensor:
    """`torch.dropout(x, p, train)`, with the mask that the fused kernels draw from `seed`.

    A rate that varies between calls of a graph is a float64 on the CPU, with no dimensions and
    strictly between 0 and 1.
    """
    if isinstance(p, Tensor):
        return _AT_TENSOR_RATE(x, p, train, seed) if train else x
    return _AT_FLOAT_RATE(x, p, train, seed) if train and p else x


def let_inductor_fuse_dropout() -> None:
    """Have Inductor compute the mask in the kernel of a neighbour, such as softmax."""
    for op in _AT_FLOAT_RATE, _AT_TENSOR_RATE:
        compilers.decompose_in_inductor(op, _as_pointwise_ops)


def _as_pointwise_ops(x: Tensor, p: Rate, train: bool, seed: Tensor) -> Tensor:
    rows = torch.atleast_1d(x)
    return dropped(rows, p if train else 0, seed, [0] * rows.dim(), rows.shape).view(x.shape)


def _on_real_tensors(x: Tensor, p: Rate, train: bool, seed: Tensor) -> Tensor:
    if not (train and x.numel()):
        return x.clone()
    if not x.dim():
        return _as_pointwise_ops(x, p, train, seed)
    if x.dtype in _FLOATS and seed.device == x.device:
        if x.is_cpu and cpu.host_obstacle() is None:
            return cpu.dropout(x, float(p), seed)
        if x.is_cuda and triton.device_obstacle(x.device) is None:
            return triton.dropout(x, float(p), seed)
    return _in_parts(x, float(p), seed)


def _in_parts(x: Tensor, p: float, seed: Tensor) -> Tensor:
    """Dropout by PyTorch's operators, whose temporaries are each as large as one part."""
    limit = _PART if x.is_cpu else max(_PART, x.numel() // _PARTS_ON_A_GPU)
    out = torch.empty_like(x)
    for part in _parts(x.shape, limit):
        out[part] = dropped(x[part], p, seed, [run.start for run in part], x.shape)
    return out


def _parts(shape: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cover a tensor of this shape, each with at most `limit` elements."""
    runs = []
    for dim, size in enumerate(shape):
        step = max(1, limit // math.prod(shape[dim + 1 :]))
        runs.append([slice(start, start + step) for start in range(0, size, step)])
    return itertools.product(*runs)


def _with_autograd(x: Tensor, p: Rate, train: bool, seed: Tensor) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        return _Dropout.apply(x, p, train, seed)
    return _without_autograd(x, p, train, seed)


def _without_autograd(x: Tensor, p: Rate, train: bool, seed: Tensor) -> Tensor:
    op = _AT_TENSOR_RATE if isinstance(p, Tensor) else _AT_FLOAT_RATE
    with operators.no_autograd():
        return op(x, p, train, seed)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: Rate, train: bool, seed: Tensor) -> Tensor:
        if isinstance(p, Tensor):
            ctx.save_for_backward(seed, p)
        else:
            ctx.save_for_backward(seed)
            ctx.p = p
        ctx.train = train
        ctx.set_materialize_grads(False)
        return _without_autograd(x, p, train, seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        if grad is None:
            return None, None, None, None
        seed, *saved_rate = ctx.saved_tensors
        p = saved_rate[0] if saved_rate else ctx.p
        return seeded_dropout(grad, p, ctx.train, seed), None, None, None


def _under_vmap(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
    """One call for each entry of the batch, since its rows are counted from zero."""

    def entry(n: int) -> list[Any]:
        return [x if dim is None else x.select(dim, n) for x, dim in zip(args, dims, strict=True)]

    return torch.stack([seeded_dropout(*entry(n)) for n in range(info.batch_size)]), 0


def _define(schema: str) -> Any:
    """Define one of the two overloads, which differ only in the rate's type."""
    return define_opaque_op(
        schema,
        real=_on_real_tensors,
        fake=lambda x, p, train, seed: torch.empty_like(x),
        autograd=_with_autograd,
        vmap=_under_vmap,
    )


_AT_FLOAT_RATE = _define("dropout(Tensor input, float p, bool train, Tensor seed) -> Tensor")
_AT_TENSOR_RATE = _define(
    "dropout.Tensor(Tensor input, Tensor p, bool train, Tensor seed) -> Tensor"
)
