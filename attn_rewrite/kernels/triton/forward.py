# mypy: allow-untyped-defs
"""The forward kernel: an online softmax over the blocks and diagonals that hold visible pairs.

A program's state is, for each of its queries, the `maximum` score so far, the `total` of
exp(score - maximum), and `acc`, the values summed with those weights. The maximum stays in
natural units, because a fill of finfo.min times log2(e) would overflow.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_rewrite.kernels.triton.blocks import (
    LOG2E,
    any_of,
    dot,
    member_of,
    read,
    read_column,
    read_step,
    row_dots,
    select,
    select_walked,
    unravel,
    write,
)
from attn_rewrite.kernels.triton.pointwise import exp2, fma
from attn_rewrite.kernels.triton.walk import (
    diagonal,
    edge_block,
    full_block,
    off_the_walk,
    plan_walk,
    scheduled,
)
from attn_rewrite.spec import visibility

STARVED = tl.constexpr(visibility.STARVED)


class Rows(NamedTuple):
    """The queries that a program owns: `start + offset` at the batch position `at`.

    In a packed block each row has its own batch position, so `at` and `flat` hold columns.
    """

    start: Any
    offset: Any
    valid: Any
    at: Any
    flat: Any  # the row-major number of `at`
    leader: Any  # one of the batch positions, which stands for all in K, V and the mask


@triton.jit
def attend(
    q, k, v, sink, out, block_map, statistics, parts, call,
    k_descriptor, v_descriptor, sharing, reach, P: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of rows, splits). With `parts`, each split saves its state there."""
    rows = _owned_rows(sharing, call, P)
    q = read(select(q, rows.at), rows.start, rows.offset, rows.valid, False, P)
    k, v = select_walked(k, k_descriptor, rows.leader), select_walked(v, v_descriptor, rows.leader)
    walk = plan_walk(rows.start // P.own, reach, block_map, rows.leader, call, P)
    split = 0 if parts is None else tl.program_id(1)
    splits = 1 if parts is None else tl.num_programs(1)

    state = _empty_state(P)
    if P.sparse:
        for n in range(reach.diagonal_count):
            state = _add_diagonal(state, q, k, v, rows, diagonal(reach, n), walk, call, P)
    if P.has_full_blocks:
        for n in range(walk.fulls * split // splits, walk.fulls * (split + 1) // splits):
            state = _add_block(state, q, k, v, rows, full_block(walk, n, P), call, True, P)
    for n in range(walk.edges * split // splits, walk.edges * (split + 1) // splits):
        state = _add_block(state, q, k, v, rows, edge_block(walk, n, P), call, False, P)

    if parts is None:
        _conclude(state, q, k, v, sink, out, statistics, rows, call, P)
    else:
        addresses = _part(parts, split, splits, P)
        for n in tl.static_range(3):
            tl.store(addresses[n], state[n])


@triton.jit
def combine(q, k, v, sink, out, statistics, parts, call, splits, sharing, P: tl.constexpr):
    """Merges the states that the splits saved. Grid: (blocks of rows,)."""
    rows = _owned_rows(sharing, call, P)
    acc, maximum, total = _empty_state(P)
    for split in range(splits):
        part_acc, part_maximum, part_total = _part(parts, split, splits, P)
        top = tl.load(part_maximum)
        maximum, shift, decay = _raised(maximum, top)
        share = exp2((top - shift) * LOG2E)
        acc = fma(tl.load(part_acc), share[:, None], acc * decay[:, None])
        total = fma(tl.load(part_total), share, total * decay)
    q = read(select(q, rows.at), rows.start, rows.offset, rows.valid, False, P)
    k, v = select(k, rows.leader), select(v, rows.leader)
    _conclude((acc, maximum, total), q, k, v, sink, out, statistics, rows, call, P)


@triton.jit
def _owned_rows(sharing, call, P: tl.constexpr):
    row = tl.arange(0, P.own)
    if P.packed:
        blocks = (sharing.members * call.queries + P.own - 1) // P.own
        which = unravel(tl.program_id(0) // blocks, sharing.groups)
        row += tl.program_id(0) % blocks * P.own
        zero, member = tl.full((), 0, tl.int32), row // call.queries
        # Spare rows repeat the last member, so that their batch positions exist.
        at, flat = member_of(which, tl.minimum(member, sharing.members - 1)[:, None], sharing, call)
        leader, _ = member_of(which, zero, sharing, call)
        return Rows(zero, row % call.queries, member < sharing.members, at, flat, leader)
    else:
        flat, own = owned_queries(call, P)
        at = unravel(flat, call.batch)
        return Rows(own * P.own, row, own * P.own + row < call.queries, at, flat.to(tl.int64), at)


@triton.jit
def owned_queries(call, P: tl.constexpr):
    """This program's batch number and query block. Late blocks, the longest if causal, go first."""
    blocks = (call.queries + P.own - 1) // P.own
    flat, block = scheduled(blocks, call)
    return flat, blocks - 1 - block


@triton.jit
def _empty_state(P: tl.constexpr):
    acc = tl.full((P.own, P.padded_value_width), 0, tl.float32)
    return acc, tl.full((P.own,), float("-inf"), tl.float32), tl.full((P.own,), 0, tl.float32)


@triton.jit
def _part(parts, split, splits, P: tl.constexpr):
    """The addresses of one split's state."""
    AREA: tl.constexpr = P.own * P.padded_value_width
    base = parts + (tl.program_id(0) * splits + split) * (AREA + 2 * P.own)
    row, column = tl.arange(0, P.own), tl.arange(0, P.padded_value_width)
    acc = base + row[:, None] * P.padded_value_width + column[None, :]
    return acc, base + AREA + row, base + AREA + P.own + row


@triton.jit
def _raised(maximum, top):
    """The new maximum, what to subtract from scores, and the factor for what was summed before."""
    new = tl.maximum(maximum, top)
    shift = tl.where(new == float("-inf"), 0.0, new)  # -inf - -inf would be NaN
    return new, shift, exp2((maximum - shift) * LOG2E)


@triton.jit
def _add_block(state, q, k, v, rows, block, call, FULL: tl.constexpr, P: tl.constexpr):
    acc, maximum, total = state
    start, at = block * P.step, rows.at
    query, key = (rows.start + rows.offset)[:, None], start + tl.arange(0, P.step)[None, :]
    raw = dot(q, tl.trans(read_step(k, start, call.keys, FULL, False, P)), None, P)
    if FULL and P.folds_scale:  # max(c * raw) = c * max(raw), as c > 0
        maximum, shift, decay = _raised(maximum, tl.max(raw, 1) * P.program.scale)
        p = exp2(fma(raw, LOG2E * P.program.scale, (shift * -LOG2E)[:, None]))
    else:
        if FULL:
            score = P.program.interior(raw, query, key, at, call)
        else:
            score = P.program.score(raw, query, key, at, call)
            score = tl.where(key < call.keys, score, float("-inf"))
        maximum, shift, decay = _raised(maximum, tl.max(score, 1))
        p = exp2((score - shift[:, None]) * LOG2E)
    total = fma(total, decay, tl.sum(p, 1))
    if P.program.weighted:  # it is linear, so it may come before the division by the total
        p = P.program.weight(p, query, key, at, call)
        if not FULL:
            p = tl.where(key < call.keys, p, 0.0)
    acc = dot(p, read_step(v, start, call.keys, FULL, True, P), acc * decay[:, None], P)
    return acc, maximum, total


@triton.jit
def _add_diagonal(state, q, k, v, rows, offset, walk, call, P: tl.constexpr):
    """Query i meets key i + offset alone, so the keys and values are one shifted slab each."""
    acc, maximum, total = state
    start, at = rows.start + offset, rows.at
    if (start > -P.own) & (start < call.keys):
        query, key = rows.start + rows.offset, start + rows.offset
        valid = rows.valid & off_the_walk(walk, key, call.keys, P)
        raw = row_dots(q, read(k, start, rows.offset, valid, False, P))
        score = P.program.score(raw, query[:, None], key[:, None], at, call)
        score = tl.where(valid, tl.reshape(score, (P.own,)), float("-inf"))
        maximum, shift, decay = _raised(maximum, score)
        p = exp2((score - shift) * LOG2E)
        total = total * decay + p
        weight = P.program.weight(p[:, None], query[:, None], key[:, None], at, call)
        values = read(v, start, rows.offset, valid, True, P).to(tl.float32)
        acc = fma(values, tl.where(valid[:, None], weight, 0.0), acc * decay[:, None])
    return acc, maximum, total


@triton.jit
def _conclude(state, q, k, v, sink, out, statistics, rows, call, P: tl.constexpr):
    """Redo starved rows, add the sink, normalise, and store."""
    query, valid, at = rows.start + rows.offset, rows.valid, rows.at
    if sink is not None:
        logit = read_column(sink, at, query, valid)
    if P.program.finite_fill:
        top = state[1] if sink is None else tl.maximum(state[1], logit)
        if any_of(valid & ~(top > STARVED)):
            state = _empty_state(P)
            for block in range((call.keys + P.step - 1) // P.step):
                state = _add_block(state, q, k, v, rows, block, call, False, P)
    acc, maximum, total = state

    if sink is not None:
        maximum, shift, decay = _raised(maximum, logit)
        acc *= decay[:, None]
        total = total * decay + exp2((logit - shift) * LOG2E)
    # A row of -inf has a total of 0, and 0 * (1 / 0) is the NaN that eager gives.
    divisor = tl.where(total == 0, 1.0, total) if P.program.empty_rows_zero else total
    acc *= (1 / divisor)[:, None]
    if P.program.overwrites:
        undefined = valid & ~(divisor > 0)
        if any_of(undefined):
            acc = tl.where(undefined[:, None], _weight_of_nan(query, at, call, P)[:, None], acc)

    write(select(out, at), rows.start, rows.offset, valid, acc, P.value_width, P)
    row = statistics + rows.flat * call.queries + query[:, None]
    tl.store(row, maximum[:, None], valid[:, None])
    tl.store(row + call.rows, total[:, None], valid[:, None])


@triton.jit
def _weight_of_nan(query, at, call, P: tl.constexpr):
    """What a softmax row of NaN gives: 0 if `weight` overwrites every entry, and otherwise NaN."""
    nan = tl.full((P.own, P.step), float("nan"), tl.float32)
    result = tl.full((P.own,), 0, tl.float32)
    for start in range(0, call.keys, P.step):
        key = start + tl.arange(0, P.step)[None, :]
        weight = P.program.weight(nan, query[:, None], key, at, call)
        result += tl.sum(tl.where(key < call.keys, weight, 0.0), 1)
    return result
