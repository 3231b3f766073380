# mypy: allow-untyped-defs
"""The small kernel that serves `tables`, before the main kernels and after them."""

import triton
import triton.language as tl

from attn_rewrite.kernels.triton.blocks import unravel

CHUNK = tl.constexpr(512)


@triton.jit
def tabulate(buffers, call, table_batch, chunks, PROGRAM: tl.constexpr):
    """Fill the tables or, given `buffers`, drain their gradients into those of the operands."""
    at = unravel(tl.program_id(0) // chunks, table_batch)
    position = tl.program_id(0) % chunks * CHUNK + tl.arange(0, CHUNK)[None, :]
    if buffers is None:
        PROGRAM.fill(position, at, call)
    else:
        PROGRAM.drain(position, buffers, at, call)
