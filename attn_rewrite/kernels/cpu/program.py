"""A spec as the CPU kernel computes it.

Whatever is costly and depends on age alone becomes a table that PyTorch fills, so the kernel sees
only operands. The sink is one too. Both are numbered after the problem's own.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch

from attn_rewrite.kernels.schedule.derived import derivatives, derived
from attn_rewrite.kernels.schedule.tables import Table, table_for
from attn_rewrite.spec import expr
from attn_rewrite.spec.algebra import all_of, assuming, call, const, substitute
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.expr import AGE, KEY_AXIS, QUERY_AXIS, TRUE, Expr, walk


class Formulas(NamedTuple):
    """What is computed for each pair. Forward has no gradients."""

    score: Expr
    weight: Expr
    score_gradient: Expr | None = None
    weight_gradient: Expr | None = None
    # Each load of an operand that needs a gradient, and that gradient
    score_loads: tuple[tuple[Expr, Expr], ...] = ()
    weight_loads: tuple[tuple[Expr, Expr], ...] = ()

    @property
    def loads(self) -> list[Expr]:
        return [load for load, _ in self.score_loads + self.weight_loads]

    @property
    def roots(self) -> list[Expr]:
        gradients = [gradient for _, gradient in self.score_loads + self.weight_loads]
        return [x for x in (*self[:4], *gradients) if isinstance(x, Expr)]

    def changed(
        self, change: Callable[[Expr], Expr], loads: Callable[[Expr], Expr] = lambda x: x
    ) -> "Formulas":
        plain = (x and change(x) for x in self[:4])
        scattered = (tuple((loads(x), change(g)) for x, g in pairs) for pairs in self[4:])
        return Formulas(*plain, *scattered)  # type: ignore[arg-type]


class Program:
    """`wanted` is None for forward. The call has so many operands and sizes."""

    def __init__(
        self, spec: Attention, wanted: tuple[int, ...] | None, operands: int, sizes: int
    ) -> None:
        self.spec, self.facts, visibility = spec, derived(spec), spec.visibility
        edge, self.factor = Formulas(self.facts.score, self.facts.weight), 1.0
        if wanted is not None:
            d = derivatives(spec, wanted)
            loads = tuple(d.score_loads.items()), tuple(d.weight_loads.items())
            edge, self.factor = (
                Formulas(edge.score, edge.weight, d.score, d.weight, *loads),
                d.factor,
            )

        stored = all_of(visibility.by_key, visibility.by_pair)
        zeros = {x: const(0, x.dtype) for x in _additive_masks(self.facts.interior, stored)}
        clear = all_of(stored, *(call("eq", mask, 0) for mask in zeros))
        full = edge.changed(lambda x: substitute(assuming(x, self.facts.visible), zeros))

        parts = walk(*edge.roots, *full.roots, *edge.loads, clear, into=lambda x: not _by_age(x))
        self.tables = [table for x in parts if (table := _by_age(x))]
        self.first_table, self.sink = operands, operands + len(self.tables)
        position = call("add", AGE, expr.size(sizes))  # one more size: the keys, less one
        lookups = {
            table.expr: expr.load(n, table.expr.dtype, *table.batch_axes, position)
            for n, table in enumerate(self.tables, operands)
        }

        def tabulated(x: Expr) -> Expr:
            return substitute(x, lookups)

        self.edge = edge.changed(tabulated, tabulated)
        self.full = full.changed(tabulated, tabulated)  # for blocks that are `clear` throughout
        self.stored = tabulated(stored)  # the part of visibility that `age` does not settle
        self.scans = stored is not TRUE
        self.clear = tabulated(clear)
        self.visible = tabulated(self.facts.visible)


program_of = lru_cache(1024)(Program)


def is_pairwise(x: Expr) -> bool:
    """Whether `x` loads from something like a [query, key] matrix."""
    return x.op == "load" and x.axes >= {QUERY_AXIS, KEY_AXIS} and not x.shift_invariant


def sum_type(loads: list[Expr]) -> torch.dtype:
    """For an operand's gradient. Unless it has rows as the scores do, each entry is a long sum."""
    direct = all(
        is_pairwise(x)
        and any(at.axes & {QUERY_AXIS, KEY_AXIS} for at in x.args if "load" not in at.ops)
        for x in loads
    )
    return torch.float32 if direct else torch.float64


def _by_age(x: Expr) -> Table | None:
    return table if (table := table_for(x)) and table.line == "age" else None


def _additive_masks(score: Expr, stored: Expr) -> list[Expr]:
    """The stored terms that hide pairs. They are zero over most of the blocks that they leave."""
    read = {x for x in walk(stored) if x.op == "load"}
    sums = (x for x in walk(score) if x.op in ("add", "sub") and x.depends_on_scores)
    terms = (term for x in sums for term in x.args if not term.depends_on_scores)
    return [term for term in terms if not read.isdisjoint(walk(term))]
