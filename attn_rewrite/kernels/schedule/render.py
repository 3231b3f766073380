"""The one walk that turns an expression into a target's values: tensors, source or instructions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, Generic, TypeVar

import torch

from attn_rewrite.spec.algebra import const
from attn_rewrite.spec.expr import Expr, node

Value = TypeVar("Value")

# One-bit arithmetic would wrap, where PyTorch's saturates.
_BOOLEAN = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "abs": "detach"}


class Renderer(ABC, Generic[Value]):
    """A target gives a row of `OPS` for each of `spec.functions.FUNCTIONS`, and the methods below.

    Each node is rendered once. `values` starts with whatever the caller has at hand: the score,
    the weight, the gradient, or any other node.
    """

    OPS: ClassVar[Mapping[str, Callable]]

    def __init__(self, values: Mapping[Expr, Value] | None = None) -> None:
        self.values = dict(values or {})

    def __call__(self, expr: Expr) -> Value:
        if expr not in self.values:
            self.values[expr] = self.render(expr)
        return self.values[expr]

    def render(self, expr: Expr) -> Value:
        if expr.op == "load":
            return self.load(expr)
        if not expr.args:
            return self.leaf(expr)
        if (cheaper := _cheaper(expr)) is not None:
            return self(cheaper)
        if expr.op in ("cast", "round"):
            stored = expr.dtype if expr.op == "cast" else getattr(torch, str(expr.value))
            return self.convert(self(expr.args[0]), stored, expr.dtype)
        return self.OPS[expr.op](*map(self, expr.args))

    @abstractmethod
    def leaf(self, expr: Expr) -> Value:
        """A constant, a size, an axis, `age`, or a score, weight or gradient not in `values`."""

    @abstractmethod
    def load(self, expr: Expr) -> Value: ...

    @abstractmethod
    def convert(self, x: Value, stored: torch.dtype, dtype: torch.dtype) -> Value:
        """`x` stored as one type, and read back as another that is at least as wide."""


def _cheaper(expr: Expr) -> Expr | None:
    """The same value by a simpler op."""
    x, integer = expr.args[0], not expr.dtype.is_floating_point
    match expr.op, expr.args[-1].constant:
        case op, _ if expr.dtype == torch.bool and op in _BOOLEAN:
            return node(_BOOLEAN[op], expr.dtype, *expr.args)
        case "floor", _ if integer:
            return x
        case "pow", 2:
            return node("mul", x.dtype, x, x)
        case "pow", 3:
            return node("mul", x.dtype, node("mul", x.dtype, x, x), x)
        case "mod", int(n) if integer and n > 0 and n.bit_count() == 1:
            return node("and", x.dtype, x, const(n - 1, x.dtype))
        case "floordiv", int(n) if integer and n > 0 and n.bit_count() == 1:
            return node("shr", x.dtype, x, const(n.bit_length() - 1, x.dtype))
    return None
