"""Cutting a program's result into blocks whose steps fit a budget of memory."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch

from attn_rewrite.kernels.chunked.folds import without_folds
from attn_rewrite.kernels.chunked.narrowing import Box, Narrowed, narrowed, sizes
from attn_rewrite.kernels.chunked.program import Program, Step
from attn_rewrite.kernels.chunked.skews import with_skews

CPU_BUDGET, DEVICE_BUDGET = 2**24, 2**28  # bytes made for one block: a CPU's stay in its cache
SMALLEST = 2**20  # bytes: below this, a block's calls cost more than its work
KEPT = 64  # blocks; with more than these, each is at its budget and its work hides the narrowing
INPUT_WEIGHT = 2  # an input is read again for each block, and backward adds to its gradient


@dataclass(frozen=True)
class Block:
    """Each step narrowed to what one box of the result needs of it."""

    box: Box
    inputs: dict[int, Box]
    steps: dict[int, Narrowed]  # in order


@dataclass(frozen=True, eq=False)
class Plan:
    steps: Sequence[Step]
    space: Sequence[int]  # the result's sizes, then those of the dimensions that it reduces
    extents: Sequence[int]  # of a block, along each

    @property
    def counts(self) -> list[int]:
        """The number of blocks along each dimension. An empty one has a single, empty block."""
        pairs = zip(self.space, self.extents, strict=True)
        return [-(-size // extent) if size else 1 for size, extent in pairs]

    @property
    def accumulates(self) -> bool:
        return any(count > 1 for count in self.counts[len(self.steps[-1].shape) :])

    def blocks(self) -> Iterable[Block]:
        """Narrowing takes as long as launching a block's steps, so a few blocks are kept."""
        return _kept_blocks(self) if math.prod(self.counts) <= KEPT else self.each_block()

    def each_block(self) -> Iterator[Block]:
        return map(self.block, itertools.product(*map(range, self.counts)))

    def block(self, position: Sequence[int]) -> Block:
        runs = zip(position, self.space, self.extents, strict=True)
        box = tuple(range(size)[n * extent :][:extent] for n, size, extent in runs)
        wanted, steps = {len(self.steps) - 1: box}, {}
        for n, step in reversed(list(enumerate(self.steps))):
            if n in wanted and step.kind != "input":
                shapes = [self.steps[m].shape for m in step.operands]
                part = wanted.pop(n)
                steps[n] = _empty(step, part) if 0 in step.shape else narrowed(step, part, shapes)
                for m, need in zip(step.operands, steps[n].needs, strict=True):
                    if need is not None:
                        wanted[m] = _hull(need, wanted.get(m, need))
        return Block(box, wanted, dict(reversed(steps.items())))

    def typical(self) -> Block:
        return self.block([(count - 1) // 2 for count in self.counts])

    @cached_property
    def footprint(self) -> int:
        """The bytes that a block's steps allocate."""
        return self._made(self.typical())

    def held(self) -> int:
        """The most of them that are alive at once, where no gradient is recorded."""
        block, alive, most = self.typical(), dict[int, int](), 0
        last_reader = {m: n for n in block.steps for m in self.steps[n].operands}
        for n, part in block.steps.items():
            step = self.steps[n]
            viewed = 0 if step.allocates else sum(alive.pop(m, 0) for m in step.operands[:1])
            alive[n] = viewed or step.allocates * self._bytes(n, part.box)
            most = max(most, sum(alive.values()))
            alive = {m: size for m, size in alive.items() if last_reader.get(m, n) > n}
        return most

    def _made(self, block: Block) -> int:
        made = ((n, part.box) for n, part in block.steps.items() if self.steps[n].allocates)
        return sum(itertools.starmap(self._bytes, made))

    def _bytes(self, n: int, box: Box) -> int:
        step = self.steps[n]
        return math.prod(sizes(box[: len(step.shape)])) * getattr(torch, step.dtype).itemsize

    def halved(self) -> "Plan | None":
        """With smaller blocks, along the axis that adds the least work. None if none helps."""
        before, best = self.footprint, None
        for axis, extent in enumerate(self.extents):
            if extent > 1 and axis not in self.steps[-1].whole:
                extents = [*self.extents[:axis], -(-extent // 2), *self.extents[axis + 1 :]]
                plan = replace(self, extents=extents)
                block = plan.typical()
                read = sum(itertools.starmap(self._bytes, block.inputs.items()))
                work = math.prod(plan.counts) * ((made := plan._made(block)) + INPUT_WEIGHT * read)
                if made <= 0.9 * before and (best is None or work < best[0]):
                    best = work, plan
        return best and best[1]


@lru_cache(16)
def _kept_blocks(plan: Plan) -> list[Block]:
    return [*plan.each_block()]


@lru_cache(256)
def plan_for(program: Program, sizes: tuple[int, ...], budget: float) -> Plan:
    """Blocks within `budget`, or as small as they can be."""
    steps = with_skews(without_folds(program.bound(sizes)))
    last, reduced = steps[-1], dict[int, int]()
    for m, labels in zip(last.operands, last.labels, strict=False) if last.combine else ():
        reduced |= {d: n for d, n in zip(labels, steps[m].shape, strict=True) if d is not None}
    if 0 in reduced.values():  # there is nothing to accumulate, so the op itself gives the result
        reduced = {}
    rank = len(last.shape)
    space = [*last.shape, *(reduced.get(d, 1) for d in range(rank, max(reduced, default=-1) + 1))]
    plan = Plan(steps, space, space)
    while plan.footprint > budget and (smaller := plan.halved()):
        plan = smaller
    return plan


def default_budget(program: Program, sizes: tuple[int, ...], device: torch.device) -> int:
    """The bytes that one block may allocate.

    Short inputs must save memory too. So up to its most, the budget grows as the root of all that
    the steps make, which is in proportion to the length.
    """
    whole = plan_for(program, sizes, math.inf).footprint
    most = CPU_BUDGET if device.type == "cpu" else DEVICE_BUDGET
    in_proportion = min(math.isqrt(whole * most // 32), whole // 4)
    return min(most, max(in_proportion, SMALLEST))


def _empty(step: Step, box: Box) -> Narrowed:
    """A step with no entries, which reads nothing."""
    shape, dtype = sizes(box[: len(step.shape)]), getattr(torch, step.dtype)
    needs = [None] * len(step.operands)
    return Narrowed(box, needs, lambda _, device: torch.empty(shape, dtype=dtype, device=device))


def _hull(a: Box, b: Box) -> Box:
    pairs = zip(a, b, strict=True)
    return tuple(range(min(x.start, y.start), max(x.stop, y.stop)) for x, y in pairs)
