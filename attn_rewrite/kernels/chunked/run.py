"""Forward and backward, one block after another."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.internals import ambient
from attn_rewrite.kernels.chunked.narrowing import cut, sizes
from attn_rewrite.kernels.chunked.plan import Block, Plan
from attn_rewrite.kernels.chunked.program import device_of
from attn_rewrite.spec.expr import widened

# The gradient of "max" and "min" is shared among ties. That of the other two goes to the first.
_COMBINE: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("sum", "mean"), torch.add),
    **dict.fromkeys(("max", "first max"), torch.maximum),
    **dict.fromkeys(("min", "first min"), torch.minimum),
}


def forward(plan: Plan, inputs: Sequence[Tensor], out: Tensor) -> Tensor:
    rank, combine = out.dim(), plan.steps[-1].combine
    total = out.to(widened(out.dtype)) if plan.accumulates else out
    for block in plan.blocks():
        part, _ = evaluate(plan, block, inputs)
        part = part.to(total.dtype) * _fraction(plan, block) if combine == "mean" else part
        target = cut(total, block.box[:rank])
        if any(run.start for run in block.box[rank:]):
            _COMBINE[str(combine)](target, part, out=target)
        else:
            target.copy_(part)
    return out if total is out else out.copy_(total)


def backward(
    plan: Plan, inputs: Sequence[Tensor], grad: Tensor, wanted: Sequence[int]
) -> list[Tensor]:
    totals = {
        n: inputs[n].new_zeros(inputs[n].shape, dtype=widened(inputs[n].dtype)) for n in wanted
    }
    share = _sharing(plan, inputs, grad)
    inputs = [ambient.saveable(x.detach()) for x in inputs]
    for block in plan.blocks():
        leaves = {
            n: cut(inputs[n], box).requires_grad_()
            for n, box in block.inputs.items()
            if n in totals
        }
        with ambient.differentiating():
            part, reduced = evaluate(plan, block, inputs, leaves)
        if part.requires_grad:
            given = share(block, cut(grad, block.box[: grad.dim()]), part.detach(), reduced)
            found = torch.autograd.grad(part, [*leaves.values()], given, allow_unused=True)
            for n, x in zip(leaves, found, strict=True):
                if x is not None:
                    cut(totals[n], block.inputs[n]).add_(x)
        del part, reduced  # before the next block's are made
    return [totals[n].to(inputs[n].dtype) for n in wanted]


def evaluate(
    plan: Plan, block: Block, inputs: Sequence[Tensor], leaves: Mapping[int, Tensor] | None = None
) -> tuple[Tensor, Any]:
    """A block's part of the result, and the last step's first operand."""
    device = device_of(inputs)
    values = {n: cut(inputs[n], box) for n, box in block.inputs.items()} | dict(leaves or {})
    boxes = block.inputs | {n: part.box for n, part in block.steps.items()}
    last_reader = {m: n for n in block.steps for m in plan.steps[n].operands}
    for n, part in block.steps.items():
        step = plan.steps[n]
        operands = [
            None if need is None else cut(values[m], need, boxes[m])
            for m, need in zip(step.operands, part.needs, strict=True)
        ]
        with _autocast(device, step.autocast):
            values[n] = part.compute(operands if step.grad else _detached(operands), device)
        for m in step.operands:
            if last_reader[m] == n:
                values.pop(m, None)
    rank = len(step.shape)
    return cut(values[n], block.box[:rank], boxes[n][:rank]), operands[0]


def _detached(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [*map(_detached, x)]
    return x.detach() if x is not None and x.requires_grad else x


def _autocast(device: torch.device, dtype: str | None) -> contextlib.AbstractContextManager[Any]:
    if dtype is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, getattr(torch, dtype), cache_enabled=False)


def _fraction(plan: Plan, block: Block) -> float:
    rank = len(plan.steps[-1].shape)
    return math.prod(sizes(block.box[rank:])) / math.prod(plan.space[rank:])


def _sharing(plan: Plan, inputs: Sequence[Tensor], grad: Tensor) -> Callable[..., Tensor]:
    """The gradient of a block's part, from that of the result which the parts combine into."""
    last, rank = plan.steps[-1], grad.dim()
    if not plan.accumulates or last.combine == "sum":
        return lambda block, given, *_: given
    if last.combine == "mean":
        return lambda block, given, *_: given * _fraction(plan, block)
    best = forward(plan, inputs, grad.new_empty(grad.shape))
    ties = grad.new_zeros(grad.shape, dtype=torch.int64)

    def hits(block: Block, reduced: Tensor) -> Tensor:
        found = cut(best, block.box[:rank])
        kept = [d is not None and d < rank for d in last.labels[0]]
        shape = [size if keep else 1 for size, keep in zip(reduced.shape, kept, strict=True)]
        return (reduced == found.reshape(shape)).sum_to_size(shape).reshape(found.shape)

    def first(block: Block, given: Tensor, part: Tensor, _: Tensor) -> Tensor:
        seen, wins = cut(ties, block.box[:rank]), part == cut(best, block.box[:rank])
        return given * (wins & (seen.add_(wins) == 1))

    def shared(block: Block, given: Tensor, _: Tensor, reduced: Tensor) -> Tensor:
        return given * (hits(block, reduced) / cut(ties, block.box[:rank]))

    if str(last.combine).startswith("first"):
        return first
    for block in plan.blocks():
        cut(ties, block.box[:rank]).add_(hits(block, evaluate(plan, block, inputs)[1]))
    return shared
