# mypy: allow-untyped-defs
"""The kernels of the pre-pass, which `prepass` runs.

They cut the pairs into square panels. Every tile's sides divide a panel's, so one map serves all
the kernels. For each batch position it has a line of int32s for each row of panels, then one for
each column. A line across `count` panels holds:

    fulls, edges        how many there are of each
    order[count]        the full panels from the front, the edge panels from the back
    kind[count]         0 for a skipped panel, EDGE or FULL
"""

import triton
import triton.language as tl

from attn_rewrite.kernels.triton.blocks import select, unravel

EDGE, FULL = tl.constexpr(1), tl.constexpr(2)
_CHUNK = tl.constexpr(256)
_STRIP = tl.constexpr(16)  # queries read at once


@triton.jit
def panels(call, PANEL: tl.constexpr):
    """The numbers of rows and of columns."""
    return (call.queries + PANEL - 1) // PANEL, (call.keys + PANEL - 1) // PANEL


@triton.jit
def line(block_map, at, number, rows, columns):
    """The address of a line. Column n has the number `rows + n`."""
    before = tl.minimum(number, rows).to(tl.int64)
    after = number - before
    return select(block_map, at).pointer + 2 * (before * (1 + columns) + after * (1 + rows))


@triton.jit
def classify_panels(block_map, call, reach, PROGRAM: tl.constexpr, PANEL: tl.constexpr):
    """One program for each panel. `reach` is that of a query."""
    rows, columns = panels(call, PANEL)
    row, column = tl.program_id(0) // columns % rows, tl.program_id(0) % columns
    at = unravel(tl.program_id(0) // columns // rows, call.batch)
    least, most = (column - row - 1) * PANEL + 1, (column - row + 1) * PANEL - 1
    full, some = False, False
    if (least <= reach.high) & (most >= reach.low):
        key = column * PANEL + tl.arange(0, PANEL)[None, :]
        hides = tl.full((_STRIP, PANEL), 0, tl.int32)
        shows = tl.full((_STRIP, PANEL), 0, tl.int32)
        for start in range(row * PANEL, tl.minimum((row + 1) * PANEL, call.queries), _STRIP):
            query = start + tl.arange(0, _STRIP)[:, None]
            inside = (query < call.queries) & (key < call.keys)
            visible = inside & PROGRAM.pair_visible(query, key, at, call)
            hides |= (visible != inside).to(tl.int32)
            for n in tl.static_range(len(reach.diagonals)):
                offset = reach.diagonals[n]
                if (n < reach.diagonal_count) & (least <= offset) & (offset <= most):
                    visible &= key - query != offset
            shows |= visible.to(tl.int32)
        full, some = tl.max(hides) == 0, tl.max(shows) != 0
    # A walk needs its mask in a panel that passes the end of the walked axis, and a kernel that
    # walks diagonals has no loop for full blocks.
    full &= reach.diagonal_count == 0
    across = tl.where(some, tl.where(full & ((column + 1) * PANEL <= call.keys), FULL, EDGE), 0)
    down = tl.where(some, tl.where(full & ((row + 1) * PANEL <= call.queries), FULL, EDGE), 0)
    tl.store(line(block_map, at, row, rows, columns) + 2 + columns + column, across)
    tl.store(line(block_map, at, rows + column, rows, columns) + 2 + rows + row, down)


@triton.jit
def list_panels(block_map, batch, rows, columns):
    """One program for each line: fills in the counts and the order from the kinds."""
    number = tl.program_id(0) % (rows + columns)
    at = unravel(tl.program_id(0) // (rows + columns), batch)
    counts = line(block_map, at, number, rows, columns)
    order, count = counts + 2, tl.where(number < rows, columns, rows)
    fulls, edges = 0, 0
    for start in range(0, count, _CHUNK):
        panel = start + tl.arange(0, _CHUNK)
        kind = tl.load(order + count + panel, panel < count, 0)
        full, edge = (kind == FULL).to(tl.int32), (kind == EDGE).to(tl.int32)
        tl.store(order + fulls + tl.cumsum(full, 0) - 1, panel, kind == FULL)
        tl.store(order + count - edges - tl.cumsum(edge, 0), panel, kind == EDGE)
        fulls += tl.sum(full)
        edges += tl.sum(edge)
    tl.store(counts, fulls)
    tl.store(counts + 1, edges)
