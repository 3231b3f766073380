"""One thread's share of a call, and the steps that do not depend on what lies along the lanes."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from attn_rewrite.kernels.cpu import language as ll
from attn_rewrite.kernels.cpu.arguments import BLOCK, Call, View
from attn_rewrite.kernels.cpu.language import F32, I64, Array, Index, Value, loop, when, where
from attn_rewrite.kernels.cpu.pairs import Pairs, RowTerms, raised
from attn_rewrite.kernels.cpu.pointwise import softmax_exp
from attn_rewrite.kernels.cpu.scratch import LINE
from attn_rewrite.spec import expr
from attn_rewrite.spec.expr import QUERY, QUERY_AXIS, Expr
from attn_rewrite.spec.visibility import STARVED

At = Sequence[Value]  # a batch position
SKIP, EDGE, FULL = 1, 2, 3  # a block holds no visible pair, some, or only such pairs


def padded(width: int) -> int:
    """To whole vectors on any target."""
    return width + -width % 16


def blocks_in(length: Value) -> Value:
    return (length + (BLOCK - 1)) // BLOCK


def product_of(numbers: Sequence[Value]) -> Value:
    return reduce(operator.mul, numbers)


def unravel(flat: Value, shape: Sequence[Value]) -> list[Value]:
    """The position with row-major number `flat`."""
    position = []
    for size in shape[:0:-1]:
        position.append(flat % size)
        flat //= size
    return [flat, *position[::-1]]


def read(row: Array, column: Index, count: int, lanes: int) -> Value:
    """`count` numbers as float32, padded with zeros to whole vectors."""
    return ll.resized(row[column].load(count), count + -count % lanes).to(F32)


def write(source: Array, factor: ll.Term, row: Array, width: int, lanes: int) -> None:
    """From padded float32s to a row of a result."""
    for column, count in ll.chunks(width, 4 * lanes):
        scaled = source[column].load(count + -count % lanes) * factor
        row[column].store(ll.resized(scaled.to(row.dtype), count))


def prefetch(row: Array, width: int) -> None:
    """Rows that lie far apart, as those of one head do, defeat the processor's own prefetching."""
    for column in range(0, width, LINE // row.dtype.itemsize):
        row[column].prefetch()


def fill(x: Array, length: Index, number: float, lanes: int) -> None:
    for n in loop(0, length, lanes):
        x.shifted(n).store(ll.value(number, lanes=lanes))


class Results(NamedTuple):
    """Those of one batch position."""

    at: At
    out: Array
    statistics: Array  # [2, queries]
    grad_out: Array | None = None


class Task:
    """One team's units `first` to `last`, over the key blocks of one split."""

    def __init__(self, call: Call, origin: At, split: Value, part: Value, holder: Value) -> None:
        self.call, self.program, self.lanes = call, call.program, call.lanes
        self.width, self.value_width = call.variant.width, call.variant.value_width
        self.origin, self.split, self.holder = origin, split, holder
        self.first = part * call.division.span
        self.last = ll.least(self.first + call.division.span, call.division.units)
        self.members = product_of(call.division.team)
        self.k, self.v = call.matrix("k", origin), call.matrix("v", origin)

    def member(self, n: Value) -> At:
        within = unravel(n, self.call.division.team)
        return [a + b for a, b in zip(self.origin, within, strict=True)]

    # Which pairs to visit

    def key_blocks(
        self, first: Index = 0, stop: Index = 0, everywhere: ll.Term = True
    ) -> Iterator[Value]:
        """The first key of each of this split's blocks that queries `first` to `stop` may reach."""
        call, division, everywhere = self.call, self.call.division, ll.value(everywhere)
        low = where(everywhere, 0, ll.greatest(first - division.oldest, 0)) // BLOCK
        high = where(everywhere, call.keys, ll.least(stop - division.youngest, call.keys))
        low += (self.split + division.splits - low % division.splits) % division.splits
        return loop(low * BLOCK, high, division.splits * BLOCK)

    def kind(self, at: At, query: Value, key: Value) -> Value:
        """Of the block that starts at this pair."""
        call = self.call
        rows, keys = ll.least(call.queries - query, BLOCK), ll.least(call.keys - key, BLOCK)
        kind = ll.Variable(FULL)
        if "ages_below" in call.tensors:  # how many ages below each are visible
            below = call.tensors["ages_below"].array.shifted(query - key + call.keys)
            seen = (below[rows - 1].load() - below[-keys].load()).to(I64)
            kind.set(where(seen == 0, SKIP, where(seen == rows + keys - 1, FULL, EDGE)))
        if self.program.scans:
            # The first thread to meet a block scans it for all the heads that share the mask.
            # Any other that comes too soon writes the same byte.
            by_query = QUERY_AXIS in self.program.clear.axes
            entry = call.select("kinds", at)[query // BLOCK if by_query else 0, key // BLOCK]
            with when(kind.get() != SKIP):
                with when(entry.load() == 0):
                    entry.store(self._scan(at, query, rows if by_query else 1, key, keys))
                kind.set(ll.least(kind.get(), entry.load().to(I64)))
        return kind.get()

    def _scan(self, at: At, query: Value, rows: Index, key: Value, keys: Value) -> Value:
        program, lanes = self.program, self.lanes
        some, spoiled = (ll.Variable(ll.value(False, lanes=lanes)) for _ in range(2))
        for column in loop(key, key + keys, lanes):
            positions = ll.least(ll.consecutive(column, lanes), (self.call.keys - 1).to(ll.I32))
            outer = Pairs(self.call, at).at(key=positions).hoist([program.clear], QUERY)
            for row in loop(query, query + rows):
                pairs = outer.at(query=row)
                some.set(some.get() | pairs(program.stored))
                spoiled.set(spoiled.get() | ~pairs(program.clear))
        return where(ll.any_of(some.get()), where(ll.any_of(spoiled.get()), EDGE, FULL), SKIP)

    # Forward

    def output(self, at: At) -> Results:
        return Results(at, self.result("out", at), _statistics(self._part_of("statistics"), at))

    def conclude(
        self, results: Results, query: Value, summed: Array, maximum: Value, total: Value
    ) -> Value:
        """Adds the sink to one row, normalises and stores it. Returns whether it was starved."""
        facts, split = self.program.facts, self.call.division.splits > 1
        at, factor = results.at, ll.value(1.0)
        if (sink := self._sink(at, query)) is not None:
            sink = where(self.split == 0, sink, -math.inf)
            maximum, shift, factor = raised(maximum, sink)
            total = total * factor + softmax_exp(sink - shift)
        # A row of -inf has a total of 0, and 0 * (1 / 0) is the NaN that eager gives.
        divisor = where((total == 0) & (split | self.program.spec.empty_rows_zero), 1.0, total)
        scale = ll.Variable(factor / divisor)
        if facts.overwrites:
            with when(~(divisor > 0)):
                fill(summed, padded(self.value_width), 1.0, self.lanes)
                scale.set(self._weight_of_nan(at, query))
        write(summed, scale.get(), results.out[query], self.value_width, self.lanes)
        results.statistics[0, query].store(maximum)
        results.statistics[1, query].store(total)
        return ~(maximum > STARVED) & ~split & facts.finite_fill

    def _weight_of_nan(self, at: At, query: Value) -> Value:
        """What a softmax row of NaN gives: 0 if `weight` overwrites every entry, or else NaN."""
        result = ll.Variable(0.0)
        for key in loop(self.call.keys):
            pairs = Pairs(self.call, at).at(query, key, weight=ll.value(math.nan))
            result.set(result.get() + pairs(self.program.edge.weight))
        return result.get()

    def _sink(self, at: At, query: Value) -> Value | None:
        if f"operand{self.program.sink}" not in self.call.tensors:
            return None
        sink = expr.load(self.program.sink, F32, *map(expr.axis, range(-2 - len(at), -1)))
        return Pairs(self.call, at).at(query)(sink)

    def result(self, name: str, at: At) -> Array:
        """A matrix of "out" or "dq"."""
        matrix = self._part_of(name)[tuple(at)]
        return matrix.view(matrix.dtype, matrix.strides[0], 1)

    def _part_of(self, name: str) -> Array:
        """Each split has its own copy, straight after the one before."""
        whole, shape = self.call.tensors[name]
        return whole.shifted(self.split * product_of(shape))

    # Backward

    def results_of_forward(self, at: At) -> Results:
        call = self.call
        statistics = _statistics(call.tensors["statistics"].array, at)
        return Results(at, call.matrix("out", at), statistics, call.matrix("grad_out", at))

    def row_terms(self, results: Results, query: Value) -> tuple[RowTerms, Value]:
        """With whether the row reaches every key, as a starved one does, and one of NaN."""
        call, lanes, at = self.call, self.lanes, results.at
        assert results.grad_out
        maximum, total = (results.statistics[n, query].load() for n in (0, 1))
        shift = where(maximum == -math.inf, 0.0, maximum)
        inverse = where((total == 0) & self.program.spec.empty_rows_zero, 0.0, 1 / total)
        out, grad_out = results.out[query], results.grad_out[query]
        sums = ll.Variable(ll.value(0.0, lanes=lanes))
        for chunk in ll.chunks(self.value_width, lanes):
            sums.set(ll.fma(read(out, *chunk, lanes), read(grad_out, *chunk, lanes), sums.get()))
        delta = ll.fold(operator.add, sums.get())
        if (sink := self._sink(at, query)) is not None:
            call.select("dsink", at)[query].store(-softmax_exp(sink - shift) * inverse * delta)
        everywhere = ~(inverse < math.inf) | ((total > 0) & (maximum <= STARVED))
        return RowTerms(shift, inverse, delta), everywhere & self.program.facts.skips

    def key_gradients(self) -> Iterator[tuple[Array, Array]]:
        """Yields zeroed float32 sums for dK and dV, and afterwards stores them."""
        call, lanes, start = self.call, self.lanes, padded(self.width)
        row = start + padded(self.value_width)
        dk = call.tensors["sums"].array[self.holder].view(F32, row, 1)
        dv = dk.shifted(start)
        for block in self.key_blocks():
            fill(dk[block], BLOCK * row, 0.0, lanes)
        yield dk, dv
        results = call.matrix("dk", self.origin), call.matrix("dv", self.origin)
        for block in self.key_blocks():
            for key in loop(block, ll.least(block + BLOCK, call.keys)):
                write(dk[key], self.program.factor, results[0][key], self.width, lanes)
                write(dv[key], 1.0, results[1][key], self.value_width, lanes)

    def gradient_of(self, load: Expr, at: At) -> View:
        """This task's copy of an operand's gradient. It is [*batch, splits, *operand], or less."""
        name = f"gradient{load.number}"
        copies, *shape = self.call.tensors[name].shape[len(at) :]
        return View(self.call.select(name, at)[self.split % copies], shape)


def _statistics(whole: Array, at: At) -> Array:
    return whole[(0, *at)].view(F32, whole.strides[0], whole.strides[-1])


def tasks(call: Call, thread: Value) -> Iterator[Task]:
    """Threads take tasks from a counter. Late queries, the slowest if causal, go first."""
    division = call.division
    parts = (division.units + division.span - 1) // division.span
    count = product_of(division.parallel) * parts * division.splits
    taken = ll.Variable(0)

    def more() -> Value:
        taken.set(call.counter.fetch_add(division.grain))
        return taken.get() < count

    for _ in ll.repeat(more):
        for n in loop(taken.get(), ll.least(taken.get() + division.grain, count)):
            box, part, split = unravel(n, [count, parts, division.splits])
            # Splits sum dK and dV at different keys, so they share one buffer for each team.
            holder = where(division.splits > 1, box, thread)
            outer = unravel(box, division.parallel)
            for turn in loop(product_of(division.serial)):
                inner = unravel(turn, division.serial)
                axes = zip(outer, division.serial, inner, division.team, strict=True)
                origin = [(a * serial + b) * team for a, serial, b, team in axes]
                yield Task(call, origin, split, parts - 1 - part, holder)
