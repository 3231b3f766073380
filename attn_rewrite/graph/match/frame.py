"""A site's axes, and laying tensors out along them."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from attn_rewrite.graph import nodes, views
from attn_rewrite.graph.index import FEATURE, Digit, Digits, Index, Positions, axes
from attn_rewrite.graph.match.contraction import Factor
from attn_rewrite.graph.match.moves import through
from attn_rewrite.graph.nodes import OpaqueError, Size, name, plain, quotient, same
from attn_rewrite.graph.site import Arrangement
from attn_rewrite.spec.expr import KEY, QUERY, Expr

Look = Callable[[Node], bool]


@dataclass(frozen=True)
class Frame:
    batch: Mapping[Expr, Size]
    queries: Size
    keys: Size

    def holds(self, digit: Digit) -> bool:
        """Whether `digit` is part of an axis itself, and not of a slice or a function of one."""
        extents = {**self.batch, QUERY: self.queries, KEY: self.keys, FEATURE: digit.extent}
        return extents.get(digit.base) == digit.extent

    def arrange(
        self, node: Node, index: Index, rows: Expr, width: Size, dtype: torch.dtype, may_look: Look
    ) -> tuple[Arrangement, list[Node]]:
        """Lay `node` out as [*batch, rows, width], and list the views that this reads through.

        Keys and values keep their shared heads: an expand behind them is left undone.
        """
        if not all(self.holds(digit) for digits in index for digit in digits):
            raise OpaqueError("is sliced or reordered on the way")
        node, index, skipped = self._before_expansion(node, index, dtype, may_look)
        digits = [digit for dimension in index for digit in dimension]
        extents = {**self.batch, rows: self.keys if rows is KEY else self.queries, FEATURE: width}
        if any(digit.base not in extents for digit in digits):
            raise OpaqueError("has a factor that varies with both query and key")
        order: list[int] = []
        spaced, repeated, merged = [], [], []
        for axis, extent in extents.items():
            own = _major_first([digit for digit in digits if digit.base is axis])
            order += map(digits.index, own)
            top, sizes = extent, []
            for digit in own:
                sizes += [(1, quotient(top, digit.stride * digit.size)), (digit.size, digit.size)]
                top = digit.stride
            if not (rows is KEY and axis in self.batch):  # there, the low digits form the group
                sizes.append((1, top))
            if any(full is None for _, full in sizes):
                raise OpaqueError("has sizes that do not provably divide")
            spaced += [held for held, _ in sizes]
            repeated += [full for _, full in sizes]
            merged.append(plain(math.prod(full for _, full in sizes)))
        split = tuple(digit.size for digit in digits)
        shapes = tuple(spaced), tuple(repeated), tuple(merged)
        return Arrangement(node, split, tuple(order), *shapes, dtype, axes(index)), skipped

    def _before_expansion(
        self, node: Node, index: Index, dtype: torch.dtype, may_look: Look
    ) -> tuple[Node, Index, list[Node]]:
        best, path = (node, index, 0), []
        while (name(node) in views.VIEWS or widens(node) == dtype) and may_look(node):
            try:
                if widens(node):
                    behind = node.all_input_nodes[0]
                else:
                    behind, index = through(node, index, Positions())
            except OpaqueError:
                break
            if not all(self.holds(digit) for digits in index for digit in digits):
                break
            path.append(node)
            if name(node) not in views.RESHAPES | views.PERMUTATIONS.keys():
                best = behind, index, len(path)
            node = behind
        return best[0], best[1], path[: best[2]]


def widens(node: Node) -> torch.dtype | None:
    """The half-precision type that `node` converts to float32, if that is what it does."""
    if name(node) != "to" or nodes.dtype(node) != torch.float32:
        return None
    source = nodes.dtype(node.all_input_nodes[0])
    return source if source in (torch.float16, torch.bfloat16) else None


def index_of(factor: Factor, digits: Mapping[Hashable, Digits]) -> Index:
    return tuple(() if size == 1 else digits[label] for label, size in factor.sizes.items())


def _major_first(digits: Sequence[Digit]) -> list[Digit]:
    def below(digit: Digit) -> int:
        others = (other for other in digits if not same(other.stride, digit.stride))
        return sum(quotient(digit.stride, other.stride) is not None for other in others)

    return sorted(digits, key=below, reverse=True)
