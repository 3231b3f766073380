"""The entry points: allocate the results and launch the kernels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attn_rewrite.kernels.problem import Gradients, Problem
from attn_rewrite.kernels.triton.arguments import Plan
from attn_rewrite.kernels.triton.backward import key_gradients, query_gradients
from attn_rewrite.kernels.triton.forward import attend, combine
from attn_rewrite.kernels.triton.launch import Launcher, blocks_in, operand

_BLOCKS_PER_SPLIT = 4  # fewer would not fill the load pipeline


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output, and the row statistics that `backward` takes."""
    out, statistics = problem.new_output(), problem.new_statistics()
    launcher = Launcher(problem, None, ())
    tensors = (*launcher.qkv, launcher.sink, launcher.view(out), statistics)

    def launch(plan: Plan, options: dict[str, int]) -> None:
        programs = math.prod(problem.batch) * blocks_in(problem.queries, plan.own)
        splits = _splits(launcher, plan, programs)
        parts = None
        if splits > 1:
            state = plan.own * (plan.padded_value_width + 2)
            parts = statistics.new_empty((programs, splits, state))
        route = launcher.route(plan)
        launcher.run(attend, (programs, splits), *tensors, parts, *route, launcher.call, plan, **options)
        if splits > 1:
            launcher.run(combine, (programs,), *tensors, parts, splits, launcher.call, plan, **options)

    launcher.fit("forward", launch)
    return out, statistics


def backward(
    problem: Problem, out: Tensor, statistics: Tensor, grad_out: Tensor, wanted: Sequence[int]
) -> Gradients:
    """`wanted` numbers the operands that need a gradient."""
    launcher = Launcher(problem, tuple(wanted), (out, grad_out))
    view, call, count = launcher.view, launcher.call, math.prod(problem.batch)
    q, k, v = problem.q, problem.k, problem.v
    dq, dout = q.new_empty(q.shape), view(grad_out)
    dsink = None if problem.sink is None else statistics.new_empty(q.shape[:-1])
    operands = {n: statistics.new_zeros(problem.operands[n].shape) for n in wanted}
    terms = statistics.new_empty((4, call.rows))
    # For each batch position: how far from the end the starved rows begin, and where they end.
    starved = q.new_zeros((count, 2), dtype=torch.int32) if launcher.program.skips else None

    def launch_dq(plan: Plan, options: dict[str, int]) -> None:
        grid = (count * blocks_in(problem.queries, plan.own),)
        inputs = (*launcher.qkv, launcher.sink, view(out), dout, statistics)
        results = view(dq), dsink, tuple(map(operand, operands.values())), terms, starved
        launcher.run(query_gradients, grid, *inputs, *results, *launcher.route(plan), call, plan, **options)

    launcher.fit("dq", launch_dq)

    group = _group(launcher)
    groups = tuple(n // members for n, members in zip(launcher.batch, group, strict=True))
    dk, dv = _new_gradient(k, groups), _new_gradient(v, groups)

    def launch_dkv(plan: Plan, options: dict[str, int]) -> None:
        grid = (math.prod(groups) * blocks_in(problem.keys, plan.own),)
        tensors = (*launcher.qkv, dout, view(dk), view(dv), terms, starved)
        sharing = groups, group, math.prod(group)
        launcher.run(key_gradients, grid, *tensors, *sharing, *launcher.route(plan), call, plan, **options)

    launcher.fit("dkv", launch_dkv)
    return Gradients(dq, _summed_like(dk, k), _summed_like(dv, v), dsink, operands)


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


def _new_gradient(like: Tensor, groups: tuple[int, ...]) -> Tensor:
    """One matrix for each group. In float32, if several are still to be summed."""
    final = math.prod(groups) == math.prod(like.shape[:-2])
    return like.new_empty((*groups, *like.shape[-2:]), dtype=like.dtype if final else torch.float32)


def _summed_like(gradient: Tensor, like: Tensor) -> Tensor:
    if gradient.numel() > like.numel():
        batch = (1,) * (gradient.ndim - like.ndim) + like.shape[:-2]
        split = [n for have, want in zip(gradient.shape, batch, strict=False) for n in (want, have // want)]
        gradient = gradient.view(*split, -1).sum(tuple(range(1, len(split), 2)))
    return gradient.view(like.shape)
