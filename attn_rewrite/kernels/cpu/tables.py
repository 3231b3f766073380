"""The tables by age that the kernel looks a bias up in, and their gradients."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.internals import dispatch
from attn_rewrite.kernels.cpu.plan import Extent
from attn_rewrite.kernels.problem import Problem, dense_strides
from attn_rewrite.kernels.schedule.evaluate import Evaluator
from attn_rewrite.kernels.schedule.tables import Table
from attn_rewrite.spec.expr import AGE, axis


def tabulated(problem: Problem, extent: Extent, table: Table) -> Tensor:
    """The table's values, contiguous."""
    if table.expr.op != "load":
        return _spread(
            _along_ages(extent, problem.operands, problem.q.device)(table.expr), extent, table
        )
    source = problem.operands[table.expr.number]
    return source.take(_offsets(problem, extent, table)).to(table.expr.dtype)


def add_gradient(
    problem: Problem, extent: Extent, table: Table, gradient: Tensor, total: Tensor
) -> None:
    """Add a table's gradient to `total`, which is that of the operand that it looks up."""
    total.view(-1).index_add_(0, _offsets(problem, extent, table).view(-1), gradient.reshape(-1))


def _offsets(problem: Problem, extent: Extent, table: Table) -> Tensor:
    """For each entry of a table of lookups, the flat position that it reads."""
    fixed = _fixed_offsets(extent, table, problem.q.device)
    return (
        _computed_offsets(extent, table, problem.operands, problem.q.device)
        if fixed is None
        else fixed
    )


@lru_cache(16)
def _fixed_offsets(extent: Extent, table: Table, device: torch.device) -> Tensor | None:
    """The offsets where only the sizes decide them, as with buckets. All calls share them."""
    if any("load" in position.ops for position in table.expr.args):
        return None
    with dispatch.real_tensors(), torch.inference_mode(False):
        return _computed_offsets(extent, table, (), device)


def _computed_offsets(extent: Extent, table: Table, operands: Any, device: torch.device) -> Tensor:
    evaluate, shape = _along_ages(extent, operands, device), extent.operands[table.expr.number]
    strides = dense_strides(shape)
    offsets = torch.zeros((), dtype=torch.int64, device=device)
    for position, stride in zip(table.expr.args, strides, strict=True):
        offsets = offsets + evaluate(position).long() * stride
    return _spread(offsets, extent, table)


def _along_ages(extent: Extent, operands: Any, device: torch.device) -> Evaluator:
    """An evaluator on [*batch, 1, ages]."""
    *batch, queries, _ = extent.q
    values = {AGE: torch.arange(1 - extent.k[-2], queries, dtype=torch.int32, device=device)}
    for n, size in enumerate(batch, -2 - len(batch)):
        positions = torch.arange(size, dtype=torch.int32, device=device)
        values[axis(n)] = positions.view(-1, *[1] * (-1 - n))
    return Evaluator(values, device, extent.sizes, operands)


def _spread(values: Tensor, extent: Extent, table: Table) -> Tensor:
    """What `_along_ages` gave, in the table's shape."""
    *batch, queries, _ = extent.q
    keys = extent.k[-2]
    read = [n if axis in table.expr.axes else 1 for axis, n in enumerate(batch, -2 - len(batch))]
    values = values.expand(*read, 1, queries + keys - 1)
    return values.reshape(table.shape(tuple(batch), queries, keys)).contiguous()
