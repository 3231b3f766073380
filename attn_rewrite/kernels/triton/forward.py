# mypy: allow-untyped-defs
"""The forward kernel: an online softmax over the blocks and diagonals that hold visible pairs.

A program's state is, for each of its queries, the `maximum` score so far, the `total` of
exp(score - maximum), and `acc`, the values summed with those weights. The maximum stays in
natural units, because a fill of finfo.min times log2(e) would overflow.
"""

import triton
import triton.language as tl

from attn_rewrite.kernels.triton.blocks import (
    LOG2E,
    any_of,
    dot,
    read,
    read_column,
    read_step,
    row_dots,
    select,
    select_walked,
    unravel,
    write,
)
from attn_rewrite.kernels.triton.walk import (
    diagonal,
    edge_block,
    full_block,
    off_the_walk,
    plan_walk,
)
from attn_rewrite.spec import visibility

STARVED = tl.constexpr(visibility.STARVED)


@triton.jit
def attend(
    q, k, v, sink, out, statistics, parts,
    k_descriptor, v_descriptor, reach, block_map, call, P: tl.constexpr,
):  # fmt: skip
    """Grid: (batch x query blocks, splits). With `parts`, each split saves its state there."""
    flat, own = owned_queries(call, P)
    at = unravel(flat, call.batch)
    start = own * P.own
    query = start + tl.arange(0, P.own)
    q = read(select(q, at), start, query < call.queries, P.own, False, P)
    k, v = select_walked(k, k_descriptor, at), select_walked(v, v_descriptor, at)
    walk = plan_walk(own, reach, block_map, at, call, P)
    split = 0 if parts is None else tl.program_id(1)
    splits = 1 if parts is None else tl.num_programs(1)

    state = _empty_state(P)
    if P.sparse:
        for n in range(reach.diagonal_count >> 2):
            state = _add_diagonal(state, q, k, v, start, diagonal(reach, n), walk, at, call, P)
    if P.has_full_blocks:
        for n in range(walk.fulls * split // splits, walk.fulls * (split + 1) // splits):
            state = _add_block(state, q, k, v, query, full_block(walk, n, P), at, call, True, P)
    for n in range(walk.edges * split // splits, walk.edges * (split + 1) // splits):
        state = _add_block(state, q, k, v, query, edge_block(walk, n, P), at, call, False, P)

    if parts is None:
        _conclude(state, q, k, v, sink, out, statistics, flat, start, at, call, P)
    else:
        addresses = _part(parts, split, splits, P)
        for n in tl.static_range(3):
            tl.store(addresses[n], state[n])


@triton.jit(do_not_specialize=["splits"])
def combine(q, k, v, sink, out, statistics, parts, splits, call, P: tl.constexpr):
    """Merges the states that the splits saved. Grid: (batch x query blocks,)."""
    flat, own = owned_queries(call, P)
    at = unravel(flat, call.batch)
    start = own * P.own
    acc, maximum, total = _empty_state(P)
    for split in range(splits):
        part_acc, part_maximum, part_total = _part(parts, split, splits, P)
        top = tl.load(part_maximum)
        maximum, shift, decay = _raised(maximum, top)
        share = tl.exp2((top - shift) * LOG2E)
        acc = acc * decay[:, None] + tl.load(part_acc) * share[:, None]
        total = total * decay + tl.load(part_total) * share
    q = read(select(q, at), start, start + tl.arange(0, P.own) < call.queries, P.own, False, P)
    k, v = select(k, at), select(v, at)
    _conclude((acc, maximum, total), q, k, v, sink, out, statistics, flat, start, at, call, P)


@triton.jit
def owned_queries(call, P: tl.constexpr):
    """This program's batch number and query block. Late blocks, the longest if causal, go first."""
    blocks = (call.queries + P.own - 1) // P.own
    return tl.program_id(0) // blocks, blocks - 1 - tl.program_id(0) % blocks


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
    return new, shift, tl.exp2((maximum - shift) * LOG2E)


@triton.jit
def _add_block(state, q, k, v, query, block, at, call, FULL: tl.constexpr, P: tl.constexpr):
    acc, maximum, total = state
    start = block * P.step
    query, key = query[:, None], start + tl.arange(0, P.step)[None, :]
    raw = dot(q, tl.trans(read_step(k, start, call.keys, FULL, False, P)), None, P)
    if FULL and P.folds_scale:  # max(c * raw) = c * max(raw), as c > 0
        maximum, shift, decay = _raised(maximum, tl.max(raw, 1) * P.program.scale)
        p = tl.exp2(raw * (LOG2E * P.program.scale) - (shift * LOG2E)[:, None])
    else:
        if FULL:
            score = P.program.interior(raw, query, key, at, call)
        else:
            score = P.program.score(raw, query, key, at, call)
            score = tl.where(key < call.keys, score, float("-inf"))
        maximum, shift, decay = _raised(maximum, tl.max(score, 1))
        p = tl.exp2((score - shift[:, None]) * LOG2E)
    total = total * decay + tl.sum(p, 1)
    if P.program.weighted:  # it is linear, so it may come before the division by the total
        p = P.program.weight(p, query, key, at, call)
        if not FULL:
            p = tl.where(key < call.keys, p, 0.0)
    acc = dot(p, read_step(v, start, call.keys, FULL, True, P), acc * decay[:, None], P)
    return acc, maximum, total


@triton.jit
def _add_diagonal(state, q, k, v, start, offset, walk, at, call, P: tl.constexpr):
    """Query i meets key i + offset alone, so the keys and values are one shifted slab each."""
    acc, maximum, total = state
    if (start + offset > -P.own) & (start + offset < call.keys):
        query = start + tl.arange(0, P.own)
        key = query + offset
        valid = (query < call.queries) & off_the_walk(walk, key, call.keys, P)
        raw = row_dots(q, read(k, start + offset, valid, P.own, False, P))
        score = P.program.score(raw, query[:, None], key[:, None], at, call)
        score = tl.where(valid, tl.reshape(score, (P.own,)), float("-inf"))
        maximum, shift, decay = _raised(maximum, score)
        p = tl.exp2((score - shift) * LOG2E)
        total = total * decay + p
        weight = P.program.weight(p[:, None], query[:, None], key[:, None], at, call)
        values = read(v, start + offset, valid, P.own, True, P).to(tl.float32)
        acc = acc * decay[:, None] + tl.where(valid[:, None], weight, 0.0) * values
    return acc, maximum, total


@triton.jit
def _conclude(state, q, k, v, sink, out, statistics, flat, start, at, call, P: tl.constexpr):
    """Redo starved rows, add the sink, normalise, and store."""
    query = start + tl.arange(0, P.own)
    valid = query < call.queries
    if sink is not None:
        logit = read_column(sink, at, query, valid)
    if P.program.finite_fill:
        top = state[1] if sink is None else tl.maximum(state[1], logit)
        if any_of(valid & ~(top > STARVED)):
            state = _empty_state(P)
            for block in range((call.keys + P.step - 1) // P.step):
                state = _add_block(state, q, k, v, query, block, at, call, False, P)
    acc, maximum, total = state

    if sink is not None:
        maximum, shift, decay = _raised(maximum, logit)
        acc *= decay[:, None]
        total = total * decay + tl.exp2((logit - shift) * LOG2E)
    # A row of -inf has a total of 0, and 0 * (1 / 0) is the NaN that eager gives.
    divisor = tl.where(total == 0, 1.0, total) if P.program.empty_rows_zero else total
    acc *= (1 / divisor)[:, None]
    if P.program.overwrites:
        undefined = valid & ~(divisor > 0)
        if any_of(undefined):
            acc = tl.where(undefined[:, None], _weight_of_nan(query, at, call, P)[:, None], acc)

    write(select(out, at), start, valid, acc, P.value_width, P)
    row = statistics + flat.to(tl.int64) * call.queries + query
    tl.store(row, maximum, valid)
    tl.store(row + call.rows, total, valid)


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
