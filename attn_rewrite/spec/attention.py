"""The spec of one attention site, and its literal form."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch

from attn_rewrite.spec.expr import TRUE, Expr, dtype_name, node, walk
from attn_rewrite.spec.visibility import SCORE_LIMIT, Visibility

# Raise this whenever the op's results change in meaning, shape or strides. It is part of each
# literal, so torch's disk caches cannot serve code that was compiled around an older op.
VERSION = 1


@dataclass(frozen=True)
class Attention:
    """`weight(softmax(score(q @ k.mT))) @ v`.

    `weight` is linear in the softmax's result, though it may overwrite NaN with 0.
    """

    score: Expr
    weight: Expr
    empty_rows_zero: bool = False  # a row of -inf gives zeros, as SDPA's does, and not NaN
    # Ages at which a stored mask was seen to be visible far from its dense part. Only a hint:
    # kernels read the mask on every call, and are right whatever it then holds.
    diagonals: tuple[int, ...] = ()
    scan: bool = True  # whether stored [query, key] tensors are worth searching for hidden pairs
    largest_product: float = SCORE_LIMIT  # of a query and a key; less where they are float16
    scattered: bool = False  # another hint: the stored mask leaves few pairs in each block

    @cached_property
    def visibility(self) -> Visibility:
        visibility = Visibility.of(self.score, self.largest_product)
        return visibility if self.scan else replace(visibility, by_pair=TRUE)

    @cached_property
    def literal(self) -> str:
        """The whole spec as text. It travels in the graph, so torch's disk caches key on it."""
        order = {expr: n for n, expr in enumerate(walk(self.score, self.weight))}
        nodes = [(e.op, dtype_name(e.dtype), e.value, *map(order.get, e.args)) for e in order]
        roots = order[self.score], order[self.weight]
        rest = self.empty_rows_zero, self.diagonals, self.scan, self.largest_product, self.scattered
        return json.dumps([VERSION, nodes, roots, *rest], separators=(",", ":"))

    @staticmethod
    @lru_cache(1024)
    def parse(literal: str) -> Attention:
        version, *fields = json.loads(literal)
        if version != VERSION:
            raise ValueError("this graph was rewritten by another release of attn_rewrite")
        rows, (score, weight), empty_rows_zero, diagonals, *rest = fields
        nodes: list[Expr] = []
        for op, dtype, value, *args in rows:
            nodes.append(node(op, getattr(torch, dtype), *(nodes[n] for n in args), value=value))
        return Attention(nodes[score], nodes[weight], empty_rows_zero, tuple(diagonals), *rest)


def scale_of(score: Expr) -> float | None:
    """c, if `score` is the raw score times the constant c."""
    match score:
        case Expr("score"):
            return 1.0
        case Expr("mul", args=(Expr("score"), Expr("const") as c)):
            return c.constant
    return None
