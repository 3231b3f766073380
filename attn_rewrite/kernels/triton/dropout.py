# mypy: allow-untyped-defs
"""Dropout of a stored tensor, in one launch and with no temporary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_rewrite.kernels.schedule.dropout import Walk, bits_of, expression
from attn_rewrite.kernels.triton.arguments import Operand
from attn_rewrite.kernels.triton.blocks import unravel
from attn_rewrite.kernels.triton.codegen import Module
from attn_rewrite.kernels.triton.pointwise import narrowed
from attn_rewrite.kernels.triton.program import jitted
from attn_rewrite.kernels.triton.script import Script, replay
from attn_rewrite.spec.dropout import threshold_and_scale

# A thread hashes each of its rows and columns in 64 bits, so it should have several of both.
_TILE = 8192
_WIDTHS = 32, 128, 512


def dropout(x: Tensor, p: float, seed: Tensor) -> Tensor:
    return replay(_write, (p,), (x, seed))[0]


def _write(script: Script, p: float, x: Tensor, seed: Tensor) -> list[Tensor]:
    out = script.empty(torch.empty_like(x, device="meta"))
    walk = Walk.over(x, out)
    source = Operand.of(x.as_strided(walk.shape, walk.strides), in_vectors=True)._replace(pointer=x)
    width = next((n for n in _WIDTHS if n >= walk.shape[-1]), _WIDTHS[-1])
    height = _TILE // width
    grid = (triton.cdiv(walk.lines, height) * triton.cdiv(walk.shape[-1], width),)
    threshold, scale = threshold_and_scale(p)
    settings = seed, threshold, bits_of(scale)
    places = walk.lines, walk.row_steps, walk.column_steps, walk.lines_are_rows
    script.launch(drop_tiles, grid, source, out, *settings, *places, height, width)
    return [out]


def _generated(dtype: torch.dtype):
    result, inputs = expression(dtype)
    module = Module("tl.int64", ())
    module.define("dropped", [x.op for x in inputs], result)
    return jitted(module)["dropped"]


_dropped_float32, _dropped_float64 = _generated(torch.float32), _generated(torch.float64)


@triton.jit
def drop_tiles(
    x, out, seed, threshold, scale_bits, lines, row_steps, column_steps,
    LINES_ARE_ROWS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Each program drops WIDTH elements of HEIGHT lines: see `Walk`."""
    last: tl.constexpr = len(row_steps) - 1
    length = x.shape[last]
    across = tl.cdiv(length, WIDTH)
    line = (tl.program_id(0) // across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    along = (tl.program_id(0) % across).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    valid = (line < lines) & (along < length)
    at = unravel(line, x.shape[:-1])
    if LINES_ARE_ROWS:
        row, column = _dot(at, row_steps), along
    else:
        row, column = _dot(at, row_steps) + along * row_steps[last], _dot(at, column_steps)

    weight = tl.load(x.pointer + _dot(at, x.strides) + along * x.strides[last], valid)
    scale = tl.cast(scale_bits, tl.int64).to(tl.float64, bitcast=True)
    threshold, seed = tl.cast(threshold, tl.int32), tl.load(seed)
    # Generated functions end in a position within attention, which these do not read.
    if weight.dtype == tl.float64:
        weight = _dropped_float64(weight, threshold, scale, seed, row, column, 0, 0, 0, 0)
    else:
        weight = _dropped_float32(weight, threshold, scale, seed, row, column, 0, 0, 0, 0)
    tl.store(out + line * length + along, narrowed(weight, out.dtype.element_ty), valid)


@triton.jit
def _dot(at, steps):
    total = at[0] * steps[0]
    for n in tl.static_range(1, len(at)):
        total += at[n] * steps[n]
    return total
