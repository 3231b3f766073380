# mypy: allow-untyped-defs
"""The backward kernels. Both recompute the softmax, and neither needs atomics for Q, K or V.

    p = softmax(score(raw))     w = weight(p)              out = w @ v
    dw = dout @ v.T             dp = weight'(dw)           dv = w.T @ dout
    ds = p * (dp - delta)       draw = score'(ds)          dq = draw @ k, dk = draw.T @ q

`delta` is each row's sum of p * dp. As `weight` is linear, that equals its sum of out * dout,
but for the rounding of `out`. Where that would show, a first walk corrects it.
`query_gradients` runs first, and leaves each row's terms for `key_gradients`, as
[batch, 4, pitch].
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_rewrite.kernels.triton.blocks import (
    LOG2E,
    any_of,
    as_factor,
    dot,
    member_of,
    read_column,
    read_own,
    read_step,
    row_dots,
    select,
    select_walked,
    unravel,
    write,
)
from attn_rewrite.kernels.triton.forward import STARVED, owned_queries
from attn_rewrite.kernels.triton.pointwise import exp2, fma
from attn_rewrite.kernels.triton.walk import (
    diagonal,
    edge_block,
    full_block,
    is_walked,
    off_the_walk,
    plan_walk,
    scheduled,
)


class RowTerms(NamedTuple):
    """p = exp2((score - shift) * log2(e) + log_share)."""

    shift: Any
    log_share: Any  # -log2(total)
    log_both: Any  # log_share - shift * log2(e): only for rows whose maximum is no fill
    delta: Any


@triton.jit
def query_gradients(
    q, k, v, sink, out, dout, dq, block_map, statistics, dsink, buffers, saved_terms, starved_rows,
    call, k_descriptor, v_descriptor, pitch, reach, P: tl.constexpr,
):  # fmt: skip
    """dQ, and the gradients of the sink and the operands. Grid: (batch x query blocks,)."""
    flat, own = owned_queries(call, P)
    at = unravel(flat, call.batch)
    start = own * P.own
    query = start + tl.arange(0, P.own)
    valid = query < call.queries
    row = flat.to(tl.int64) * call.queries + query
    q = read_own(select(q, at), start, valid, False, P)
    dout = read_own(select(dout, at), start, valid, True, P)
    out = read_own(select(out, at), start, valid, True, P)
    k, v = select_walked(k, k_descriptor, at), select_walked(v, v_descriptor, at)

    maximum = tl.load(statistics + row, valid, 0.0)
    total = tl.load(statistics + call.rows + row, valid, 1.0)
    shift = tl.where(maximum == float("-inf"), 0.0, maximum)
    empty = float("-inf") if P.program.empty_rows_zero else float("nan")  # p is 0, or NaN
    log_share = tl.where(total == 0, empty, -tl.log2(total))
    delta = tl.sum(out.to(tl.float32) * as_factor(dout, P).to(tl.float32), 1)
    terms = RowTerms(shift, log_share, fma(shift, -LOG2E, log_share), delta)
    sunk = tl.full((P.own,), 0, tl.float32)  # the sink's share
    if sink is not None:
        sunk = exp2((read_column(sink, at, query, valid) - shift) * LOG2E + log_share)

    extra = 0  # starved rows reach every key, and so does a row of NaN, as in eager
    if P.program.skips:
        starved = any_of((log_share != log_share) | ((total > 0) & (maximum <= STARVED)))
        extra = tl.where(starved, (call.keys + P.step - 1) // P.step, 0)
        tl.atomic_max(starved_rows + 2 * flat, call.queries - start, starved, sem="relaxed")
        tl.atomic_max(starved_rows + 2 * flat + 1, start + P.own, starved, sem="relaxed")

    walk = plan_walk(own, reach, block_map, at, call, P)
    course = (start, walk, extra, reach)
    if P.program.sums_rows:
        mine = (q, dout, _as_columns(terms), query[:, None])
        excess = _dq_walk(tl.full((P.own, 1), 0, tl.float32), mine, k, v, course, None, at, call, P)
        excess = tl.reshape(excess, (P.own,)) - sunk * delta
        delta += tl.where(tl.abs(excess) < float("inf"), excess, 0.0)
        terms = RowTerms(shift, log_share, terms.log_both, delta)
    for n in tl.static_range(4):
        tl.store(saved_terms + (4 * flat.to(tl.int64) + n) * pitch + query, terms[n], query < pitch)
    if sink is not None:
        tl.store(dsink + row, -sunk * delta, valid)

    mine = (q, dout, _as_columns(terms), query[:, None])
    acc = tl.full((P.own, P.padded_width), 0, tl.float32)
    acc = _dq_walk(acc, mine, k, v, course, buffers, at, call, P)
    write(select(dq, at), start, tl.arange(0, P.own), valid, acc * P.program.factor, P.width, P)


@triton.jit
def key_gradients(
    q, k, v, dout, dk, dv, block_map, saved_terms, starved_rows,
    call, q_descriptor, dout_descriptor, pitch, sharing, reach, P: tl.constexpr,
):  # fmt: skip
    """dK and dV, summed over a group of batch positions. Grid: (groups x key blocks,)."""
    group, own = scheduled((call.keys + P.own - 1) // P.own, call)
    which = unravel(group, sharing.groups)
    leader, _ = member_of(which, tl.full((), 0, tl.int32), sharing, call)
    start = own * P.own
    key = start + tl.arange(0, P.own)
    valid = key < call.keys
    k = read_own(select(k, leader), start, valid, False, P)
    v = read_own(select(v, leader), start, valid, True, P)
    mine = (k, v, key[:, None])
    acc = (
        tl.full((P.own, P.padded_width), 0, tl.float32),
        tl.full((P.own, P.padded_value_width), 0, tl.float32),
    )
    for member in range(sharing.members):
        at, flat = member_of(which, tl.cast(member, tl.int32), sharing, call)
        theirs = (
            select_walked(q, q_descriptor, at),
            select_walked(dout, dout_descriptor, at),
            saved_terms + 4 * flat * pitch,
            pitch,
        )
        first_extra, extra = 0, 0  # the blocks from the first starved row to the last
        if P.program.skips:
            first_extra = (call.queries - tl.load(starved_rows + 2 * flat)) // P.step
            end = tl.minimum(tl.load(starved_rows + 2 * flat + 1), call.queries)
            extra = tl.maximum((end + P.step - 1) // P.step - first_extra, 0)
        walk = plan_walk(own, reach, block_map, at, call, P)
        if P.sparse:
            extras = (first_extra * P.step, (first_extra + extra) * P.step)
            for n in range(reach.diagonal_count):
                offset = diagonal(reach, n)
                acc = _dkv_diagonal(acc, mine, theirs, start, offset, walk, extras, at, call, P)
        if P.has_full_blocks:
            for n in range(walk.fulls):
                acc = _dkv_block(acc, mine, theirs, full_block(walk, n, P), at, call, True, P)
        for n in range(walk.edges + extra):
            block = _edge_or_extra(walk, n, first_extra, call.queries, P)
            acc = _dkv_block(acc, mine, theirs, block, at, call, False, P)
    write(
        select(dk, leader), start, tl.arange(0, P.own), valid, acc[0] * P.program.factor, P.width, P
    )
    write(select(dv, leader), start, tl.arange(0, P.own), valid, acc[1], P.value_width, P)


@triton.jit
def _dq_walk(acc, mine, k, v, course, buffers, at, call, P: tl.constexpr):
    """Adds dQ to `acc`, or if that is one column, each row's sum of ds."""
    start, walk, extra, reach = course
    if P.sparse:
        for n in range(tl.where(extra == 0, reach.diagonal_count, 0)):
            offset = diagonal(reach, n)
            acc = _dq_diagonal(acc, mine, k, v, start, offset, walk, buffers, at, call, P)
    if P.has_full_blocks:
        for n in range(walk.fulls):
            acc = _dq_block(acc, mine, k, v, full_block(walk, n, P), buffers, at, call, True, P)
    for n in range(walk.edges + extra):
        block = _edge_or_extra(walk, n, 0, call.keys, P)
        acc = _dq_block(acc, mine, k, v, block, buffers, at, call, False, P)
    return acc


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
    return RowTerms(t.shift[:, None], t.log_share[:, None], t.log_both[:, None], t.delta[:, None])


@triton.jit
def _load_terms(saved_terms, pitch, query, valid):
    """In the shape of `query`. The compiler drops the loads that a block does not use."""
    terms = ()
    for n in tl.static_range(4):
        addresses = saved_terms + n * pitch + query
        term = tl.load(addresses) if valid is None else tl.load(addresses, valid, 0.0)
        terms = terms + (term,)  # noqa: RUF005
    return RowTerms(terms[0], terms[1], terms[2], terms[3])


@triton.jit
def _pairs(raw, dw, terms, query, key, valid, buffers, at, call, P: tl.constexpr):
    """`w`, `ds` and `draw` for a tile of any orientation. `valid` is None in a full block.

    With `buffers`, it also adds the operands' gradients to them.
    """
    if valid is None and P.folds_scale:
        p = exp2(fma(raw, LOG2E * P.program.scale, terms.log_both))
    else:
        if valid is None:
            score = P.program.interior(raw, query, key, at, call)
        else:
            score = P.program.score(raw, query, key, at, call)
        p = exp2(fma(score - terms.shift, LOG2E, terms.log_share))
    w = P.program.weight(p, query, key, at, call)
    ds = p * (P.program.weight_gradient(p, dw, query, key, at, call) - terms.delta)
    if valid is None:
        draw = P.program.interior_gradient(raw, ds, query, key, at, call)
    else:
        draw = P.program.score_gradient(raw, ds, query, key, at, call)
        w, ds, draw = tl.where(valid, w, 0.0), tl.where(valid, ds, 0.0), tl.where(valid, draw, 0.0)
    if buffers is not None and P.program.scatters:
        counted = (query < call.queries) & (key < call.keys if valid is None else valid)
        P.program.score_scatter(raw, ds, counted, buffers, query, key, at, call)
        P.program.weight_scatter(p, dw, counted, buffers, query, key, at, call)
    return w, ds, draw


@triton.jit
def _dq_block(acc, mine, k, v, block, buffers, at, call, FULL: tl.constexpr, P: tl.constexpr):
    q, dout, terms, query = mine
    start = block * P.step
    key = start + tl.arange(0, P.step)[None, :]
    k = read_step(k, start, call.keys, FULL, False, P)
    v = read_step(v, start, call.keys, FULL, True, P)
    raw, dw = dot(q, tl.trans(k), None, P), dot(dout, tl.trans(v), None, P)  # [queries, keys]
    valid = None if FULL else key < call.keys
    _, ds, draw = _pairs(raw, dw, terms, query, key, valid, buffers, at, call, P)
    return acc + tl.sum(ds, 1, keep_dims=True) if acc.shape[1] == 1 else dot(draw, k, acc, P)


@triton.jit
def _dkv_block(acc, mine, theirs, block, at, call, FULL: tl.constexpr, P: tl.constexpr):
    k, v, key = mine
    q, dout, saved_terms, pitch = theirs
    start = block * P.step
    query = start + tl.arange(0, P.step)[None, :]
    q = read_step(q, start, call.queries, FULL, False, P)
    dout = read_step(dout, start, call.queries, FULL, True, P)
    # [keys, queries], so that w and draw enter the next products with no transpose.
    raw, dw = dot(k, tl.trans(q), None, P), dot(v, tl.trans(dout), None, P)
    valid = None if FULL else query < call.queries
    terms = _load_terms(saved_terms, pitch, query, None if FULL else query < pitch)
    w, _, draw = _pairs(raw, dw, terms, query, key, valid, None, at, call, P)
    return dot(draw, q, acc[0], P), dot(w, dout, acc[1], P)


@triton.jit
def _dq_diagonal(acc, mine, k, v, start, offset, walk, buffers, at, call, P: tl.constexpr):
    q, dout, terms, query = mine
    if (start + offset > -P.own) & (start + offset < call.keys):
        key = start + offset + tl.arange(0, P.own)
        valid = off_the_walk(walk, key, call.keys, P)
        keys = read_own(k, start + offset, valid, False, P)
        raw, dw = row_dots(q, keys), row_dots(dout, read_own(v, start + offset, valid, True, P))
        _, ds, draw = _pairs(
            raw, dw, terms, query, key[:, None], valid[:, None], buffers, at, call, P
        )
        acc = acc + ds if acc.shape[1] == 1 else fma(keys.to(tl.float32), draw, acc)
    return acc


@triton.jit
def _dkv_diagonal(acc, mine, theirs, start, offset, walk, extras, at, call, P: tl.constexpr):
    k, v, key = mine
    dk, dv = acc
    if (start + offset > -P.own) & (start + offset < call.queries):
        query = start + offset + tl.arange(0, P.own)
        valid = off_the_walk(walk, query, call.queries, P)
        valid &= (query < extras[0]) | (query >= extras[1])
        q = read_own(theirs[0], start + offset, valid, False, P)
        dout = read_own(theirs[1], start + offset, valid, True, P)
        terms = _load_terms(theirs[2], theirs[3], query[:, None], valid[:, None])
        raw, dw = row_dots(k, q), row_dots(v, dout)
        w, _, draw = _pairs(raw, dw, terms, query[:, None], key, valid[:, None], None, at, call, P)
        dk = fma(q.to(tl.float32), draw, dk)
        dv = fma(dout.to(tl.float32), w, dv)
    return dk, dv
