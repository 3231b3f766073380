"""The host's side of a call: allocating, running on PyTorch's threads, and merging splits."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_rewrite.internals import dispatch
from attn_rewrite.kernels.cpu import target
from attn_rewrite.kernels.cpu.arguments import BLOCK, Scratch, Variant, packed
from attn_rewrite.kernels.cpu.build import Build, build
from attn_rewrite.kernels.cpu.listing import list_bytes
from attn_rewrite.kernels.cpu.pages import LARGE, on_huge_pages
from attn_rewrite.kernels.cpu.plan import Extent, Plan, plan_of
from attn_rewrite.kernels.cpu.program import program_of
from attn_rewrite.kernels.cpu.scratch import LINE
from attn_rewrite.kernels.cpu.tables import add_gradient, tabulated
from attn_rewrite.kernels.cpu.task import padded
from attn_rewrite.kernels.problem import (
    Gradients,
    Problem,
    Result,
    dense_strides,
    like_on,
    size_of,
    summed,
)
from attn_rewrite.kernels.schedule.derived import derivatives
from attn_rewrite.spec.visibility import STARVED

Tensors = dict[str, Tensor]


def forward(problem: Problem, may_split: bool = True) -> tuple[Tensor, Tensor]:
    plan = plan_for(problem, None, may_split)
    tensors = _tensors(problem, plan)
    _run(plan, tensors)
    out, statistics = tensors["out"], tensors["statistics"]
    if (splits := plan.division.splits) == 1:
        return out, statistics
    maxima, totals = _every_part(statistics, splits).unbind(1)
    maximum = maxima.amax(0)
    shares = (maxima - maximum).exp_().mul_(totals)
    total = shares.sum(0)
    if not maximum.where(total > 0, -math.inf).min() > STARVED:  # a row is starved, empty or NaN
        return forward(problem, may_split=False)
    merged = _every_part(out, splits).mul_(shares.div_(total).unsqueeze(-1)).sum(0)
    return merged, torch.stack([maximum, total])


def backward(
    problem: Problem, out: Tensor, statistics: Tensor, grad_out: Tensor, wanted: Sequence[int]
) -> Gradients:
    plan = plan_for(problem, tuple(wanted))
    if _needs_unrounded(problem, wanted):
        out = forward(replace(problem, v=problem.v.float()))[0]
    tensors = _tensors(problem, plan, out=out, statistics=statistics, grad_out=grad_out)
    program = plan.program
    _run(plan, tensors)
    copies = len(problem.batch) + 1
    found = {n: _sum_over(tensors[f"gradient{n}"], copies) for n in plan.gradients}
    for n, table in enumerate(program.tables, program.first_table):
        if n in found:
            gradient, source = found.pop(n), table.expr.number
            total = found.setdefault(source, gradient.new_zeros(problem.operands[source].shape))
            add_gradient(problem, plan.extent, table, gradient.to(total.dtype), total)
    operands = {
        n: found[n] if n in found else torch.zeros_like(problem.operands[n]) for n in wanted
    }
    dq, splits = tensors["dq"], plan.division.splits
    dq = dq if splits == 1 else _every_part(dq, splits).sum(0)
    dk, dv = summed(tensors["dk"], problem.k), summed(tensors["dv"], problem.v)
    return Gradients(dq, dk, dv, tensors.get("dsink"), operands)


def workspace(problem: Problem, grad_out: Tensor | None, wanted: Sequence[int]) -> int:
    """Allocates as a real call would, on the meta device."""
    with dispatch.real_tensors():
        problem = problem.like_on("meta")
        given = [problem.q, problem.k, problem.v, problem.sink, *problem.operands]
        plan = plan_for(problem, None if grad_out is None else tuple(wanted))
        out, statistics = problem.new_output(), problem.new_statistics()
        if grad_out is None:
            tensors, results = _tensors(problem, plan), [out, statistics]
        else:
            given += [out, statistics, grad_out := like_on(grad_out, "meta")]
            out = out.float() if _needs_unrounded(problem, wanted) else out
            tensors = _tensors(problem, plan, out=out, statistics=statistics, grad_out=grad_out)
            results = [problem.q, problem.k, problem.v, *(problem.operands[n] for n in wanted)]
    made = [x for x in tensors.values() if not any(x is y for y in given)]
    held = sum(x.untyped_storage().nbytes() for x in made)
    return max(0, held + plan.threads * _prepared(plan, tensors)[1].total - size_of(*results))


def plan_for(problem: Problem, wanted: tuple[int, ...] | None, may_split: bool = True) -> Plan:
    operands, sizes = tuple(map(Tensor.size, problem.operands)), tuple(problem.sizes)
    shapes = problem.q.shape, problem.k.shape, problem.v.shape
    program = program_of(problem.spec, wanted, len(operands), len(sizes))
    extent = Extent(*shapes, operands, sizes, torch.get_num_threads())
    return plan_of(program, extent, wanted is not None, may_split)


def _needs_unrounded(problem: Problem, wanted: Sequence[int]) -> bool:
    return problem.v.itemsize == 2 and derivatives(problem.spec, tuple(wanted)).sums_rows


class _Buffer(NamedTuple):
    """A tensor that the kernel writes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    splits: int = 1  # further copies follow it in memory, one for each split of the keys
    is_summed_into: bool = False

    @classmethod
    def like(cls, x: Tensor) -> "_Buffer":
        return cls(x.shape, x.stride(), x.dtype)

    @classmethod
    def dense(
        cls, shape: Sequence[int], dtype: torch.dtype = torch.float32, **more: Any
    ) -> "_Buffer":
        return cls(tuple(shape), tuple(dense_strides(shape)), dtype, **more)


def _tensors(problem: Problem, plan: Plan, **saved: Tensor) -> Tensors:
    """All that the kernel reads and writes, by name."""
    tensors = {"q": problem.q, "k": problem.k, "v": problem.v, **saved}
    for name, x in tensors.items():
        if x.stride(-1) != 1 and x.shape[-1] != 1:
            # One copy costs less than gathering features for every panel.
            tensors[name] = x.contiguous()
    operands = [
        *problem.operands,
        *map(partial(tabulated, problem, plan.extent), plan.program.tables),
    ]
    operands += [] if problem.sink is None else [problem.sink]
    for n, x in enumerate(operands):
        if 0 in x.shape:
            raise IndexError("attention reads from an empty tensor")
        tensors[f"operand{n}"] = x
    types, device = (problem.q.dtype, problem.v.dtype), problem.q.device
    buffers = _buffers(plan, tuple(problem.layout), *types, problem.sink is not None)
    for name, (shape, strides, dtype, splits, is_summed_into) in buffers:
        if splits == 1:
            x = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        else:
            x = torch.empty((splits, *shape), dtype=dtype, device=device)[0]
        if x.nbytes >= LARGE:
            on_huge_pages(x)
        tensors[name] = x.zero_() if is_summed_into else x
    return tensors | plan.masks


@lru_cache(256)
def _buffers(
    plan: Plan,
    layout: tuple[int, ...],
    key_type: torch.dtype,
    value_type: torch.dtype,
    has_sink: bool,
) -> list[tuple[str, _Buffer]]:
    """What the kernel writes, by name."""
    extent, splits = plan.extent, plan.division.splits
    rows = extent.q[:-1]
    with dispatch.real_tensors():
        q, k = (torch.empty(x, dtype=key_type, device="meta") for x in (extent.q, extent.k))
        v = torch.empty(extent.v, dtype=value_type, device="meta")
        problem = Problem(plan.program.spec, q, k, v, layout=layout)
        out, dq = _Buffer.like(problem.new_output()), _Buffer.like(problem.new_gradient("q"))
        dk, dv = _for_each_team(problem, plan, "k"), _for_each_team(problem, plan, "v")
    if splits > 1:
        out, dq = (_Buffer.dense(x.shape, splits=splits) for x in (out, dq))
    buffers = (
        {"kinds": _Buffer.dense(plan.kinds_shape, torch.uint8, is_summed_into=True)}
        if plan.program.scans
        else {}
    )
    if not plan.backward:
        return [
            *buffers.items(),
            ("out", out),
            ("statistics", _Buffer.dense((2, *rows), splits=splits)),
        ]
    row = padded(extent.q[-1]) + padded(extent.v[-1])
    buffers |= {"dq": dq, "dk": dk, "dv": dv}
    buffers["sums"] = _Buffer.dense((plan.holders, (plan.keys + -plan.keys % BLOCK) * row))
    if has_sink:
        buffers["dsink"] = _Buffer.dense(rows)
    for n, (shape, dtype) in plan.gradients.items():
        buffers[f"gradient{n}"] = _Buffer.dense(shape, dtype, is_summed_into=True)
    return [*buffers.items()]


def _run(plan: Plan, tensors: Tensors) -> None:
    kernel, scratch = _prepared(plan, tensors)
    space = _new_scratch(tensors["q"], plan.threads * scratch.total)
    numbers = [space.data_ptr(), *scratch[1:], *plan.numbers]
    arguments = packed(numbers, tensors)
    kernel.executable.run(plan.threads, arguments.buffer_info()[0])


def _new_scratch(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def _prepared(plan: Plan, tensors: Tensors) -> tuple[Build, Scratch]:
    types = tuple([(name, x.dtype, x.ndim) for name, x in tensors.items()])
    return _prepared_for(plan, types, target.host())


@lru_cache(256)
def _prepared_for(
    plan: Plan, types: tuple[tuple[str, torch.dtype, int], ...], processor: target.Target
) -> tuple[Build, Scratch]:
    extent = plan.extent
    shape = extent.q[-1], extent.v[-1], len(plan.batch), len(extent.sizes) + 1
    kernel = build(Variant(plan.program, processor, plan.backward, plan.by_rows, *shape, types))
    total = kernel.fixed_bytes + plan.division.slots * kernel.slot_bytes
    total += LINE + plan.by_rows * list_bytes(plan.keys)
    return kernel, Scratch(0, kernel.fixed_bytes, kernel.slot_bytes, total)


def _for_each_team(problem: Problem, plan: Plan, of: Result) -> _Buffer:
    """dK or dV. In float32, if several teams' are still to be summed."""
    x = getattr(problem, of)
    teams = [n // members for n, members in zip(plan.batch, plan.division.team, strict=True)]
    if tuple(teams) == x.shape[:-2]:
        return _Buffer.like(problem.new_gradient(of))
    return _Buffer.dense((*teams, *x.shape[-2:]))


def _every_part(first: Tensor, splits: int) -> Tensor:
    return first.as_strided((splits, *first.shape), (first.numel(), *first.stride()))


def _sum_over(x: Tensor, leading: int) -> Tensor:
    """The sum over so many leading axes, with no copy if they hold one term."""
    return x[(0,) * leading] if math.prod(x.shape[:leading]) == 1 else x.sum([*range(leading)])
