"""The list of one query's visible keys, for `rows`."""

from collections.abc import Iterator
from typing import NamedTuple

from attn_rewrite.kernels.cpu import language as ll
from attn_rewrite.kernels.cpu.arguments import BLOCK
from attn_rewrite.kernels.cpu.language import I32, I64, Array, Value, loop, when
from attn_rewrite.kernels.cpu.pairs import Pairs
from attn_rewrite.kernels.cpu.pointwise import OPS
from attn_rewrite.kernels.cpu.scratch import Memory
from attn_rewrite.kernels.cpu.task import FULL, SKIP, Task, blocks_in


class Chunk(NamedTuple):
    """Up to BLOCK keys. The last is repeated to fill its vector."""

    keys: Array
    length: Value

    def vectors(self, lanes: int) -> Iterator[tuple[Value, Value, Value]]:
        """The start of each vector, its keys, and which of them are not repeats."""
        for n in loop(0, self.length, lanes):
            yield n, self.keys[n].load(lanes), ll.consecutive(n, lanes) < self.length.to(I32)


def list_bytes(keys: int) -> int:
    """For the keys with two vectors to spare, and for two numbers about each block."""
    return 4 * (keys + BLOCK) + 8 * (keys // BLOCK + 1)


class Listing:
    """Candidates come from the visible ages, or else from the blocks that hold a visible pair."""

    def __init__(self, task: Task, memory: Memory) -> None:
        self.task, self.by_age = task, "ages" in task.call.tensors
        self._blocks = memory.slot(task.call.division.slots).base.view(I32, 2, 1)  # start and kind
        self._keys = self._blocks[blocks_in(task.call.keys)].view(I32)
        self._block_count, self._count = ll.Variable(0), ll.Variable(0)

    def queries(self) -> Iterator[Value]:
        task = self.task
        for first in loop(task.first * BLOCK, task.last * BLOCK, BLOCK):
            stop = ll.least(first + BLOCK, task.call.queries)
            self._block_count.set(0)
            for key in () if self.by_age else task.key_blocks(first, stop, everywhere=False):
                kind, entry = (
                    task.kind(task.origin, first, key),
                    self._blocks[self._block_count.get()],
                )
                with when(kind != SKIP):
                    entry[0].store(key)
                    entry[1].store(kind)
                    self._block_count.set(self._block_count.get() + 1)
            yield from loop(first, stop)

    def chunks(self, query: Value, everywhere: Value) -> Iterator[Chunk]:
        self._count.set(0)
        for hidden_too in ll.either(everywhere):
            if hidden_too:
                for key in self.task.key_blocks():
                    self._add_block(key, query, ll.value(True))
            elif self.by_age:
                self._add_ages(query)
            else:
                for n in loop(self._block_count.get()):
                    key, kind = (self._blocks[n, field].load().to(I64) for field in (0, 1))
                    self._add_block(key, query, kind == FULL)
        count = self._count.get()
        with when(count > 0):
            self._keys[count].store(self._keys[count - 1].load().spread(self.task.lanes))
        for n in loop(0, count, BLOCK):
            yield Chunk(self._keys[n].view(I32), ll.least(count - n, BLOCK))

    def _add_block(self, first: Value, query: Value, whole: Value) -> None:
        task, stop = self.task, ll.least(first + BLOCK, self.task.call.keys)
        for key in loop(first, stop, task.lanes):
            keys = ll.consecutive(key, task.lanes)
            for all_of_them in ll.either(whole):
                if all_of_them:
                    self._keys[self._count.get()].store(keys)
                    self._count.set(self._count.get() + ll.least(stop - key, task.lanes))
                else:
                    visible = Pairs(task.call, task.origin).at(query, keys)(task.program.visible)
                    self._add(keys, (keys < stop.to(I32)) & visible)

    def _add_ages(self, query: Value) -> None:
        """`ages` descends, and is padded to whole vectors with one that no pair has."""
        task, splits = self.task, self.task.call.division.splits
        ages, (length,) = task.call.tensors["ages"]
        for n in loop(0, length, task.lanes):
            keys = query.to(I32) - ages.shifted(n).load(task.lanes)
            kept = ll.Variable((keys >= 0) & (keys < task.call.keys.to(I32)))
            with when(splits > 1):
                owner = OPS["mod"](keys // BLOCK, splits.to(I32))
                kept.set(kept.get() & (owner == task.split.to(I32)))
            self._add(keys, kept.get())

    def _add(self, keys: Value, kept: Value) -> None:
        with when(ll.any_of(kept)):
            self._keys[self._count.get()].store(ll.compressed(keys, kept))
            self._count.set(self._count.get() + ll.count_of(kept))
