"""Which parts of an expression are computed once for each query, key or age, and then looked up.

The threads of a tile repeat whatever is computed along its sides, so a part that varies along
one line only is still too dear to leave in the loop if it is long.
"""

from dataclasses import dataclass
from typing import Literal

import torch

from attn_rewrite.spec.expr import KEY_AXIS, QUERY_AXIS, Expr, axis, walk

_COSTLY = {"exp", "log", "log2", "log1p", "pow", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos"}


@dataclass(frozen=True)
class Table:
    """`expr`, as [*the batch axes that it reads, positions along `line`]. Ages ascend."""

    expr: Expr
    line: Literal["query", "key", "age"]
    by_torch: bool = False  # and not by a generated function

    @property
    def batch_axes(self) -> tuple[Expr, ...]:
        return tuple(axis(n) for n in sorted(self.expr.axes) if n < QUERY_AXIS)

    def shape(self, batch: tuple[int, ...], queries: int, keys: int) -> tuple[int, ...]:
        length = {"query": queries, "key": keys, "age": queries + keys - 1}[self.line]
        return (*(batch[x.number - QUERY_AXIS] for x in self.batch_axes), length)


def table_for(expr: Expr) -> Table | None:
    if expr.depends_on_scores:
        return None
    if "age" not in expr.ops:
        return _hash_table(expr)
    if expr.op == "load":  # a relative-position bias: one lookup, whatever its indices cost
        return Table(expr, "age") if expr.shift_invariant else None
    if not expr.ops.isdisjoint({"axis", "load"}):
        return None
    # One ulp of a logarithm or a quotient can move a bucket's edge, so these must be eager's.
    quantised = "floor" in expr.ops or not expr.dtype.is_floating_point
    if not expr.ops.isdisjoint(_COSTLY) or ("div" in expr.ops and quantised):
        return Table(expr, "age", by_torch=True)
    return None


def _hash_table(expr: Expr) -> Table | None:
    """Dropout's row and column keys: GPUs emulate their 64-bit products."""
    if expr.dtype != torch.int32 or (QUERY_AXIS in expr.axes) == (KEY_AXIS in expr.axes):
        return None
    if sum(x.op == "mul" and x.dtype == torch.int64 for x in walk(expr)) < 3:
        return None
    return Table(expr, "query" if QUERY_AXIS in expr.axes else "key")
