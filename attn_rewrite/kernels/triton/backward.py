# mypy: allow-untyped-defs
"""The backward kernels. Both recompute the softmax, and neither needs atomics for Q, K or V.

    p = softmax(score(raw))     w = weight(p)              out = w @ v
    dw = dout @ v.T             dp = weight'(dw)           dv = w.T @ dout
    ds = p * (dp - delta)       draw = score'(ds)          dq = draw @ k, dk = draw.T @ q

`delta` is each row's sum of p * dp. As `weight` is linear, that equals its sum of out * dout.
`query_gradients` runs first, and leaves each row's terms for `key_gradients`.
"""

from typing import Any, NamedTuple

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
from attn_rewrite.kernels.triton.forward import STARVED, owned_queries
from attn_rewrite.kernels.triton.walk import (
    diagonal,
    edge_block,
    full_block,
    is_walked,
    off_the_walk,
    plan_walk,
)


class RowTerms(NamedTuple):
    """p = exp2((score - shift) * log2(e) - log_total)."""

    shift: Any
    log_total: Any
    log_both: Any  # shift * log2(e) + log_total: only for rows whose maximum is no fill
    delta: Any


@triton.jit
def query_gradients(
    q, k, v, sink, out, dout, statistics, dq, dsink, buffers, saved_terms, starved_rows,
    k_descriptor, v_descriptor, reach, block_map, call, P: tl.constexpr,
):  # fmt: skip
    """dQ, and the gradients of the sink and the operands. Grid: (batch x query blocks,)."""
    flat, own = owned_queries(call, P)
    at = unravel(flat, call.batch)
    start = own * P.own
    query = start + tl.arange(0, P.own)
    valid = query < call.queries
    row = flat.to(tl.int64) * call.queries + query
    q = read(select(q, at), start, valid, P.own, False, P)
    dout = read(select(dout, at), start, valid, P.own, True, P)
    out = read(select(out, at), start, valid, P.own, True, P)
    k, v = select_walked(k, k_descriptor, at), select_walked(v, v_descriptor, at)

    maximum = tl.load(statistics + row, valid, 0.0)
    total = tl.load(statistics + call.rows + row, valid, 1.0)
    shift = tl.where(maximum == float("-inf"), 0.0, maximum)
    empty = float("inf") if P.program.empty_rows_zero else float("nan")  # p is 0, or NaN
    log_total = tl.where(total == 0, empty, tl.log2(total))
    delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
    terms = RowTerms(shift, log_total, shift * LOG2E + log_total, delta)
    for n in tl.static_range(4):
        tl.store(saved_terms + n * tl.cast(call.rows, tl.int64) + row, terms[n], valid)
    if sink is not None:
        share = tl.exp2((read_column(sink, at, query, valid) - shift) * LOG2E - log_total)
        tl.store(dsink + row, -share * delta, valid)

    extra = 0  # starved rows reach every key, and so does a row of NaN, as in eager
    if P.program.skips:
        starved = any_of((log_total != log_total) | ((total > 0) & (maximum <= STARVED)))
        extra = tl.where(starved, (call.keys + P.step - 1) // P.step, 0)
        tl.atomic_max(starved_rows + 2 * flat, call.queries - start, starved, sem="relaxed")
        tl.atomic_max(starved_rows + 2 * flat + 1, start + P.own, starved, sem="relaxed")

    walk = plan_walk(own, reach, block_map, at, call, P)
    mine = (q, dout, _as_columns(terms), query[:, None])
    acc = tl.full((P.own, P.padded_width), 0, tl.float32)
    if P.sparse:
        for n in range(tl.where(extra == 0, reach.diagonal_count >> 2, 0)):
            acc = _dq_diagonal(
                acc, mine, k, v, start, diagonal(reach, n), walk, buffers, at, call, P
            )
    if P.has_full_blocks:
        for n in range(walk.fulls):
            acc = _dq_block(acc, mine, k, v, full_block(walk, n, P), buffers, at, call, True, P)
    for n in range(walk.edges + extra):
        block = _edge_or_extra(walk, n, 0, call.keys, P)
        acc = _dq_block(acc, mine, k, v, block, buffers, at, call, False, P)
    write(select(dq, at), start, valid, acc * P.program.factor, P.width, P)


@triton.jit
def key_gradients(
    q, k, v, dout, dk, dv, saved_terms, starved_rows, groups, group, members,
    q_descriptor, dout_descriptor, reach, block_map, call, P: tl.constexpr,
):  # fmt: skip
    """dK and dV, summed over a group of batch positions. Grid: (groups x key blocks,).

    `groups` and `group` are shapes, whose product is the batch's. A group has `members` positions.
    """
    blocks = (call.keys + P.own - 1) // P.own
    own = tl.program_id(0) % blocks
    which = unravel(tl.program_id(0) // blocks, groups)
    leader, _ = _member(which, 0, group, call)
    start = own * P.own
    key = start + tl.arange(0, P.own)
    valid = key < call.keys
    k = read(select(k, leader), start, valid, P.own, False, P)
    v = read(select(v, leader), start, valid, P.own, True, P)
    mine = (k, v, key[:, None])
    acc = (
        tl.full((P.own, P.padded_width), 0, tl.float32),
        tl.full((P.own, P.padded_value_width), 0, tl.float32),
    )
    for member in range(members):
        at, flat = _member(which, member, group, call)
        theirs = (
            select_walked(q, q_descriptor, at),
            select_walked(dout, dout_descriptor, at),
            saved_terms + flat * call.queries,
        )
        first_extra, extra = 0, 0  # the blocks from the first starved row to the last
        if P.program.skips:
            first_extra = (call.queries - tl.load(starved_rows + 2 * flat)) // P.step
            end = tl.minimum(tl.load(starved_rows + 2 * flat + 1), call.queries)
            extra = tl.maximum((end + P.step - 1) // P.step - first_extra, 0)
        walk = plan_walk(own, reach, block_map, at, call, P)
        if P.sparse:
            extras = (first_extra * P.step, (first_extra + extra) * P.step)
            for n in range(reach.diagonal_count >> 2):
                offset = diagonal(reach, n)
                acc = _dkv_diagonal(acc, mine, theirs, start, offset, walk, extras, at, call, P)
        if P.has_full_blocks:
            for n in range(walk.fulls):
                acc = _dkv_block(acc, mine, theirs, full_block(walk, n, P), at, call, True, P)
        for n in range(walk.edges + extra):
            block = _edge_or_extra(walk, n, first_extra, call.queries, P)
            acc = _dkv_block(acc, mine, theirs, block, at, call, False, P)
    write(select(dk, leader), start, valid, acc[0] * P.program.factor, P.width, P)
    write(select(dv, leader), start, valid, acc[1], P.value_width, P)


@triton.jit
def _member(which, member, group, call):
    """The batch position of one member of a group, and its row-major number."""
    within = unravel(tl.cast(member, tl.int32), group)
    at = ()
    flat = tl.full((), 0, tl.int64)
    for n in tl.static_range(len(group)):
        at = at + (which[n] * group[n] + within[n],)  # noqa: RUF005
        flat = flat * call.batch[n] + at[n]
    return at, flat


@triton.jit
def _edge_or_extra(walk, n, first_extra, length, P: tl.constexpr):
    """The edge blocks, then those that starved rows add.

    An extra block that the walk has covered turns into one past the end, where no pair is valid.
    """
    block = edge_block(walk, n, P)
    if P.program.skips:
        extra = first_extra + n - walk.edges
        covered = is_walked(walk, extra, n >= walk.edges, P)
        beyond = (length + P.step - 1) // P.step
        block = tl.where(n < walk.edges, block, tl.where(covered, beyond, extra))
    return block


@triton.jit
def _as_columns(t):
    return RowTerms(t.shift[:, None], t.log_total[:, None], t.log_both[:, None], t.delta[:, None])


@triton.jit
def _load_terms(saved_terms, query, valid, call):
    """In the shape of `query`. The compiler drops the loads that a block does not use."""
    terms = ()
    for n in tl.static_range(4):
        addresses = saved_terms + n * tl.cast(call.rows, tl.int64) + query
        term = tl.load(addresses) if valid is None else tl.load(addresses, valid, 0.0)
        terms = terms + (term,)  # noqa: RUF005
    return RowTerms(terms[0], terms[1], terms[2], terms[3])


@triton.jit
def _pairs(raw, dw, terms, query, key, valid, buffers, at, call, P: tl.constexpr):
    """`w` and `draw` for a tile of any orientation. `valid` is None in a full block.

    With `buffers`, it also adds the operands' gradients to them.
    """
    if valid is None and P.folds_scale:
        p = tl.exp2(raw * (LOG2E * P.program.scale) - terms.log_both)
    else:
        if valid is None:
            score = P.program.interior(raw, query, key, at, call)
        else:
            score = P.program.score(raw, query, key, at, call)
        p = tl.exp2((score - terms.shift) * LOG2E - terms.log_total)
    w = P.program.weight(p, query, key, at, call)
    ds = p * (P.program.weight_gradient(p, dw, query, key, at, call) - terms.delta)
    if valid is None:
        draw = P.program.interior_gradient(raw, ds, query, key, at, call)
    else:
        draw = P.program.score_gradient(raw, ds, query, key, at, call)
        w, draw = tl.where(valid, w, 0.0), tl.where(valid, draw, 0.0)
    if buffers is not None and P.program.scatters:
        counted = (query < call.queries) & (key < call.keys if valid is None else valid)
        P.program.score_scatter(raw, ds, counted, buffers, query, key, at, call)
        P.program.weight_scatter(p, dw, counted, buffers, query, key, at, call)
    return w, draw


@triton.jit
def _dq_block(acc, mine, k, v, block, buffers, at, call, FULL: tl.constexpr, P: tl.constexpr):
    q, dout, terms, query = mine
    start = block * P.step
    key = start + tl.arange(0, P.step)[None, :]
    k = read_step(k, start, call.keys, FULL, False, P)
    v = read_step(v, start, call.keys, FULL, True, P)
    raw, dw = dot(q, tl.trans(k), None, P), dot(dout, tl.trans(v), None, P)  # [queries, keys]
    valid = None if FULL else key < call.keys
    _, draw = _pairs(raw, dw, terms, query, key, valid, buffers, at, call, P)
    return dot(draw, k, acc, P)


@triton.jit
def _dkv_block(acc, mine, theirs, block, at, call, FULL: tl.constexpr, P: tl.constexpr):
    k, v, key = mine
    q, dout, saved_terms = theirs
    start = block * P.step
    query = start + tl.arange(0, P.step)[None, :]
    q = read_step(q, start, call.queries, FULL, False, P)
    dout = read_step(dout, start, call.queries, FULL, True, P)
    # [keys, queries], so that w and draw enter the next products with no transpose.
    raw, dw = dot(k, tl.trans(q), None, P), dot(v, tl.trans(dout), None, P)
    valid = None if FULL else query < call.queries
    terms = _load_terms(saved_terms, query, valid, call)
    w, draw = _pairs(raw, dw, terms, query, key, valid, None, at, call, P)
    return dot(draw, q, acc[0], P), dot(w, dout, acc[1], P)


@triton.jit
def _dq_diagonal(acc, mine, k, v, start, offset, walk, buffers, at, call, P: tl.constexpr):
    q, dout, terms, query = mine
    if (start + offset > -P.own) & (start + offset < call.keys):
        key = start + offset + tl.arange(0, P.own)
        valid = off_the_walk(walk, key, call.keys, P)
        keys = read(k, start + offset, valid, P.own, False, P)
        raw, dw = row_dots(q, keys), row_dots(dout, read(v, start + offset, valid, P.own, True, P))
        _, draw = _pairs(raw, dw, terms, query, key[:, None], valid[:, None], buffers, at, call, P)
        acc += draw * keys.to(tl.float32)
    return acc


@triton.jit
def _dkv_diagonal(acc, mine, theirs, start, offset, walk, extras, at, call, P: tl.constexpr):
    k, v, key = mine
    dk, dv = acc
    if (start + offset > -P.own) & (start + offset < call.queries):
        query = start + offset + tl.arange(0, P.own)
        valid = off_the_walk(walk, query, call.queries, P)
        valid &= (query < extras[0]) | (query >= extras[1])
        q = read(theirs[0], start + offset, valid, P.own, False, P)
        dout = read(theirs[1], start + offset, valid, P.own, True, P)
        terms = _load_terms(theirs[2], query[:, None], valid[:, None], call)
        raw, dw = row_dots(k, q), row_dots(v, dout)
        w, draw = _pairs(raw, dw, terms, query[:, None], key, valid[:, None], None, at, call, P)
        dk += draw * q.to(tl.float32)
        dv += w * dout.to(tl.float32)
    return dk, dv
