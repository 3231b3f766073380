"""How a problem is to be run: its layout, and its division among threads. Reads no tensor."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from attn_rewrite.internals import dispatch
from attn_rewrite.kernels.cpu.arguments import BLOCK, Division
from attn_rewrite.kernels.cpu.program import Program, sum_type
from attn_rewrite.kernels.schedule.ages import visible_ages
from attn_rewrite.spec.expr import KEY_AXIS, QUERY_AXIS, TRUE, Expr

Shape = tuple[int, ...]

FEW_QUERIES = 8  # so few would leave most lanes of a block idle
ROW_COST = 2.5  # of a pair on a row's list, against one in a block
PANEL_BYTES = 2**19  # of a thread's slots: a part of its second-level cache
TASKS_PER_THREAD = 4  # so that threads finish together
SMALL_COPIES = 2**18  # entries: so many copies of an operand's gradient are never too many
# In multiply-adds: what repays waking another thread, taking a task, and merging splits
THREAD_WORK, TASK_WORK, SPLIT_WORK = 2**19, 2**18, 2**24


class Extent(NamedTuple):
    """All that a plan depends on besides the spec."""

    q: Shape
    k: Shape
    v: Shape
    operands: tuple[Shape, ...]
    sizes: tuple[int, ...]
    threads: int


class Plan:
    def __init__(self, program: Program, extent: Extent, backward: bool, may_split: bool) -> None:
        self.program, self.extent, self.backward = program, extent, backward
        self.batch, self.queries, self.keys = extent.q[:-2], extent.q[-2], extent.k[-2]
        self.masks: dict[str, Tensor] = {}  # what the kernel needs to know of `by_age`
        reach, youngest, oldest = self._choose_layout()
        self.by_rows = self.is_sparse or self.queries <= FEW_QUERIES
        width = extent.q[-1] + extent.v[-1]
        # A row of a block costs a whole vector, and a listed key is read for itself alone.
        lanes = self.queries * ROW_COST if self.by_rows else self.queries + -self.queries % 16
        work = int(math.prod(self.batch) * lanes * (reach + 16) * width * (2.5 if backward else 1))
        threads = max(1, min(extent.threads, work // THREAD_WORK))

        team = self._team()
        teams = [n // members for n, members in zip(self.batch, team, strict=True)]
        parallel, splittable = self._share_gradients(teams)
        units = _blocks(self.queries) * (1 if self.by_rows else math.prod(team))
        slots = max(1, PANEL_BYTES // (4 * BLOCK * width * (2 if backward else 1)))
        count = math.prod(parallel)
        if backward:  # a team's units all add to its dK and dV, so one thread takes them all
            span = units
        else:
            parts = max(
                _ceil(units, slots), _ceil(TASKS_PER_THREAD * threads * (threads > 1), count)
            )
            span = _ceil(units, parts)
        count *= _ceil(units, span)
        splits = 1
        if may_split and splittable and work >= SPLIT_WORK:
            splits = _splits(count, threads, _blocks(self.keys))
        count *= splits

        self.threads = min(threads, count)
        self.holders = math.prod(parallel) if splits > 1 else self.threads
        self.division = Division(
            splits,
            units,
            span,
            slots=math.prod(team) if self.by_rows else min(slots, span),
            grain=max(1, min(TASK_WORK * count // work, count // (8 * threads))),
            youngest=youngest,
            oldest=oldest,
            parallel=parallel,
            serial=[n // part for n, part in zip(teams, parallel, strict=True)],
            team=team,
        )
        self.numbers = [*self.division.flat(), *extent.sizes, self.keys - 1]

    @cached_property
    def kinds_shape(self) -> Shape:
        """Of the map of blocks that stored masks fill."""
        axes = self.program.clear.axes
        batch = (n if axis in axes else 1 for axis, n in self._numbered(self.batch))
        return *batch, _blocks(self.queries) if QUERY_AXIS in axes else 1, _blocks(self.keys)

    @cached_property
    def gradients(self) -> dict[int, tuple[Shape, torch.dtype]]:
        """The buffer for each operand that needs a gradient: [*batch, splits, *operand].

        Tasks that might add to one entry get separate copies, so no sum depends on their timing.
        """
        buffers = {}
        for number, loads in self._loads().items():
            owned, division = _owned_axes(loads), self.division
            copies = [1 if axis in owned else n for axis, n in self._numbered(division.parallel)]
            copies.append(1 if KEY_AXIS in owned else division.splits)
            buffers[number] = (*copies, *self._shape_of(number)), sum_type(loads)
        return buffers

    def _choose_layout(self) -> tuple[int, int, int]:
        """Returns about how many keys a query meets, and the least and greatest visible age."""
        spec, queries, keys = self.program.spec, self.queries, self.keys
        self.is_sparse = spec.scattered
        if spec.visibility.by_age is TRUE:
            return keys, 1 - keys, queries - 1
        ages = visible_ages(spec.visibility.by_age, queries, keys, self.extent.sizes)
        if not len(ages):
            return 0, queries, -keys
        with dispatch.real_tensors():
            # The keys of the blocks that a block of queries would meet
            met = min(
                keys, BLOCK * len(torch.cat([ages, ages + BLOCK - 1]).floor_divide(BLOCK).unique())
            )
            if ROW_COST * (len(ages) + 16) < met:
                self.is_sparse, met = True, len(ages)
                self.masks["ages"] = torch.cat([ages.flip(0), ages.new_full((-met % 16,), queries)])
            else:
                every = torch.arange(1 - keys, queries + 1, dtype=torch.int32, device="cpu")
                self.masks["ages_below"] = torch.searchsorted(ages, every, out_int32=True)
            return met, int(ages[0]), int(ages[-1])

    def _team(self) -> list[int]:
        """The positions that share keys and values and, if they are to share a list, the mask."""
        apart = self.program.clear.axes if self.by_rows else ()
        sizes = zip(self._numbered(self.batch), self.extent.k, self.extent.v, strict=False)
        return [1 if axis in apart else math.gcd(n // k, n // v) for (axis, n), k, v in sizes]

    def _share_gradients(self, teams: list[int]) -> tuple[list[int], bool]:
        """Which teams may run in parallel, and whether keys may be split, with few large copies."""
        parallel, splittable = teams, True
        room = max(SMALL_COPIES, math.prod(self.extent.q) + math.prod(self.extent.k))
        for number, loads in self._loads().items():
            owned, size = _owned_axes(loads), math.prod(self._shape_of(number))
            shared = [n for axis, n in self._numbered(parallel) if axis not in owned]
            if size * math.prod(shared) > room:
                parallel = [n if axis in owned else 1 for axis, n in self._numbered(parallel)]
            splittable &= KEY_AXIS in owned or size * self.extent.threads <= room
        return parallel, splittable

    def _loads(self) -> dict[int, list[Expr]]:
        loads = self.program.edge.loads
        return {x.number: [y for y in loads if y.number == x.number] for x in loads}

    def _shape_of(self, number: int) -> Shape:
        if number < self.program.first_table:
            return self.extent.operands[number]
        table = self.program.tables[number - self.program.first_table]
        return table.shape(self.batch, self.queries, self.keys)

    @staticmethod
    def _numbered(batch: Sequence[int]) -> list[tuple[int, int]]:
        return list(enumerate(batch, QUERY_AXIS - len(batch)))


plan_of = lru_cache(256)(Plan)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _blocks(length: int) -> int:
    return _ceil(length, BLOCK)


def _splits(tasks: int, threads: int, most: int) -> int:
    """Into how many parts to cut the keys, if the threads would idle for a fifth of the time."""

    def busy(splits: int) -> float:
        return tasks * splits / (_ceil(tasks * splits, threads) * threads)

    return 1 if busy(1) >= 0.8 else max(range(1, min(threads, most) + 1), key=busy)


def _owned_axes(loads: Sequence[Expr]) -> set[int]:
    """The axes along which different positions never read the same entry."""
    plain = (
        {(dim, x.number) for dim, x in enumerate(load.args) if x.op == "axis"} for load in loads
    )
    return {axis for _, axis in set.intersection(*plain)}
