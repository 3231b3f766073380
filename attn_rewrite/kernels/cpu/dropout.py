"""Dropout of a stored tensor, in one pass and with no temporary."""

import array
import itertools
from functools import cache
from typing import NoReturn

import torch
from llvmlite import ir
from torch import Tensor

from attn_rewrite.kernels.cpu import language as ll
from attn_rewrite.kernels.cpu import pointwise, target
from attn_rewrite.kernels.cpu.pages import on_huge_pages
from attn_rewrite.kernels.schedule.dropout import Walk, bits_of, expression
from attn_rewrite.kernels.schedule.render import Renderer
from attn_rewrite.spec.dropout import threshold_and_scale
from attn_rewrite.spec.expr import Expr

_NAME = "dropout"
_TASK = 2**15  # elements that are worth a thread


def dropout(x: Tensor, p: float, seed: Tensor) -> Tensor:
    out = on_huge_pages(torch.empty_like(x))
    if x.stride() != out.stride():  # it has gaps or repeats
        x = out.copy_(x)
    walk = Walk.over(x, out)
    lines_in_task = max(1, _TASK // walk.shape[-1])
    threshold, scale = threshold_and_scale(p)
    numbers = [x.data_ptr(), out.data_ptr(), seed.data_ptr(), threshold, bits_of(scale)]
    numbers += [walk.lines, lines_in_task]
    numbers += itertools.chain(*zip(walk.shape, walk.row_steps, walk.column_steps, strict=True))
    arguments = array.array("q", numbers)
    kernel = _kernel(x.dtype, len(walk.shape), walk.lines_are_rows)
    kernel.run(-(-walk.lines // lines_in_task), arguments.buffer_info()[0])
    return out


@cache
def _kernel(dtype: torch.dtype, rank: int, lines_are_rows: bool) -> target.Executable:
    """The function `(first_task, stop_task, arguments)`, as PyTorch's thread pool calls it."""
    module, index, host = ir.Module(), ll.type_of(ll.I64), target.host()
    with ll.function(module, _NAME, [index, index, ll.POINTER]) as function:
        first_task, stop_task = (ll.Value(x, ll.I64) for x in function.args[:2])
        arguments = ll.Array(function.args[2], ll.I64)
        numbers = (arguments[n].load() for n in itertools.count())
        x, out, seed, threshold, scale_bits, lines, lines_in_task = itertools.islice(numbers, 7)
        *outer, (length, row_step, _) = [[*itertools.islice(numbers, 3)] for _ in range(rank)]
        result, inputs = expression(dtype)
        scale = scale_bits.view(ll.F64).to(result.dtype)
        settings = threshold.to(ll.I32), scale, ll.array_at(seed, ll.I64).load()

        def drop(offset: ll.Value, row: ll.Value, column: ll.Value, along: ll.Value) -> None:
            """The elements at the positions `along` a line that starts at this row and column."""
            place = (row, along) if lines_are_rows else (row + along * row_step, column)
            weights = ll.array_at(x, dtype)[offset].load(along.lanes).to(result.dtype)
            values = dict(zip(inputs, (weights, *settings, *place), strict=True))
            ll.array_at(out, dtype)[offset].store(_Arithmetic(values)(result))

        lanes, in_vectors = ll.indices(range(host.lanes)).to(ll.I64), length & -host.lanes
        for line in ll.loop(first_task * lines_in_task, ll.least(stop_task * lines_in_task, lines)):
            row, column, rest = ll.value(0), ll.value(0), line
            for size, rows, columns in reversed(outer):
                at, rest = rest % size, rest // size
                row, column = row + at * rows, column + at * columns
            for along in ll.loop(0, in_vectors, host.lanes):
                drop(line * length + along, row, column, along + lanes)
            for along in ll.loop(in_vectors, length):
                drop(line * length + along, row, column, along)
    return target.Executable(module, _NAME, host)


class _Arithmetic(Renderer[ll.Value]):
    """Renders an expression of given values and constants."""

    OPS = pointwise.OPS

    def leaf(self, expr: Expr) -> ll.Value:
        assert expr.constant is not None, f"{expr} has no value"
        return ll.value(expr.constant, expr.dtype)

    def load(self, expr: Expr) -> NoReturn:
        raise NotImplementedError("there are no operands")

    def convert(self, x: ll.Value, stored: torch.dtype, dtype: torch.dtype) -> ll.Value:
        return x.to(stored).to(dtype)
