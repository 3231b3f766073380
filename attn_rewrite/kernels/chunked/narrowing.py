"""How each kind of step computes one box of its result, and what it reads for that."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_rewrite.internals import operators
from attn_rewrite.kernels.chunked.program import Operand, Step
from attn_rewrite.kernels.problem import dense_strides
from attn_rewrite.kernels.schedule.dropout import dropped

Box = tuple[range, ...]
Shapes = Sequence[Sequence[int]]  # of a step's operands


class Narrowed(NamedTuple):
    box: Box  # what `compute` gives, which covers what was asked for
    needs: Sequence[Box | None]  # of each operand; None if nothing
    compute: Callable[[Sequence[Any], torch.device], Any]


def narrowed(step: Step, box: Box, shapes: Shapes) -> Narrowed:
    """`box` may go on beyond the result's dimensions, to those that the step reduces."""
    box = tuple(range(step.shape[d]) if d in step.whole else run for d, run in enumerate(box))
    return RULES[step.kind](step, box, shapes)


def sizes(box: Box) -> list[int]:
    return [len(run) for run in box]


def cut(x: Any, box: Box, held: Box | None = None) -> Any:
    """The part `box` of `x`, which is the part `held` of a tensor, by default all of it."""
    if held is None:
        return x[tuple(slice(run.start, run.stop) for run in box)]
    if box == held:
        return x
    if not isinstance(x, Tensor):
        return [cut(part, box, held) for part in x]
    for dim, (run, own) in enumerate(zip(box, held, strict=True)):
        x = x if run == own else x.narrow(dim, run.start - own.start, len(run))
    return x


def _aligned(step: Step, box: Box, shapes: Shapes) -> list[Box]:
    return [
        tuple(
            range(size) if d is None or d >= len(box) or d in step.whole else box[d]
            for d, size in zip(labels, shape, strict=True)
        )
        for labels, shape in zip(step.labels, shapes, strict=True)
    ]


def _filled(x: Any, operands: Sequence[Any]) -> Any:
    if isinstance(x, Operand):
        return operands[x.n].item() if x.is_number else operands[x.n]
    return [_filled(part, operands) for part in x] if isinstance(x, list | tuple) else x


@cache
def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload)


def _calling(step: Step, **changes: Any) -> Callable[..., Any]:
    dtype = getattr(torch, step.dtype)

    def compute(operands: Sequence[Any], _: torch.device) -> Any:
        args = {name: _filled(x, operands) for name, x in step.args.items()} | changes
        result = operators.call_by_name(_operator(step.op), args) if step.op else operands[0]
        result = result if step.item is None else result[step.item]
        # An operator that worked in place kept its first argument's type.
        return result if getattr(result, "dtype", dtype) == dtype else result.to(dtype)

    return compute


def _map(step: Step, box: Box, shapes: Shapes) -> Narrowed:
    return Narrowed(box, _aligned(step, box, shapes), _calling(step))


def _broadcast(step: Step, box: Box, shapes: Shapes) -> Narrowed:
    """A number or a tensor, converted and repeated."""

    def compute(operands: Sequence[Any], device: torch.device) -> Tensor:
        x, dtype = _filled(step.args["value"], operands), getattr(torch, step.dtype)
        x = x if isinstance(x, Tensor) else torch.empty((), dtype=dtype, device=device).fill_(x)
        return x.to(device, dtype).expand(sizes(box))

    return Narrowed(box, _aligned(step, box, shapes), compute)


def _triangle(step: Step, box: Box, shapes: Shapes) -> Narrowed:
    diagonal = step.args["diagonal"] + box[-2].start - box[-1].start
    return Narrowed(box, [box], _calling(step, diagonal=diagonal))


def _eye(step: Step, box: Box, shapes: Shapes) -> Narrowed:
    def compute(_: Sequence[Any], device: torch.device) -> Tensor:
        rows, columns = (torch.arange(run.start, run.stop, device=device) for run in box)
        return (rows[:, None] == columns).to(getattr(torch, step.dtype))

    return Narrowed(box, [], compute)


def _dropout(step: Step, box: Box, shapes: Shapes) -> Narrowed:
    def compute(operands: Sequence[Any], _: torch.device) -> Tensor:
        x, p, seed = operands[0], _filled(step.args["p"], operands), operands[-1]
        if step.args["p"] == 0:
            return x
        return dropped(x, p, seed, [run.start for run in box], step.shape)

    return Narrowed(box, [box, *(() for _ in shapes[1:])], compute)


def _with(box: Box, dim: int, run: range) -> Box:
    return *box[:dim], run, *box[dim + 1 :]


def _within(run: range, start: int, size: int) -> range:
    """The part of `run` that falls on `size` entries from `start`, counted from there."""
    return range(max(run.start - start, 0), min(run.stop - start, size))


def _slice(step: Step, box: Box, shapes: Shapes) -> Narrowed:
    dim, start, stride = (step.args[name] for name in ("dim", "start", "step"))
    taken = range(shapes[0][dim])[start::stride][box[dim].start : box[dim].stop]
    index = (*[slice(None)] * dim, slice(None, None, stride))
    return Narrowed(
        box, [_with(box, dim, range(taken[0], taken[-1] + 1))], lambda x, _: x[0][index]
    )


def skewed_from(box: Sequence[range], origin: Sequence[int], moves: Shapes) -> Box:
    """What `box` shows of a tensor, if a step along each dimension is one of `moves` in that."""
    ends = [
        [(run[0] * move[d], run[-1] * move[d]) for run, move in zip(box, moves, strict=True)]
        for d in range(len(origin))
    ]
    return tuple(
        range(at + sum(map(min, own)), at + sum(map(max, own)) + 1)
        for at, own in zip(origin, ends, strict=True)
    )


def _skew(step: Step, box: Box, shapes: Shapes) -> Narrowed:
    origin, moves = step.args["origin"], step.args["moves"]
    need, first = (skewed_from(x, origin, moves) for x in (box, [run[:1] for run in box]))
    places = dense_strides(sizes(need))
    corner = [at.start - run.start for at, run in zip(first, need, strict=True)]
    # Only a move that a box of one row never makes can be negative.
    offset, *strides = (max(0, sum(map(operator.mul, x, places))) for x in (corner, *moves))

    def compute(operands: Sequence[Any], _: torch.device) -> Tensor:
        x = operands[0].contiguous()
        return x.as_strided(sizes(box), strides, x.storage_offset() + offset)

    return Narrowed(box, [need], compute)


def _select(step: Step, box: Box, shapes: Shapes) -> Narrowed:
    dim = step.args["dim"]
    at = range(shapes[0][dim])[step.args["index"]]
    need = *box[:dim], range(at, at + 1), *box[dim:]
    return Narrowed(box, [need], lambda x, _: x[0].squeeze(dim))


def _cat(step: Step, box: Box, shapes: Shapes) -> Narrowed:
    dim, start, needs = step.args["dim"], 0, []
    for shape in shapes:
        run = _within(box[dim], start, shape[dim])
        needs.append(_with(box, dim, run) if run else None)
        start += shape[dim]

    def compute(operands: Sequence[Any], _: torch.device) -> Tensor:
        return torch.cat([x for x in operands if x is not None], dim).to(getattr(torch, step.dtype))

    return Narrowed(box, needs, compute)


def _pad(step: Step, box: Box, shapes: Shapes) -> Narrowed:
    need, amounts = box, []
    for n, before in enumerate(step.args["pad"][::2]):
        dim = len(box) - 1 - n
        need = _with(need, dim, run := _within(box[dim], before, shapes[0][dim]))
        amounts += [run.start + before - box[dim].start, box[dim].stop - run.stop - before]

    def compute(operands: Sequence[Any], device: torch.device) -> Tensor:
        x, value = operands[0], _filled(step.args["value"], operands) or 0
        if x is None:
            return torch.full(sizes(box), value, dtype=getattr(torch, step.dtype), device=device)
        return torch.constant_pad_nd(x, amounts, value) if any(amounts) else x

    return Narrowed(box, [need if all(need) else None, *[()] * (len(shapes) - 1)], compute)


def _scatter(step: Step, box: Box, shapes: Shapes) -> Narrowed:
    """The first operand, with a slice replaced by the second."""
    dim = step.args["dim"]
    start = range(step.shape[dim])[step.args["start"] :].start
    run = _within(box[dim], start, shapes[1][dim])
    if not run:
        return Narrowed(box, [box, None], lambda x, _: x[0])
    if len(run) == len(box[dim]):
        return Narrowed(box, [None, _with(box, dim, run)], lambda x, _: x[1])
    at = run.start + start - box[dim].start

    def compute(operands: Sequence[Any], _: torch.device) -> Tensor:
        return torch.slice_scatter(operands[0].contiguous(), operands[1], dim, at, at + len(run))

    return Narrowed(box, [box, _with(box, dim, run)], compute)


def _reshape(step: Step, box: Box, shapes: Shapes) -> Narrowed:
    """Within each group of dimensions, both boxes are runs of the same flat positions."""
    made: list[range] = []
    need: list[range] = []
    runs = []
    for old, new in _groups(shapes[0], step.shape):
        part, shape = box[new], step.shape[new]
        widened, start, stop = _covering(*_ends(part, shape), shape)
        covering, offset, _ = _covering(start, stop - 1, shapes[0][old])
        made, need = made + widened, need + covering
        runs.append((math.prod(map(len, covering)), start - offset, stop - start))

    def compute(operands: Sequence[Any], _: torch.device) -> Tensor:
        x = operands[0]
        if any(held != length for held, _, length in runs):
            x = x.reshape([held for held, _, _ in runs])
            x = x[tuple(slice(start, start + length) for _, start, length in runs)]
        return x.reshape(sizes(tuple(made)))

    return Narrowed(tuple(made), [tuple(need)], compute)


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of dimensions that hold as many entries in one shape as in the other."""
    a = b = 0
    while a < len(old) or b < len(new):
        i, j = min(a + 1, len(old)), min(b + 1, len(new))
        while (left := math.prod(old[a:i])) != (right := math.prod(new[b:j])):
            i, j = (i + 1, j) if left < right else (i, j + 1)
        yield slice(a, i), slice(b, j)
        a, b = i, j


def _ends(box: Box, shape: Sequence[int]) -> tuple[int, int]:
    """The flat positions of a box's first and last entries."""
    first = last = 0
    for run, size in zip(box, shape, strict=True):
        first, last = first * size + run[0], last * size + run[-1]
    return first, last


def _covering(first: int, last: int, shape: Sequence[int]) -> tuple[list[range], int, int]:
    """The smallest box without gaps that holds two flat positions, and its own flat run."""
    box: list[range] = []
    for size, inner in zip(shape, dense_strides(shape), strict=True):
        within_one = all(len(run) == 1 for run in box)
        low, high = first // inner % size, last // inner % size
        box.append(range(low, high + 1) if within_one else range(size))
    start, end = _ends(tuple(box), shape)
    return box, start, end + 1


RULES: dict[str, Callable[[Step, Box, Shapes], Narrowed]] = {
    "map": _map,
    "broadcast": _broadcast,
    "triangle": _triangle,
    "eye": _eye,
    "dropout": _dropout,
    "slice": _slice,
    "skew": _skew,
    "select": _select,
    "cat": _cat,
    "pad": _pad,
    "scatter": _scatter,
    "reshape": _reshape,
}
