"""The entry points: allocate the results and launch the kernels."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from attn_rewrite.kernels.problem import Gradients, Problem, Result, summed
from attn_rewrite.kernels.triton.arguments import Plan
from attn_rewrite.kernels.triton.backward import key_gradients, query_gradients
from attn_rewrite.kernels.triton.forward import attend, combine
from attn_rewrite.kernels.triton.launch import Launcher, Route, blocks_in, operand

_BLOCKS_PER_SPLIT = 4  # fewer would not fill the load pipeline


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output, and the row statistics that `backward` takes."""
    out, statistics = problem.new_output(), problem.new_statistics()
    launcher = Launcher(problem, None, ())
    tensors = (*launcher.qkv, launcher.sink, launcher.view(out), statistics)

    def launch(plan: Plan, route: Route) -> None:
        programs = math.prod(problem.batch) * blocks_in(problem.queries, plan.own)
        splits = _splits(launcher, plan, programs)
        state = plan.own * (plan.padded_value_width + 2)
        parts = statistics.new_empty((programs, splits, state)) if splits > 1 else None
        launcher.run_planned(attend, (programs, splits), plan, *tensors, parts, *route)
        if splits > 1:
            plan = replace(plan, uses_tma=False)
            launcher.run_planned(combine, (programs,), plan, *tensors, parts, splits)

    launcher.fit("forward", (problem.k, problem.v), launch)
    return out, statistics


def backward(
    problem: Problem, out: Tensor, statistics: Tensor, grad_out: Tensor, wanted: Sequence[int]
) -> Gradients:
    """`wanted` numbers the operands that need a gradient."""
    if grad_out.stride(-1) != 1:  # as that of a sum is: a copy costs less than narrow loads
        grad_out = grad_out.contiguous()
    launcher = Launcher(problem, tuple(wanted), (out, grad_out))
    view, call, count = launcher.view, launcher.call, math.prod(problem.batch)
    q, k, v = problem.q, problem.k, problem.v
    dq, dout = problem.new_gradient("q"), view(grad_out)
    dsink = None if problem.sink is None else statistics.new_empty(q.shape[:-1])
    operands = {n: statistics.new_zeros(problem.operands[n].shape) for n in wanted}
    shapes = [x.shape(call.batch, call.queries, call.keys) for x in launcher.program.summed_tables]
    buffers = tuple(map(operand, [*operands.values(), *map(statistics.new_zeros, shapes)]))
    terms = statistics.new_empty((4, call.rows))
    # For each batch position: how far from the end the starved rows begin, and where they end.
    # Zeroing it also gives autograd's thread the CUDA context that encoding a descriptor needs.
    starved = q.new_zeros((count, 2), dtype=torch.int32)

    def launch_dq(plan: Plan, route: Route) -> None:
        grid = (count * blocks_in(problem.queries, plan.own),)
        inputs = (*launcher.qkv, launcher.sink, view(out), dout, statistics)
        results = view(dq), dsink, buffers, terms, starved
        launcher.run_planned(query_gradients, grid, plan, *inputs, *results, *route)

    launcher.fit("dq", (k, v), launch_dq)
    if launcher.program.summed_tables:
        launcher.tabulate(buffers)

    group = _group(launcher)
    groups = tuple(n // members for n, members in zip(launcher.batch, group, strict=True))
    dk, dv = _new_gradient(problem, "k", groups), _new_gradient(problem, "v", groups)

    def launch_dkv(plan: Plan, route: Route) -> None:
        grid = (math.prod(groups) * blocks_in(problem.keys, plan.own),)
        tensors = (*launcher.qkv, dout, view(dk), view(dv), terms, starved)
        sharing = groups, group, math.prod(group)
        launcher.run_planned(key_gradients, grid, plan, *tensors, *sharing, *route)

    launcher.fit("dkv", (q, grad_out), launch_dkv)
    return Gradients(dq, summed(dk, k), summed(dv, v), dsink, operands)


def _splits(launcher: Launcher, plan: Plan, programs: int) -> int:
    """Among how many programs to divide each walk, where few queries would leave the card idle."""
    if plan.sparse or launcher.call.queries > plan.own:
        return 1
    band = launcher.band
    blocks = min(launcher.call.keys, band.oldest - band.youngest + plan.own) // plan.step
    return max(1, min(2 * launcher.card.processors // programs, blocks // _BLOCKS_PER_SPLIT))


def _group(launcher: Launcher) -> tuple[int, ...]:
    """The shape of the batch positions that one dK/dV program sums: those that share K and V."""
    _, k, v = launcher.qkv
    group = tuple(map(math.gcd, k.groups, v.groups))
    programs = math.prod(launcher.batch) // math.prod(group) * blocks_in(launcher.call.keys, 128)
    return group if programs >= launcher.card.processors else (1,) * len(group)


def _new_gradient(problem: Problem, of: Result, groups: tuple[int, ...]) -> Tensor:
    """One matrix for each group. In float32, if several are still to be summed."""
    like = getattr(problem, of)
    if groups == like.shape[:-2]:
        return problem.new_gradient(of)
    return like.new_empty((*groups, *like.shape[-2:]), dtype=torch.float32)
