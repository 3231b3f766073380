"""The order in which `blocks` meets pairs: panels of query blocks, key blocks, vectors of pairs."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from attn_rewrite.kernels.cpu import language as ll
from attn_rewrite.kernels.cpu import tiles
from attn_rewrite.kernels.cpu.arguments import BLOCK
from attn_rewrite.kernels.cpu.language import BOOL, F32, I32, Array, Value, loop, when, where
from attn_rewrite.kernels.cpu.pairs import Pairs
from attn_rewrite.kernels.cpu.program import Formulas, is_pairwise
from attn_rewrite.kernels.cpu.scratch import Arena
from attn_rewrite.kernels.cpu.task import FULL, SKIP, At, Task
from attn_rewrite.spec.expr import KEY, QUERY, Expr, walk


class Unit(NamedTuple):
    """A block of queries."""

    slot: Value
    at: At
    query: Value  # the first
    rows: Value


class Block(NamedTuple):
    """A block of keys, as one unit meets it."""

    key: Value  # the first
    keys: Value
    is_full: Value


class Panel:
    """The units that a thread has in hand."""

    def __init__(self, task: Task, first: Value) -> None:
        self.task, self.first = task, first
        self.stop = ll.least(first + task.call.division.slots, task.last)

    def units(self) -> Iterator[Unit]:
        task = self.task
        for n in loop(self.first, self.stop):
            query = n // task.members * BLOCK
            rows = ll.least(task.call.queries - query, BLOCK)
            yield Unit(n - self.first, task.member(n % task.members), query, rows)

    def blocks(
        self,
        k: tiles.Factor,
        v: tiles.Factor,
        everywhere: Value,
        visits: Callable[[Unit, Value], Value],
    ) -> Iterator[tuple[Unit, Block]]:
        """Fills `k` and `v` for each. `visits` is told whether a block holds a visible pair."""
        task = self.task
        first, last = (n // task.members * BLOCK for n in (self.first, self.stop - 1))
        for key in task.key_blocks(first, last + BLOCK, everywhere):
            keys, filled = ll.least(task.call.keys - key, BLOCK), ll.Variable(False)
            for unit in self.units():
                kind = task.kind(unit.at, unit.query, key)
                with when(visits(unit, kind != SKIP)):
                    with when(~filled.get()):
                        k.fill(task.k.from_row(key), keys)
                        v.fill(task.v.from_row(key), keys)
                        filled.set(True)
                    # Pairs go two by two, and only an edge block's code can leave one out.
                    yield unit, Block(key, keys, (kind == FULL) & ((keys | unit.rows) % 2 == 0))


def panels(task: Task) -> Iterator[Panel]:
    return (Panel(task, n) for n in loop(task.first, task.last, task.call.division.slots))


class Tile:
    """The pairs of one unit and one block, [key, query].

    Stored masks and biases run along the keys, across our lanes. So what is computed from them
    alone is computed that way round and transposed, and their gradients go back likewise.
    """

    def __init__(self, task: Task, arena: Arena, unit: Unit, block: Block, full: bool) -> None:
        self.task, self.unit, self.block, self.full = task, unit, block, full
        self.formulas = task.program.full if full else task.program.edge
        self._pairs = Pairs(task.call, unit.at)
        self._staged = {x: arena.take(BLOCK, BLOCK) for x in _stored_parts(self.formulas)}
        self._gradients = {
            x: arena.take(BLOCK, BLOCK) for x in self.formulas.loads if is_pairwise(x)
        }
        self._turned = arena.take(BLOCK * bool(self._staged or self._gradients), BLOCK)
        for x, staged in self._staged.items():
            for pairs, place in self._along_keys([x]):
                found = pairs(x).spread(task.lanes)
                place.store((found.to(I32) if x.dtype == BOOL else found).view(F32))
            tiles.transpose(self._turned, staged, unit.rows, block.keys, task.lanes)

    def columns(self) -> Iterator[tuple[Value, Pairs]]:
        """Each vector of queries."""
        for column in loop(0, self.unit.rows, self.task.lanes):
            pairs = self._pairs.at(query=ll.consecutive(self.unit.query + column, self.task.lanes))
            yield column, pairs.hoist(self.formulas.roots, KEY)

    def pairs(self, outer: Pairs, row: Value, column: Value) -> Pairs:
        """Of one key, with a vector of queries."""
        pairs = outer.at(key=self.block.key + row)
        for x, staged in self._staged.items():
            word = staged[row, column].load(self.task.lanes)
            pairs.values[x] = word if x.dtype == F32 else word.view(I32).to(x.dtype)
        return pairs

    def inside(self, pairs: Pairs, x: Value, otherwise: float) -> Value:
        """`x`, at the pairs that exist. In a full block, the others do no harm."""
        return x.spread(self.task.lanes) if self.full else where(pairs.exist(), x, otherwise)

    def accumulate(
        self, pairs: Pairs, row: Value, column: Value, gradients: Sequence[Value]
    ) -> None:
        """The gradients of `formulas.loads`. `drain` must follow."""
        for load, gradient in zip(self.formulas.loads, gradients, strict=True):
            if load in self._gradients:
                self._gradients[load][row, column].store(gradient)
            else:
                pairs.accumulate(load, gradient, self.task.gradient_of(load, self.unit.at))

    def drain(self) -> None:
        task, unit = self.task, self.unit
        for load, gradients in self._gradients.items():
            tiles.transpose(gradients, self._turned, self.block.keys, unit.rows, task.lanes)
            total = task.gradient_of(load, unit.at)
            for pairs, place in self._along_keys([load]):
                pairs.accumulate(load, place.load(task.lanes), total)

    def _along_keys(self, roots: Sequence[Expr]) -> Iterator[tuple[Pairs, Array]]:
        for column in loop(0, self.block.keys, self.task.lanes):
            keys = ll.consecutive(self.block.key + column, self.task.lanes)
            outer = self._pairs.at(key=keys).hoist(roots, QUERY)
            for row in loop(self.unit.rows):
                yield outer.at(query=self.unit.query + row), self._turned[row, column]


def _stored_parts(formulas: Formulas) -> list[Expr]:
    """The largest parts that read a [query, key] matrix, not the scores, and fit in a word."""

    def qualifies(x: Expr) -> bool:
        fits = x.dtype in (BOOL, I32, F32) and not x.depends_on_scores
        return fits and any(map(is_pairwise, walk(x)))

    return list(filter(qualifies, walk(*formulas.roots, into=lambda x: not qualifies(x))))
