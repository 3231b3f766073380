"""Pointwise expressions over one (batch, query, key) position.

Expressions are interned: equal means identical, and shared subexpressions are one object.
Build them with `algebra`, which simplifies as it goes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakValueDictionary

import torch

Number = bool | int | float

# Axes count from the end, as tensor dimensions do: -3 is the last batch axis.
QUERY_AXIS, KEY_AXIS = -2, -1


@dataclass(frozen=True, eq=False)
class Expr:
    """One node. `dtype` is bool, int32, int64, float32 or float64; narrower types are `round`s.

    op       value            meaning
    score                     the raw product of a query and a key
    weight                    the softmax's result
    grad                      the incoming gradient, in a derivative
    axis     axis number      the position along that axis
    age                       query position minus key position
    size     number n         the call's nth integer argument
    const    the number
    load     number n         the call's nth operand, at the positions in `args`
    round    name of a dtype  `args[0]` stored in that type and read back
    cast                      `args[0]` converted to `dtype`
    others                    the functions in `functions.FUNCTIONS`
    """

    op: str
    dtype: torch.dtype
    args: tuple[Expr, ...] = ()
    value: Number | str | None = None

    @cached_property
    def number(self) -> int:
        """Which axis, size or operand this is."""
        assert isinstance(self.value, int)
        return self.value

    @property
    def constant(self) -> Number | None:
        return self.value if self.op == "const" and not isinstance(self.value, str) else None

    @cached_property
    def ops(self) -> frozenset[str]:
        """Every op in this expression."""
        return frozenset({self.op}).union(*(arg.ops for arg in self.args))

    @cached_property
    def axes(self) -> frozenset[int]:
        """The axes that this expression reads by position, directly or through `age`."""
        if self.op == "axis":
            return frozenset({self.number})
        if self.op == "age":
            return frozenset({QUERY_AXIS, KEY_AXIS})
        return frozenset().union(*(arg.axes for arg in self.args))

    @cached_property
    def depends_on_scores(self) -> bool:
        """Whether this depends on the scores, and so differs at every position."""
        return not self.ops.isdisjoint({"score", "weight", "grad"})

    @cached_property
    def shift_invariant(self) -> bool:
        """Whether moving query and key together leaves this unchanged."""
        if self.op == "axis":
            return self.number < QUERY_AXIS
        return not self.depends_on_scores and all(arg.shift_invariant for arg in self.args)

    def __repr__(self) -> str:
        if self.op == "const":
            return repr(self.value)
        name = self.op if self.value is None else f"{self.op}[{self.value}]"
        return f"{name}({', '.join(map(repr, self.args))})" if self.args else name


_interned: WeakValueDictionary[tuple[object, ...], Expr] = WeakValueDictionary()


def node(op: str, dtype: torch.dtype, *args: Expr, value: Number | str | None = None) -> Expr:
    """The one Expr with these fields, unsimplified."""
    key = (op, dtype, args, repr(value))  # repr tells 0.0 from -0.0, and NaN equals itself
    return _interned.setdefault(key, Expr(op, dtype, args, value))


def walk(*roots: Expr, into: Callable[[Expr], bool] = lambda _: True) -> list[Expr]:
    """Each node once, arguments first, looking inside only those that `into` accepts."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            for arg in expr.args if into(expr) else ():
                visit(arg)
            seen[expr] = None

    for root in roots:
        visit(root)
    return list(seen)


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are computed."""
    if dtype in (torch.bool, torch.int64, torch.float64):
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def axis(number: int) -> Expr:
    return node("axis", torch.int32, value=number)


def size(number: int) -> Expr:
    return node("size", torch.int32, value=number)


def load(number: int, dtype: torch.dtype, *index: Expr) -> Expr:
    """Operand `number`, of type `dtype`, with one non-negative position per dimension."""
    return node("load", widened(dtype), *index, value=number)


def score(dtype: torch.dtype = torch.float32) -> Expr:
    return node("score", widened(dtype))


def weight(dtype: torch.dtype = torch.float32) -> Expr:
    return node("weight", widened(dtype))


QUERY, KEY = axis(QUERY_AXIS), axis(KEY_AXIS)
AGE = node("age", torch.int32)
TRUE, FALSE = node("const", torch.bool, value=True), node("const", torch.bool, value=False)
