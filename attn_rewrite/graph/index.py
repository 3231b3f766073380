"""Axis tracking: where in a tensor the site's (batch, query, key) position falls.

Each dimension is addressed by digits, most significant first, as in a mixed-radix number. A
reshape only regroups digits and a permute only reorders dimensions, so an axis keeps its identity
through any chain of views: heads folded into the batch are one dimension with two digits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from attn_rewrite.graph.nodes import Size, plain, quotient, same
from attn_rewrite.spec import expr
from attn_rewrite.spec.algebra import call, cast, const
from attn_rewrite.spec.expr import Expr

FEATURE = expr.axis(0)  # the axis that a product sums over, or V's width. No kernel sees it.


@dataclass(frozen=True)
class Digit:
    """(base // stride) % size, where base runs from 0 up to extent."""

    base: Expr
    stride: Size
    size: Size
    extent: Size
    spelled: "tuple[Digit, ...]" = ()  # the digits of `base`, if it is a number made of them

    def split(self, low: Size) -> "tuple[Digit, Digit]":
        high = replace(self, stride=plain(self.stride * low), size=quotient(self.size, low))
        return high, replace(self, size=low)


Digits = tuple[Digit, ...]  # empty for a dimension of size 1
Index = tuple[Digits, ...]


def whole(base: Expr, extent: Size) -> Digits:
    return () if extent == 1 else (Digit(base, 1, extent, extent),)


def axes(index: Sequence[Digits]) -> frozenset[int]:
    return frozenset(axis for digits in index for digit in digits for axis in digit.base.axes)


def broadcast(index: Index, shape: Sequence[Size]) -> Index:
    """The index into a tensor of `shape` that broadcasts to the one indexed."""
    trailing = index[len(index) - len(shape) :]
    return tuple(() if size == 1 else digits for digits, size in zip(trailing, shape, strict=True))


def along(labels: Sequence[int | None], index: Index) -> Index:
    """The index into an operand, from the result's and the operand's labels in `axes.Rule`."""
    return tuple(() if dim is None else index[dim] for dim in labels)


def merged(digits: Sequence[Digit]) -> Digits:
    """Join neighbours that an earlier reshape split."""
    result: list[Digit] = []
    for low in digits:
        high = result[-1] if result else None
        adjacent = high is not None and (high.base, high.extent) == (low.base, low.extent)
        if adjacent and same(result[-1].stride, low.stride * low.size):
            low = replace(low, size=plain(result.pop().size * low.size))
        result += low.spelled if low.spelled and same(low.size, low.extent) else [low]
    return tuple(result)


class Positions:
    """Turns digits into expressions. Symbolic sizes become the call's integer arguments."""

    def __init__(self) -> None:
        self.sizes: list[Size] = []

    def number(self, size: Size, dtype: torch.dtype = torch.int32) -> Expr:
        if isinstance(size := plain(size), int):
            return const(size, dtype)
        if size not in self.sizes:
            self.sizes.append(size)
        return cast(expr.size(self.sizes.index(size)), dtype)

    def digit(self, digit: Digit) -> Expr:
        x = digit.base
        if digit.stride != 1:
            x = call("floordiv", x, self.number(digit.stride, x.dtype))
        if not same(digit.stride * digit.size, digit.extent):
            x = call("mod", x, self.number(digit.size, x.dtype))
        return x

    def of(self, digits: Digits) -> Expr:
        """The position that `digits` spell."""
        if len(digits) == 1:
            return self.digit(digits[0])
        total = const(0, torch.int64 if digits else torch.int32)
        for digit in digits:
            total = call("mul", total, self.number(digit.size, torch.int64))
            total = call("add", total, cast(self.digit(digit), torch.int64))
        return total

    def reshape(self, index: Sequence[Digits], shape: Sequence[Size]) -> Index:
        """The index of the same element once the tensor has `shape`."""
        pending = list(merged([digit for digits in index for digit in digits]))
        major = next((dim for dim, size in enumerate(shape) if size != 1), None)
        result: list[Digits] = [()] * len(shape)
        for dim in reversed(range(len(shape))):
            if dim == major:
                result[dim] = tuple(pending)
                break
            taken = _take(pending, shape[dim])
            if taken is None:  # the radices do not nest, as from (2, 3) to (3, 2)
                total, digits = math.prod(shape[: dim + 1]), tuple(pending)
                pending = [Digit(self.of(digits), 1, total, total, digits)]
                taken = _take(pending, shape[dim])
                assert taken is not None
            pending, result[dim] = taken
        return tuple(result)


def _take(digits: list[Digit], size: Size) -> tuple[list[Digit], Digits] | None:
    """Split off the low digits that make up `size`."""
    high, low = list(digits), []
    while size != 1:
        if not high:
            return None
        digit = high.pop()
        if quotient(size, digit.size) is None:
            if quotient(digit.size, size) is None:
                return None
            rest, digit = digit.split(size)
            high.append(rest)
        low.append(digit)
        size = quotient(size, digit.size)
    return high, tuple(low[::-1])
