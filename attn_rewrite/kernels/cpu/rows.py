"""Flash attention a query at a time, for few queries or scattered keys: decoding and LogSparse.

Each query lists its visible keys. Products have features along the lanes, and read keys and values
where they lie. A team's members share the list, and take turns over a chunk of it while the chunk's
keys are in cache.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attn_rewrite.kernels.cpu import language as ll
from attn_rewrite.kernels.cpu.arguments import BLOCK
from attn_rewrite.kernels.cpu.language import I32, Array, Value, loop, when, where
from attn_rewrite.kernels.cpu.listing import Chunk, Listing
from attn_rewrite.kernels.cpu.pairs import Pairs, RowTerms, differentiate, raised
from attn_rewrite.kernels.cpu.pointwise import softmax_exp
from attn_rewrite.kernels.cpu.scratch import Memory
from attn_rewrite.kernels.cpu.task import Task, fill, padded, prefetch, read, write


class _State(NamedTuple):
    """An online softmax, for one query of one member."""

    q: Array
    summed: Array
    maximum: Array
    total: Array


class Forward:
    def __init__(self, task: Task, memory: Memory) -> None:
        self.task, self.memory = task, memory
        self.listing, self.weights = Listing(task, memory), memory.fixed.take(BLOCK)

    def run(self) -> None:
        """A starved row is done a second time, over every key."""
        task = self.task
        for query in self.listing.queries():
            starved = ll.Variable(False)
            for attempt in loop(2):
                with when((attempt == 0) | starved.get()):
                    for member in loop(task.members):
                        self.begin(member, query)
                    for chunk in self.listing.chunks(query, everywhere=attempt > 0):
                        for member in loop(task.members):
                            self.add_chunk(member, query, chunk)
                    for member in loop(task.members):
                        starved.set(starved.get() | self.conclude(member, query))

    def begin(self, member: Value, query: Value) -> None:
        task, state = self.task, self.state(member)
        _copy(task.call.matrix("q", task.member(member))[query], state.q, task.width, task.lanes)
        fill(state.summed, padded(task.value_width), 0.0, task.lanes)
        state.maximum.store(-math.inf)
        state.total.store(0.0)

    def conclude(self, member: Value, query: Value) -> Value:
        _, summed, maximum, total = self.state(member)
        out = self.task.output(self.task.member(member))
        return self.task.conclude(out, query, summed, maximum.load(), total.load())

    def add_chunk(self, member: Value, query: Value, chunk: Chunk) -> None:
        task, state = self.task, self.state(member)
        formulas, lanes = task.program.edge, task.lanes
        outer = Pairs(task.call, task.member(member)).at(query)
        top = ll.Variable(ll.value(-math.inf, lanes=lanes))
        for n, keys, listed in chunk.vectors(lanes):
            raw = _dots(state.q, task.k, chunk.keys[n].view(I32), task.width, lanes)
            score = where(listed, outer.at(key=keys, score=raw)(formulas.score), -math.inf)
            self.weights[n].store(score)
            for lane in () if self.listing.by_age else loop(n, n + lanes):  # those are in cache
                prefetch(task.v[chunk.keys[lane].load()], task.value_width)
                prefetch(task.k[chunk.keys[lane + lanes].load()], task.width)
            top.set(ll.greatest(score, top.get()))

        maximum, shift, decay = raised(state.maximum.load(), ll.fold(ll.greatest, top.get()))
        total = ll.Variable(ll.value(0.0, lanes=lanes))
        for n, keys, listed in chunk.vectors(lanes):
            p = softmax_exp(self.weights[n].load(lanes) - shift)
            total.set(total.get() + p)
            self.weights[n].store(where(listed, outer.at(key=keys, weight=p)(formulas.weight), 0.0))
        state.maximum.store(maximum)
        state.total.store(ll.fma(state.total.load(), decay, ll.fold(operator.add, total.get())))
        _gather(state.summed, decay, self.weights, task.v, chunk, task.value_width, lanes)

    def state(self, member: Value) -> _State:
        slot, task = self.memory.slot(member), self.task
        return _State(*map(slot.take, (padded(task.width), padded(task.value_width), 1, 1)))


class _Saved(NamedTuple):
    """What backward holds for one query of one member."""

    q: Array
    dout: Array
    dq: Array
    terms: Array


class Backward:
    def __init__(self, task: Task, memory: Memory) -> None:
        self.task, self.memory, self.listing = task, memory, Listing(task, memory)
        self.w, self.draw = memory.fixed.take(BLOCK), memory.fixed.take(BLOCK)

    def run(self) -> None:
        task = self.task
        for dk, dv in task.key_gradients():
            for query in self.listing.queries():
                everywhere = ll.Variable(False)
                for member in loop(task.members):
                    everywhere.set(everywhere.get() | self.prepare(member, query))
                for chunk in self.listing.chunks(query, everywhere.get()):
                    for member in loop(task.members):
                        self.add_chunk(member, query, chunk, dk, dv)
                for member in loop(task.members):
                    dq = task.result("dq", task.member(member))[query]
                    write(self.saved(member).dq, task.program.factor, dq, task.width, task.lanes)

    def prepare(self, member: Value, query: Value) -> Value:
        task, saved, at = self.task, self.saved(member), self.task.member(member)
        _copy(task.call.matrix("q", at)[query], saved.q, task.width, task.lanes)
        _copy(task.call.matrix("grad_out", at)[query], saved.dout, task.value_width, task.lanes)
        fill(saved.dq, padded(task.width), 0.0, task.lanes)
        terms, everywhere = task.row_terms(task.results_of_forward(at), query)
        for n, term in enumerate(terms):
            saved.terms[n].store(term)
        return everywhere

    def add_chunk(self, member: Value, query: Value, chunk: Chunk, dk: Array, dv: Array) -> None:
        task, saved = self.task, self.saved(member)
        formulas, lanes = task.program.edge, task.lanes
        at, terms = task.member(member), RowTerms(*(saved.terms[n].load() for n in range(3)))
        for n, keys, listed in chunk.vectors(lanes):
            raw = _dots(saved.q, task.k, chunk.keys[n].view(I32), task.width, lanes)
            dw = _dots(saved.dout, task.v, chunk.keys[n].view(I32), task.value_width, lanes)
            pairs = Pairs(task.call, at).at(query, keys)
            w, draw, loads = differentiate(pairs, formulas, raw, dw, terms, rough=False)
            self.w[n].store(w)
            self.draw[n].store(draw)
            for load, gradient in zip(formulas.loads, loads, strict=True):
                pairs.accumulate(load, where(listed, gradient, 0.0), task.gradient_of(load, at))
        _gather(saved.dq, ll.value(1.0), self.draw, task.k, chunk, task.width, lanes)
        _scatter(saved.q, self.draw, dk, chunk, task.width, lanes)
        _scatter(saved.dout, self.w, dv, chunk, task.value_width, lanes)

    def saved(self, member: Value) -> _Saved:
        widths = padded(self.task.width), padded(self.task.value_width), padded(self.task.width), 3
        return _Saved(*map(self.memory.slot(member).take, widths))


def _copy(row: Array, into: Array, width: int, lanes: int) -> None:
    for column, count in ll.chunks(width, 4 * lanes):
        into[column].store(read(row, column, count, lanes))


def _dots(x: Array, matrix: Array, keys: Array, width: int, lanes: int) -> Value:
    """In lane n, `x` times row `keys[n]`."""
    sums = []
    for n in range(lanes):
        sums.append((matrix[keys[n].load()], ll.Variable(ll.value(0.0, lanes=lanes))))
    for column, count in ll.chunks(width, lanes):
        part = x[column].load(lanes)
        for row, total in sums:
            total.set(ll.fma(part, read(row, column, count, lanes), total.get()))
    return _sum_of_each([total.get() for _, total in sums])


def _sum_of_each(vectors: Sequence[Value]) -> Value:
    """In lane n, the sum of vector n. Each round adds neighbouring lanes of two vectors at once."""
    even, odd = (range(start, 2 * len(vectors), 2) for start in (0, 1))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [ll.shuffle(a, b, even) + ll.shuffle(a, b, odd) for a, b in pairs]
    return vectors[0]


def _pieces(width: int, lanes: int) -> Iterator[tuple[ll.Index, int, int]]:
    """As much of a row as stays in registers: its start, its length, and that in whole vectors."""
    return (
        (column, count, count + -count % lanes) for column, count in ll.chunks(width, 8 * lanes)
    )


def _gather(
    into: Array, kept: Value, weights: Array, matrix: Array, chunk: Chunk, width: int, lanes: int
) -> None:
    """into = kept * into + weights @ matrix[keys]"""
    for column, count, whole in _pieces(width, lanes):
        total = ll.Variable(ll.value(0.0, lanes=whole))  # see `tiles._in_registers`
        for n in loop(chunk.length):
            row = read(matrix[chunk.keys[n].load()], column, count, lanes)
            total.set(ll.fma(weights[n].load(), row, total.get()))
        into[column].store(ll.fma(into[column].load(whole), kept, total.get()))


def _scatter(x: Array, weights: Array, sums: Array, chunk: Chunk, width: int, lanes: int) -> None:
    """sums[keys] += outer(weights, x)"""
    for column, _, whole in _pieces(width, lanes):
        part = x[column].load(whole)
        for n in loop(chunk.length):
            place = sums[chunk.keys[n].load(), column]
            place.store(ll.fma(weights[n].load(), part, place.load(whole)))
