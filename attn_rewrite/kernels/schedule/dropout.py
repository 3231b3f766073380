"""Dropout of a stored tensor: the expression that each target renders, and its PyTorch form.

The last dimension is the column. The position along the others, in row-major order, is the row.
"""

import math
import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from attn_rewrite.kernels.schedule.evaluate import Evaluator
from attn_rewrite.spec.dropout import threshold_and_scale, thresholded
from attn_rewrite.spec.expr import Expr, node, weight, widened

Rate = float | Tensor  # a tensor is a float64 on the CPU, with no dimensions


@cache
def expression(dtype: torch.dtype) -> tuple[Expr, list[Expr]]:
    """A dropped element, and its inputs: the weight, threshold, scale, seed, row and column."""
    inputs = [weight(dtype), node("threshold", torch.int32), node("scale", widened(dtype))]
    inputs += [node(name, torch.int64) for name in ("seed", "row", "column")]
    return thresholded(*inputs), inputs


class Walk(NamedTuple):
    """A tensor's dimensions, outermost in the result's memory first. A line runs along the last.

    For the transpose of a dense [2, 4, 3] tensor, whose rows have 4 columns:

        shape (2, 4, 3)    strides (12, 3, 1)    row_steps (3, 0, 1)    column_steps (0, 1, 0)
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # of the input; the result has no gaps
    row_steps: tuple[int, ...]  # what a step along each dimension adds to the row
    column_steps: tuple[int, ...]  # and to the column

    @classmethod
    def over(cls, x: Tensor, out: Tensor) -> "Walk":
        if x.dim() == 1 or x.is_contiguous():
            columns = x.shape[-1]
            return cls((x.numel() // columns, columns), (columns, x.stride(-1)), (1, 0), (0, 1))
        leading = range(x.dim() - 1)
        row_steps = [*(math.prod(x.shape[dim + 1 : -1]) for dim in leading), 0]
        column_steps = [*(0 for _ in leading), 1]
        order = sorted(range(x.dim()), key=lambda dim: (x.shape[dim] > 1, -out.stride()[dim]))
        fields = x.shape, x.stride(), row_steps, column_steps
        return cls(*(tuple(field[dim] for dim in order) for field in fields))

    @property
    def lines(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def lines_are_rows(self) -> bool:
        """Whether a line lies in one row. Otherwise it lies in one column."""
        return self.column_steps[-1] == 1


def bits_of(number: float) -> int:
    """A float64 as an int64, which a kernel can be given without rounding."""
    return struct.unpack("q", struct.pack("d", number))[0]


def threshold_on(device: torch.device, p: Rate) -> Tensor:
    """The threshold of `threshold_and_scale`, as a tensor."""
    if isinstance(p, Tensor):
        threshold = (p * 2**32).round().clamp(max=2**32 - 1) - 2**31
        return _scalar_on(device, threshold.to(torch.int32))
    return torch.full((), threshold_and_scale(p)[0], dtype=torch.int32, device=device)


def scale_on(device: torch.device, dtype: torch.dtype, p: Rate) -> Tensor:
    """The scale of `threshold_and_scale`, as a tensor."""
    if isinstance(p, Tensor):
        return _scalar_on(device, (1 / (1 - p)).to(dtype))
    return torch.full((), threshold_and_scale(p)[1], dtype=dtype, device=device)


def _scalar_on(device: torch.device, number: Tensor) -> Tensor:
    """A product takes a CPU scalar as a kernel argument, where `to` would wait for the device."""
    return torch.ones((), dtype=number.dtype, device=device) * number


def dropped(
    x: Tensor, p: Rate, seed: Tensor, starts: Sequence[int], shape: Sequence[int]
) -> Tensor:
    """`x` after dropout, if it is the part that begins at `starts` of a tensor of this `shape`."""
    *leading, column = (
        torch.arange(start, start + size, device=x.device)
        for start, size in zip(starts, x.shape, strict=True)
    )
    row = column.new_zeros(())
    for positions, size in zip(leading, shape[:-1], strict=True):
        row = row[..., None] * size + positions
    result, inputs = expression(x.dtype)
    threshold, scale = threshold_on(x.device, p), scale_on(x.device, result.dtype, p)
    values = x, threshold, scale, seed, row[..., None], column
    return Evaluator(dict(zip(inputs, values, strict=True)), x.device, ())(result).to(x.dtype)
