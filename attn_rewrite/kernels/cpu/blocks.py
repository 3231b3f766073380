"""Flash attention with queries along the lanes, in blocks of 64 queries by 64 keys.

Scores are kept as [key, query], and the output and dQ as [feature, query], so a row's maximum and
sum never cross lanes. A thread holds a panel of query blocks, and copies each block of keys and
values into its cache once for all of them.
"""

import math
from functools import partial
from typing import NamedTuple

from attn_rewrite.kernels.cpu import language as ll
from attn_rewrite.kernels.cpu import tiles
from attn_rewrite.kernels.cpu.arguments import BLOCK
from attn_rewrite.kernels.cpu.language import BOOL, Array, Value, loop, when
from attn_rewrite.kernels.cpu.pairs import RowTerms, differentiate, raised
from attn_rewrite.kernels.cpu.pointwise import softmax_exp
from attn_rewrite.kernels.cpu.scratch import Memory, staggered
from attn_rewrite.kernels.cpu.task import Task, fill, padded, write
from attn_rewrite.kernels.cpu.tiles import Factor, transposed
from attn_rewrite.kernels.cpu.walk import Block, Panel, Tile, Unit, panels


class _State(NamedTuple):
    """An online softmax, for each query of a unit."""

    q: Array  # [feature, query]
    summed: Array  # [feature, query]: the values, weighted by exp(score - maximum)
    maxima: Array
    totals: Array  # of those weights
    pending: Array  # one flag


class Forward:
    def __init__(self, task: Task, memory: Memory) -> None:
        self.task, self.memory, fixed = task, memory, memory.fixed
        self.product = partial(tiles.product, unit := tiles.Multiplier.of(task.call.variant))
        self.rough = unit.pack == 2  # the weights are about to be rounded to 8 bits
        self.k = Factor(fixed, unit, task.width, across=True)
        self.v = Factor(fixed, unit, task.value_width, down=True)
        self.weights = Factor(fixed, unit, BLOCK, down=True)
        self.scores = self.weights.unrounded(fixed)
        self.decays = fixed.take(BLOCK)
        self.rows = self.v.unrounded(fixed)

    def run(self) -> None:
        for panel in panels(self.task):
            for unit in panel.units():
                self.k.fill(self.task.call.matrix("q", unit.at).from_row(unit.query), unit.rows)
                self.k.transpose_into(self.state(unit).q, unit.rows)
                self.state(unit).pending.store(True)
            self.attend(panel)

    def attend(self, panel: Panel) -> None:
        """A unit with a starved row is done a second time, over every key."""
        lanes, attempts = self.task.lanes, ll.Variable(1)
        for attempt in loop(2):
            again = attempt > 0

            def visits(unit: Unit, visible: Value, again: Value = again) -> Value:
                return self.state(unit).pending.load() & (visible | again)

            with when(attempt < attempts.get()):
                for unit in panel.units():
                    state = self.state(unit)
                    fill(state.summed, padded(self.task.value_width) * BLOCK, 0.0, lanes)
                    fill(state.maxima, BLOCK, -math.inf, lanes)
                    fill(state.totals, BLOCK, 0.0, lanes)
                for unit, block in panel.blocks(self.k, self.v, again, visits):
                    self.add_block(unit, block)
                for unit in panel.units():
                    with when(self.state(unit).pending.load()):
                        starved = self.conclude(unit)
                        self.state(unit).pending.store(starved)
                        attempts.set(ll.where(starved, 2, attempts.get()))

    def add_block(self, unit: Unit, block: Block) -> None:
        task, state = self.task, self.state(unit)
        self.product(self.scores, False, self.k.across, state.q, block.keys, unit.rows, task.width)
        for full in ll.either(block.is_full):
            self.softmax(Tile(task, self.memory.fixed, unit, block, full), state)
        size = task.value_width, unit.rows, block.keys
        self.product(state.summed, self.decays, transposed(self.v.down), self.weights.down, *size)

    def softmax(self, tile: Tile, state: _State) -> None:
        """From `scores` to `weights`, and the `decays` of what was summed before."""
        lanes, formulas = self.task.lanes, tile.formulas
        for column, outer in tile.columns():
            top = ll.Variable(ll.value(-math.inf, lanes=lanes))
            for key in loop(0, tile.block.keys, 2):
                scores = []
                for row in key, key + 1:
                    place = self.scores[row, column]
                    pairs = tile.pairs(outer, row, column).at(score=place.load(lanes))
                    scores.append(tile.inside(pairs, pairs(formulas.score), -math.inf))
                    place.store(scores[-1])
                top.set(ll.greatest(ll.greatest(*scores), top.get()))

            maximum, shift, decay = raised(state.maxima[column].load(lanes), top.get())
            total = ll.Variable(ll.value(0.0, lanes=lanes))
            for key in loop(0, tile.block.keys, 2):
                ps, weights = [], []
                for row in key, key + 1:
                    ps.append(softmax_exp(self.scores[row, column].load(lanes) - shift, self.rough))
                    # `weight` is linear, so it may come before the division by the total.
                    pairs = tile.pairs(outer, row, column).at(weight=ps[-1])
                    weights.append(tile.inside(pairs, pairs(formulas.weight), 0.0))
                total.set(total.get() + (ps[0] + ps[1]))
                self.weights.store(key, column, weights)
            state.maxima[column].store(maximum)
            state.totals[column].store(ll.fma(state.totals[column].load(lanes), decay, total.get()))
            self.decays[column].store(decay)

    def conclude(self, unit: Unit) -> Value:
        task, state, starved = self.task, self.state(unit), ll.Variable(False)
        tiles.transpose(state.summed, self.rows, task.value_width, unit.rows, task.lanes)
        out = task.output(unit.at)
        for n in loop(unit.rows):
            row = unit.query + n, self.rows[n], state.maxima[n].load(), state.totals[n].load()
            starved.set(starved.get() | task.conclude(out, *row))
        return starved.get()

    def state(self, unit: Unit) -> _State:
        slot = self.memory.slot(unit.slot)
        q = slot.take(self.k.words, staggered(BLOCK))
        summed = slot.take(padded(self.task.value_width), BLOCK)
        return _State(q, summed, slot.take(BLOCK), slot.take(BLOCK), slot.take(1, dtype=BOOL))


class _Saved(NamedTuple):
    """What backward holds for a unit."""

    q: Factor
    dout: Factor
    q_columns: Array  # [feature, query], as are the next two
    dout_columns: Array
    dq: Array
    terms: Array  # [term, query]
    everywhere: Array  # one flag: some row reaches every key


class Backward:
    """With w = weight(p), and `differentiate` between the second line and the third:

    raw = k @ q.T       dw = v @ dout.T
    dv += w @ dout      dk += draw @ q      dq.T += k.T @ draw
    """

    def __init__(self, task: Task, memory: Memory) -> None:
        self.task, self.memory, fixed = task, memory, memory.fixed
        self.multiplier = unit = tiles.Multiplier.of(task.call.variant)
        self.product = partial(tiles.product, unit)
        self.k = Factor(fixed, unit, task.width, across=True, down=True)
        self.v = Factor(fixed, unit, task.value_width, across=True)
        self.w = Factor(fixed, unit, BLOCK, across=True)
        self.draw = Factor(fixed, unit, BLOCK, across=True, down=True)
        self.raw, self.dw = self.w.unrounded(fixed), self.draw.unrounded(fixed)
        self.rows = self.k.unrounded(fixed)

    def run(self) -> None:
        task = self.task

        def visits(unit: Unit, visible: Value) -> Value:
            return visible | self.saved(unit).everywhere.load()

        for dk, dv in task.key_gradients():
            for panel in panels(task):
                everywhere = ll.Variable(False)
                for unit in panel.units():
                    everywhere.set(everywhere.get() | self.prepare(unit))
                for unit, block in panel.blocks(self.k, self.v, everywhere.get(), visits):
                    self.add_block(unit, block, dk.from_row(block.key), dv.from_row(block.key))
                for unit in panel.units():
                    tiles.transpose(
                        self.saved(unit).dq, self.rows, task.width, unit.rows, task.lanes
                    )
                    dq = task.result("dq", unit.at).from_row(unit.query)
                    for n in loop(unit.rows):
                        write(self.rows[n], task.program.factor, dq[n], task.width, task.lanes)

    def prepare(self, unit: Unit) -> Value:
        task, saved, everywhere = self.task, self.saved(unit), ll.Variable(False)
        for name, rows, columns in (
            ("q", saved.q, saved.q_columns),
            ("grad_out", saved.dout, saved.dout_columns),
        ):
            rows.fill(task.call.matrix(name, unit.at).from_row(unit.query), unit.rows)
            rows.transpose_into(columns, unit.rows)
        fill(saved.dq, padded(task.width) * BLOCK, 0.0, task.lanes)
        fill(saved.terms, len(RowTerms._fields) * BLOCK, 0.0, task.lanes)
        results = task.results_of_forward(unit.at)
        for n in loop(unit.rows):
            terms, reaches_all = task.row_terms(results, unit.query + n)
            for index, term in enumerate(terms):
                saved.terms[index, n].store(term)
            everywhere.set(everywhere.get() | reaches_all)
        saved.everywhere.store(everywhere.get())
        return everywhere.get()

    def add_block(self, unit: Unit, block: Block, dk: Array, dv: Array) -> None:
        task, saved, rows, keys = self.task, self.saved(unit), unit.rows, block.keys
        self.product(self.raw, False, self.k.across, saved.q_columns, keys, rows, task.width)
        self.product(
            self.dw, False, self.v.across, saved.dout_columns, keys, rows, task.value_width
        )
        for full in ll.either(block.is_full):
            self.differentiate(Tile(task, self.memory.fixed, unit, block, full), saved.terms)
        self.product(dv, True, self.w.across, saved.dout.down, keys, task.value_width, rows)
        self.product(dk, True, self.draw.across, saved.q.down, keys, task.width, rows)
        self.product(
            saved.dq, True, transposed(self.k.down), self.draw.down, task.width, rows, keys
        )

    def differentiate(self, tile: Tile, saved_terms: Array) -> None:
        lanes, rough = self.task.lanes, self.multiplier.pack == 2
        for column, outer in tile.columns():
            terms = RowTerms(*(saved_terms[n, column].load(lanes) for n in range(3)))
            for key in loop(0, tile.block.keys, 2):
                ws, draws = [], []
                for row in key, key + 1:
                    pairs = tile.pairs(outer, row, column)
                    raw, dw = (x[row, column].load(lanes) for x in (self.raw, self.dw))
                    w, draw, loads = differentiate(pairs, tile.formulas, raw, dw, terms, rough)
                    ws.append(tile.inside(pairs, w, 0.0))
                    draws.append(tile.inside(pairs, draw, 0.0))
                    tile.accumulate(pairs, row, column, loads)
                self.w.store(key, column, ws)
                self.draw.store(key, column, draws)
        tile.drain()

    def saved(self, unit: Unit) -> _Saved:
        task, slot = self.task, self.memory.slot(unit.slot)
        q, dout = (
            Factor(slot, self.multiplier, width, across=True, down=True)
            for width in (task.width, task.value_width)
        )
        q_columns, dout_columns = (slot.take(x.words, staggered(BLOCK)) for x in (q, dout))
        dq, terms = slot.take(padded(task.width), BLOCK), slot.take(len(RowTerms._fields), BLOCK)
        return _Saved(q, dout, q_columns, dout_columns, dq, terms, slot.take(1, dtype=BOOL))
