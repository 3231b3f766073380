"""The host's side of a call: allocating, running on PyTorch's threads, and merging splits."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from attn_rewrite.internals import dispatch, threads
from attn_rewrite.kernels.cpu import target
from attn_rewrite.kernels.cpu.arguments import BLOCK, Scratch, Variant, packed
from attn_rewrite.kernels.cpu.build import Build, build
from attn_rewrite.kernels.cpu.listing import list_bytes
from attn_rewrite.kernels.cpu.pages import on_huge_pages
from attn_rewrite.kernels.cpu.plan import Extent, Plan, plan_of
from attn_rewrite.kernels.cpu.program import program_of
from attn_rewrite.kernels.cpu.scratch import LINE
from attn_rewrite.kernels.cpu.task import padded
from attn_rewrite.kernels.problem import Gradients, Problem, Result, like_on, size_of, summed
from attn_rewrite.kernels.schedule.derived import derivatives
from attn_rewrite.kernels.schedule.evaluate import Evaluator
from attn_rewrite.kernels.schedule.tables import Table
from attn_rewrite.spec.expr import AGE
from attn_rewrite.spec.visibility import STARVED

Tensors = dict[str, Tensor]


def forward(problem: Problem, may_split: bool = True) -> tuple[Tensor, Tensor]:
    plan = plan_for(problem, None, may_split)
    tensors = _for_forward(problem, plan)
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
    tensors, program = _for_backward(problem, plan, out, statistics, grad_out), plan.program
    _run(plan, tensors)
    copies = len(problem.batch) + 1
    found = {n: _sum_over(tensors[f"gradient{n}"], copies) for n in plan.gradients()}
    for n, table in enumerate(program.tables, program.first_table):
        if n in found:
            gradient, source = found.pop(n), table.expr.number
            total = found.setdefault(source, gradient.new_zeros(problem.operands[source].shape))
            _along_ages(problem).accumulate(
                table.expr, gradient.to(total.dtype).view(_spread_shape(problem, table)), total
            )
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
            tensors, results = _for_forward(problem, plan), [out, statistics]
        else:
            given += [out, statistics, grad_out := like_on(grad_out, "meta")]
            out = out.float() if _needs_unrounded(problem, wanted) else out
            tensors = _for_backward(problem, plan, out, statistics, grad_out)
            results = [problem.q, problem.k, problem.v, *(problem.operands[n] for n in wanted)]
    made = [x for x in tensors.values() if not any(x is y for y in given)]
    held = sum(x.untyped_storage().nbytes() for x in made)
    return max(0, held + plan.threads * _prepared(plan, tensors)[1].total - size_of(*results))


def plan_for(problem: Problem, wanted: tuple[int, ...] | None, may_split: bool = True) -> Plan:
    operands, sizes = tuple(x.shape for x in problem.operands), tuple(problem.sizes)
    shapes = problem.q.shape, problem.k.shape, problem.v.shape
    program = program_of(problem.spec, wanted, len(operands), len(sizes))
    extent = Extent(*shapes, operands, sizes, torch.get_num_threads())
    return plan_of(program, extent, wanted is not None, may_split)


def _needs_unrounded(problem: Problem, wanted: Sequence[int]) -> bool:
    return problem.v.itemsize == 2 and derivatives(problem.spec, tuple(wanted)).sums_rows


def _inputs(problem: Problem, plan: Plan) -> Tensors:
    program = plan.program
    tensors = {"q": _rows(problem.q), "k": _rows(problem.k), "v": _rows(problem.v), **plan.masks}
    operands = [*problem.operands, *(_tabulated(problem, table) for table in program.tables)]
    operands += [] if problem.sink is None else [problem.sink]
    if any(not x.numel() for x in operands):
        raise IndexError("attention reads from an empty tensor")
    tensors |= {f"operand{n}": x for n, x in enumerate(operands)}
    if program.scans:
        tensors["kinds"] = problem.q.new_zeros(plan.kinds_shape, dtype=torch.uint8)
    return tensors


def _for_forward(problem: Problem, plan: Plan) -> Tensors:
    if (splits := plan.division.splits) == 1:
        out, statistics = problem.new_output(), problem.new_statistics()
    else:
        rows = problem.q.shape[:-1]
        out, statistics = (
            _first_part(problem, splits, x) for x in ((*rows, problem.v.shape[-1]), (2, *rows))
        )
    return _inputs(problem, plan) | {"out": on_huge_pages(out), "statistics": statistics}


def _for_backward(
    problem: Problem, plan: Plan, out: Tensor, statistics: Tensor, grad_out: Tensor
) -> Tensors:
    q, splits = problem.q, plan.division.splits
    row = padded(q.shape[-1]) + padded(problem.v.shape[-1])
    tensors = _inputs(problem, plan) | {
        "out": _rows(out),
        "statistics": statistics,
        "grad_out": _rows(grad_out),
        "dq": problem.new_gradient("q") if splits == 1 else _first_part(problem, splits, q.shape),
        "dk": _for_each_team(problem, plan, "k"),
        "dv": _for_each_team(problem, plan, "v"),
        "sums": statistics.new_empty((plan.holders, (problem.keys + -problem.keys % BLOCK) * row)),
    }
    if problem.sink is not None:
        tensors["dsink"] = statistics.new_empty(q.shape[:-1])
    for n, (shape, dtype) in plan.gradients().items():
        tensors[f"gradient{n}"] = on_huge_pages(q.new_empty(shape, dtype=dtype)).zero_()
    for name in "dq", "dk", "dv", "sums":
        on_huge_pages(tensors[name])
    return tensors


def _run(plan: Plan, tensors: Tensors) -> None:
    kernel, scratch = _prepared(plan, tensors)
    space = _new_scratch(tensors["q"], plan.threads * scratch.total)
    numbers = [space.data_ptr(), *scratch[1:], *plan.numbers]
    arguments = packed(numbers, tensors)
    threads.run(kernel.executable.address, plan.threads, arguments.buffer_info()[0])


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


def _rows(x: Tensor) -> Tensor:
    """With each row contiguous. One copy costs less than gathering features for every panel."""
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()


def _for_each_team(problem: Problem, plan: Plan, of: Result) -> Tensor:
    """dK or dV. In float32, if several teams' are still to be summed."""
    x = getattr(problem, of)
    teams = [n // members for n, members in zip(plan.batch, plan.division.team, strict=True)]
    if tuple(teams) == x.shape[:-2]:
        return problem.new_gradient(of)
    return x.new_empty((*teams, *x.shape[-2:]), dtype=torch.float32)


def _first_part(problem: Problem, splits: int, shape: Sequence[int]) -> Tensor:
    return problem.q.new_empty((splits, *shape), dtype=torch.float32)[0]


def _every_part(first: Tensor, splits: int) -> Tensor:
    return first.as_strided((splits, *first.shape), (first.numel(), *first.stride()))


def _sum_over(x: Tensor, leading: int) -> Tensor:
    """The sum over so many leading axes, with no copy if they hold one term."""
    return x[(0,) * leading] if math.prod(x.shape[:leading]) == 1 else x.sum([*range(leading)])


def _along_ages(problem: Problem) -> Evaluator:
    """On [*batch, 1, ages]."""
    evaluate = Evaluator.over(problem, range(1), range(1))
    evaluate.values[AGE] = torch.arange(
        1 - problem.keys, problem.queries, dtype=torch.int32, device=problem.q.device
    )
    return evaluate


def _spread_shape(problem: Problem, table: Table) -> list[int]:
    numbered = enumerate(problem.batch, -2 - len(problem.batch))
    batch = (n if axis in table.expr.axes else 1 for axis, n in numbered)
    return [*batch, 1, problem.queries + problem.keys - 1]


def _tabulated(problem: Problem, table: Table) -> Tensor:
    values = _along_ages(problem)(table.expr).expand(_spread_shape(problem, table))
    shape = table.shape(tuple(problem.batch), problem.queries, problem.keys)
    return values.reshape(shape).contiguous()
