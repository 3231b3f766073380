"""The entry points, and the script of each. A stored mask's problem must come `with_block_map`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_rewrite.kernels.problem import Gradients, Problem, Result, summed
from attn_rewrite.kernels.triton import blockmap, division, tiles
from attn_rewrite.kernels.triton.arguments import Operand, Sharing, known
from attn_rewrite.kernels.triton.backward import key_gradients, query_gradients
from attn_rewrite.kernels.triton.division import blocks_in
from attn_rewrite.kernels.triton.forward import attend, combine
from attn_rewrite.kernels.triton.launch import Context, Walker, allows_tf32, blank
from attn_rewrite.kernels.triton.script import Script, replay
from attn_rewrite.spec.attention import Attention


class _Facts(NamedTuple):
    """All that a script depends on, besides the layouts of the problem's tensors."""

    spec: Attention
    sizes: tuple[int, ...]
    layout: tuple[int, ...]
    has_sink: bool
    tf32: bool

    def problem(self, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> Problem:
        sink, operands = rest[0] if self.has_sink else None, rest[self.has_sink :]
        return Problem(self.spec, q, k, v, sink, operands, self.sizes, self.layout)


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output, and the row statistics that `backward` takes."""
    facts, tensors = _taken_apart(problem)
    out, statistics = replay(_forward, (facts,), tensors)
    return out, statistics


def backward(
    problem: Problem, out: Tensor, statistics: Tensor, grad_out: Tensor, wanted: Sequence[int]
) -> Gradients:
    """`wanted` numbers the operands that need a gradient."""
    if grad_out.stride(-1) != 1:  # as that of a sum is: a copy costs less than narrow loads
        grad_out = grad_out.contiguous()
    facts, tensors = _taken_apart(problem)
    given = out, statistics, grad_out, *tensors
    dq, dk, dv, dsink, *sums = replay(_backward, (facts, tuple(wanted)), given)
    dk, dv = summed(dk, problem.k), summed(dv, problem.v)
    return Gradients(dq, dk, dv, dsink, dict(zip(wanted, sums, strict=False)))


def map_blocks(
    mask: Attention,
    operands: Sequence[Tensor],
    sizes: Sequence[int],
    shape: Sequence[int],
    block_map: Tensor,
) -> None:
    replay(_map_blocks, (mask, tuple(sizes), tuple(shape)), (block_map, *operands))


def _taken_apart(p: Problem) -> tuple[_Facts, tuple[Tensor, ...]]:
    """The sink becomes a column."""
    sink = () if p.sink is None else (p.sink.unsqueeze(-1),)
    tf32 = 4 in (p.q.itemsize, p.v.itemsize) and allows_tf32()
    facts = _Facts(p.spec, tuple(p.sizes), tuple(p.layout), bool(sink), tf32)
    return facts, (p.q, p.k, p.v, *sink, *p.operands)


def _forward(script: Script, facts: _Facts, *tensors: Tensor) -> Sequence[Tensor]:
    problem = facts.problem(*tensors)
    context, ghost = Context.of(script, problem, None), problem.like_on("meta")
    out, statistics = script.empty(ghost.new_output()), script.empty(ghost.new_statistics())
    views = context.views(problem.q, problem.k, problem.v, problem.sink, out)

    sharing = division.forward_sharing(problem)
    packed_rows = sharing.members * problem.queries if sharing else None
    walker = Walker(context, problem, "forward", (problem.k, problem.v), packed_rows)
    programs = math.prod(sharing.groups if sharing else problem.batch) * walker.blocks
    splits = division.splits(problem, context.band, context.card, walker.tiles, programs)
    state = walker.plan.own * (walker.plan.padded_value_width + 2)
    parts = script.empty(blank(programs, splits, state)) if splits > 1 else None
    walker.launch(attend, (programs, splits), views, (statistics, parts), (sharing,))
    if splits > 1:
        others = statistics, parts, context.call, splits, sharing
        walker.follow(combine, (programs,), *views, *others)
    return out, statistics


def _backward(
    script: Script,
    facts: _Facts,
    wanted: tuple[int, ...],
    out: Tensor,
    statistics: Tensor,
    grad_out: Tensor,
    *tensors: Tensor,
) -> Sequence[Tensor | None]:
    problem = facts.problem(*tensors)
    context, ghost = Context.of(script, problem, wanted, out, grad_out), problem.like_on("meta")
    q, k, v, count = problem.q, problem.k, problem.v, math.prod(problem.batch)
    sharing = division.backward_sharing(problem, context.card)
    dq = script.empty(ghost.new_gradient("q"))
    dk, dv = (script.empty(_group_gradient(ghost, x, sharing)) for x in ("k", "v"))
    dsink = None if problem.sink is None else script.empty(blank(*q.shape[:-1]))
    shapes = [tuple(problem.operands[n].shape) for n in wanted]
    shapes += [x.shape(context.batch, *context.lengths) for x in context.program.summed_tables]
    sums = [script.zeros(blank(*shape)) for shape in shapes]
    buffers = tuple(Operand.of(x, problem.queries > tiles.FEW) for x in sums)
    # Rows of whole vectors, so that dK/dV reads them alike at every length
    pitch = known(blocks_in(problem.queries, tiles.SMALLEST) * tiles.SMALLEST, 4)
    terms = script.empty(blank(count, 4, pitch))
    # For each batch position: how far from the end the starved rows begin, and where they end.
    # Zeroing it also gives autograd's thread the CUDA context that launching needs.
    starved = script.zeros(blank(count, 2, dtype=torch.int32))

    walker = Walker(context, problem, "dq", (k, v))
    views = context.views(q, k, v, problem.sink, out, grad_out, dq)
    others = statistics, dsink, buffers, terms, starved
    walker.launch(query_gradients, (count * walker.blocks,), views, others, (pitch,))
    if context.program.summed_tables:
        context.tabulate(buffers)
    walker = Walker(context, problem, "dkv", (q, grad_out))
    views = context.views(q, k, v, grad_out, dk, dv)
    grid = (math.prod(sharing.groups) * walker.blocks,)
    walker.launch(key_gradients, grid, views, (terms, starved), (pitch, sharing))
    return dq, dk, dv, dsink, *sums


def _group_gradient(problem: Problem, of: Result, sharing: Sharing) -> Tensor:
    """One matrix for each group. In float32, if several are still to be summed."""
    like = getattr(problem, of)
    if sharing.groups == like.shape[:-2]:
        return problem.new_gradient(of)
    return blank(*sharing.groups, *like.shape[-2:])


def _map_blocks(
    script: Script,
    mask: Attention,
    sizes: Sequence[int],
    shape: Sequence[int],
    block_map: Tensor,
    *operands: Tensor,
) -> Sequence[Any]:
    context = Context(script, mask, None, shape, sizes, operands, (block_map,), in_vectors=False)
    batch, panel = context.batch, tiles.panel(mask)
    count, rows, columns = math.prod(batch), *(blocks_in(n, panel) for n in shape[-2:])
    (view,), reach = context.views(block_map), context.reach(owns_keys=False)
    fixed = context.call, reach, context.program, panel
    script.launch(blockmap.classify_panels, (count * rows * columns,), view, *fixed)
    script.launch(blockmap.list_panels, (count * (rows + columns),), view, batch, rows, columns)
    return ()
