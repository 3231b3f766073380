# mypy: allow-untyped-defs
"""The pre-pass for stored masks. It runs on every call, so its map is never stale.

The map has one row of int32s for each owned block, and for each batch position that the mask
tells apart. With `blocks` blocks along the walked axis, a row holds:

    fulls, edges        how many there are of each
    order[blocks]       the full blocks from the front, the edge blocks from the back
    kind[blocks]        0 for a skipped block, EDGE or FULL
"""

import triton
import triton.language as tl

from attn_rewrite.kernels.triton.blocks import unravel

EDGE, FULL = tl.constexpr(1), tl.constexpr(2)
_CHUNK = tl.constexpr(256)


@triton.jit(do_not_specialize=["owners", "blocks"])
def classify_blocks(block_map, mask_batch, owners, blocks, reach, call, P: tl.constexpr):
    """One program for each block of pairs."""
    row, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    start, walked_start = row % owners * P.own, block * P.step
    least, most = walked_start - (start + P.own - 1), walked_start + P.step - 1 - start
    kind = 0
    if (least <= reach.high >> 2) & (most >= reach.low >> 2):
        own = start + tl.arange(0, P.own)[:, None]
        walked = walked_start + tl.arange(0, P.step)[None, :]
        query, key = (walked, own) if P.owns_keys else (own, walked)
        visible = (query < call.queries) & (key < call.keys)
        visible &= P.program.pair_visible(query, key, unravel(row // owners, mask_batch), call)
        # Owned positions past the end are never written, so they do not spoil a full block.
        spare = own >= (call.keys if P.owns_keys else call.queries)
        full = tl.min((visible | spare).to(tl.int32)) != 0
        for n in tl.static_range(len(reach.diagonals)):
            offset = reach.diagonals[n] >> 2
            if (n < reach.diagonal_count >> 2) & (least <= offset) & (offset <= most):
                visible &= walked - own != offset
        kind = tl.where(full & P.has_full_blocks, FULL, tl.max(visible.to(tl.int32)) * EDGE)
    tl.store(block_map + row.to(tl.int64) * (2 + 2 * blocks) + 2 + blocks + block, kind)


@triton.jit(do_not_specialize=["blocks"])
def list_blocks(block_map, blocks):
    """One program for each row: fills in the counts and the order from the kinds."""
    row = block_map + tl.program_id(0).to(tl.int64) * (2 + 2 * blocks)
    order = row + 2
    fulls, edges = 0, 0
    for start in range(0, blocks, _CHUNK):
        block = start + tl.arange(0, _CHUNK)
        kind = tl.load(order + blocks + block, block < blocks, 0)
        full, edge = (kind == FULL).to(tl.int32), (kind == EDGE).to(tl.int32)
        tl.store(order + fulls + tl.cumsum(full, 0) - 1, block, kind == FULL)
        tl.store(order + blocks - edges - tl.cumsum(edge, 0), block, kind == EDGE)
        fulls += tl.sum(full)
        edges += tl.sum(edge)
    tl.store(row, fulls)
    tl.store(row + 1, edges)
