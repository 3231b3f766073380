"""The kernels' dropout, for a stored tensor or a part of one."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from attn_rewrite.kernels.schedule.evaluate import Evaluator
from attn_rewrite.spec.algebra import const
from attn_rewrite.spec.dropout import dropout
from attn_rewrite.spec.expr import Expr, load, widened

_SEED, _ROW, _COLUMN = (load(n, torch.int64) for n in range(3))


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(2**62, (), device=device)


def dropped(
    x: Tensor, p: float, seed: Tensor, box: Sequence[range], shape: Sequence[int]
) -> Tensor:
    """`x` is the part `box` of a tensor. The last dimension is the column, and the rest the row."""
    if not p:
        return x
    *leading, column = (torch.arange(run.start, run.stop, device=x.device) for run in box)
    row = column.new_zeros(())
    for positions, size in zip(leading, shape, strict=False):
        row = row[..., None] * size + positions
    evaluate = Evaluator({_SEED: seed, _ROW: row[..., None], _COLUMN: column}, x.device, ())
    return (x * evaluate(_factor(p, widened(x.dtype)))).to(x.dtype)


@lru_cache(64)
def _factor(p: float, dtype: torch.dtype) -> Expr:
    return dropout(const(1, dtype), p, _SEED, _ROW, _COLUMN)


def _dropout(x: Tensor, p: float, train: bool, seed: Tensor) -> Tensor:
    return dropped(x, p if train else 0, seed, [*map(range, x.shape)], x.shape)


# ATen's dropout with its seed drawn beforehand, so that it can be run again.
_library = torch.library.Library("attn_rewrite", "FRAGMENT")
_library.define("dropout(Tensor input, float p, bool train, Tensor seed) -> Tensor")
_library.impl("dropout", _dropout, "CompositeImplicitAutograd")
seeded_dropout = torch.ops.attn_rewrite.dropout.default
