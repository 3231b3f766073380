"""The spec of one attention site, and its literal form."""

from __future__ import annotations

import json
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache

import torch

from attn_rewrite.spec.expr import TRUE, Expr, dtype_name, node, walk
from attn_rewrite.spec.visibility import SCORE_LIMIT, Lift, Visibility, lifts

# Raise this whenever an op's results change in meaning, shape or strides. It is part of each
# literal, so torch's disk caches cannot serve code that was compiled around an older op. Saved
# programs hold literals too, so every version from 2 on must go on being read.
VERSION = 2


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
    wary: bool = False  # whether a term in `lifts` may be large enough to cancel a finite mask
    tuning: tuple[int, ...] = ()  # a last hint: settings that were timed, in the kernel's own terms

    @cached_property
    def visibility(self) -> Visibility:
        visibility = Visibility.of(self.score, self.largest_product, self.wary)
        return visibility if self.scan else replace(visibility, by_pair=TRUE)

    @cached_property
    def lifts(self) -> tuple[Lift, ...]:
        """The terms that `visibility` takes to be below SCORE_LIMIT in sum."""
        if self.wary or self.visibility == replace(self, wary=True).visibility:
            return ()
        return lifts(self.score, self.largest_product)

    @cached_property
    def operand_count(self) -> int:
        loads = (x.number for x in walk(self.score, self.weight) if x.op == "load")
        return 1 + max(loads, default=-1)

    @cached_property
    def lookups(self) -> tuple[tuple[Expr, int], ...]:
        """Each load and dimension whose position is computed, and so may be out of bounds.

        A load comes after those that its positions read.
        """
        loads = [x for x in walk(self.score, self.weight) if x.op == "load"]
        return tuple((x, dim) for x in loads for dim, at in enumerate(x.args) if at.op != "axis")

    @cached_property
    def literal(self) -> str:
        """The whole spec as text. It travels in the graph, so torch's disk caches key on it."""
        order = {expr: n for n, expr in enumerate(walk(self.score, self.weight))}
        nodes = [(e.op, dtype_name(e.dtype), e.value, *map(order.get, e.args)) for e in order]
        roots = order[self.score], order[self.weight]
        rest = [getattr(self, field.name) for field in fields(self)[2:]]
        return json.dumps([VERSION, nodes, roots, *rest], separators=(",", ":"))

    @staticmethod
    @lru_cache(1024)
    def parse(literal: str) -> Attention:
        version, *saved = json.loads(literal)
        check_version(version)
        rows, (score, weight), *rest = saved
        nodes: list[Expr] = []
        for op, dtype, value, *args in rows:
            nodes.append(node(op, getattr(torch, dtype), *(nodes[n] for n in args), value=value))
        rest = [tuple(x) if isinstance(x, list) else x for x in rest]
        return Attention(nodes[score], nodes[weight], *rest)


def check_version(version: object) -> None:
    if version != VERSION:
        newer = isinstance(version, int) and version > VERSION
        remedy = "a newer release of attn_rewrite: upgrade to run it"
        older = "an older release of attn_rewrite: rewrite the original again"
        raise ValueError(f"this graph was rewritten by {remedy if newer else older}")


def scale_of(score: Expr) -> float | None:
    """c, if `score` is the raw score times the constant c."""
    match score:
        case Expr("score"):
            return 1.0
        case Expr("mul", args=(Expr("score"), Expr("const") as c)):
            return c.constant
    return None
