# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Which blocks a program visits.

A program owns one block of queries (or of keys) and walks blocks of the other axis. In a *full*
block every pair is visible and in range. An *edge* block holds some visible pair. The rest are
skipped, though a far diagonal may cross them: a pair on it counts unless its block is walked.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_rewrite.kernels.triton.arguments import Pointer
from attn_rewrite.kernels.triton.blockmap import line, panels

_SCAN = tl.constexpr(2048)  # keys of a padding mask read at once


class Span(NamedTuple):
    """Consecutive blocks from `first`: edges, then fulls from `first_full`, then edges."""

    fulls: int
    edges: int
    first: int
    first_full: int


class Listing(NamedTuple):
    """One line of a block map, whose layout is in `blockmap`. The first two count blocks."""

    fulls: int
    edges: int
    order: Pointer
    panels: int


@triton.jit
def scheduled(blocks, call):
    """This program's matrix and block. A cohort's matrices all start a block before the next.

    With the longest walks first, only short ones are then left when the card begins to empty.
    """
    first = tl.program_id(0) // (call.cohort * blocks) * call.cohort
    members = tl.minimum(call.cohort, tl.num_programs(0) // blocks - first)
    turn = tl.program_id(0) - first * blocks
    return first + turn % members, turn // members


@triton.jit
def plan_walk(own, reach, block_map, at, call, P: tl.constexpr):
    """The walk of the program that owns block number `own`."""
    owned = call.keys if P.owns_keys else call.queries
    length = call.queries if P.owns_keys else call.keys
    if P.program.uses_block_map:
        STEPS: tl.constexpr = P.panel // P.step
        rows, columns = panels(call, P.panel)
        number = own * P.own // P.panel + (rows if P.owns_keys else 0)
        count = rows if P.owns_keys else columns
        counts = line(block_map, at, number, rows, columns)
        # The last panel's blocks may end early. It is then the last edge, unless it is skipped.
        spare = count * STEPS - (length + P.step - 1) // P.step
        spare = tl.where(tl.load(counts + 1 + 2 * count) != 0, spare, 0)
        fulls, edges = tl.load(counts) * STEPS, tl.load(counts + 1) * STEPS - spare
        return Listing(fulls, edges, counts + 2, count)
    else:
        start = own * P.own
        last = tl.minimum(start + P.own, owned) - 1
        low, high = reach.low, reach.high
        # Some owned position reaches each of begin..end, and all reach full_begin..full_end.
        begin, end = tl.maximum(start + low, 0), tl.minimum(last + high + 1, length)
        full_begin, full_end = tl.maximum(last + low, 0), tl.minimum(start + high + 1, length)
        if P.program.padded and P.owns_keys:
            _, _, seen = _visible_keys(start, last + 1, at, call, P.own, P)
            end = tl.where(seen > 0, end, 0)
            full_end = tl.where(seen > last - start, full_end, 0)
        elif P.program.padded:
            begin, end, seen = _visible_keys(begin, end, at, call, _SCAN, P)
            full_begin = tl.maximum(full_begin, begin)
            full_end = tl.where(seen == end - begin, tl.minimum(full_end, end), 0)
        first, first_full = begin // P.step, (full_begin + P.step - 1) // P.step
        blocks = tl.where(begin < end, (end + P.step - 1) // P.step - first, 0)
        fulls = tl.maximum(full_end // P.step - first_full, 0) if P.has_full_blocks else 0
        return Span(fulls, blocks - fulls, first, first_full)


@triton.jit
def _visible_keys(begin, end, at, call, CHUNK: tl.constexpr, P: tl.constexpr):
    """The tightest range within begin..end that holds the unpadded keys, and their number."""
    first = tl.full((CHUNK,), 0, tl.int32) + end
    after = tl.full((CHUNK,), 0, tl.int32)
    seen = tl.full((CHUNK,), 0, tl.int32)
    for start in range(begin, end, CHUNK):
        key = start + tl.arange(0, CHUNK)
        visible = (key < end) & P.program.key_visible(key, key, at, call)
        first = tl.where(visible, tl.minimum(first, key), first)
        after = tl.where(visible, key + 1, after)
        seen += visible.to(tl.int32)
    return tl.maximum(tl.min(first), 0), tl.max(after), tl.sum(seen)


@triton.jit
def full_block(walk, n, P: tl.constexpr):
    if P.program.uses_block_map:
        STEPS: tl.constexpr = P.panel // P.step
        return tl.load(walk.order + n // STEPS) * STEPS + n % STEPS
    else:
        return walk.first_full + n


@triton.jit
def edge_block(walk, n, P: tl.constexpr):
    if P.program.uses_block_map:
        STEPS: tl.constexpr = P.panel // P.step
        panel = tl.load(walk.order + (walk.panels - 1 - n // STEPS), n < walk.edges, 0)
        return panel * STEPS + n % STEPS
    else:
        return walk.first + n + tl.where(walk.first + n < walk.first_full, 0, walk.fulls)


@triton.jit
def is_walked(walk, block, valid, P: tl.constexpr):
    """Meaningful where `valid`, which must mean that the block exists."""
    if P.program.uses_block_map:
        return tl.load(walk.order + walk.panels + block // (P.panel // P.step), valid, 0) != 0
    else:
        return (walk.first <= block) & (block < walk.first + walk.fulls + walk.edges)


@triton.jit
def diagonal(reach, n):
    """The offset of diagonal `n`. A tuple has no run-time index, so this is a chain of selects."""
    offset = reach.diagonals[0]
    for each in tl.static_range(1, len(reach.diagonals)):
        offset = tl.where(n == each, reach.diagonals[each], offset)
    return offset


@triton.jit
def off_the_walk(walk, position, length, P: tl.constexpr):
    """Which positions of the walked axis exist, and lie in no block of the walk."""
    inside = (position >= 0) & (position < length)
    return inside & ~is_walked(walk, position // P.step, inside, P)
