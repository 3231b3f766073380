"""Running a site's original nodes, whole or for a few query rows.

Whole, each node is simply called, which owes nothing to the matcher or to any rule of ours. For a
window of rows, the table of axis rules says which part of each operand a node needs, so only that
part of each intermediate exists.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Interpreter, Node
from torch.fx.node import map_arg

from attn_rewrite.graph import nodes, views
from attn_rewrite.graph.axes import Rule, fake_of, rule_of, shape_of
from attn_rewrite.graph.match.lookups import LOOKUPS
from attn_rewrite.graph.nodes import is_tensor, name
from attn_rewrite.graph.splice import concrete
from attn_rewrite.internals import operators, trees
from attn_rewrite.kernels.chunked.narrowing import Box, cut, narrowed, sizes
from attn_rewrite.kernels.chunked.program import Operand
from attn_rewrite.shapes.products import OF_ACTIVATIONS

Edits = Mapping[Node, Callable[[Tensor, Box], Tensor]]  # each changes that part of a node's value
MOST_PIECES = 4096  # that one box is cut into


class Window(NamedTuple):
    """A run of positions along `dim`."""

    dim: int
    start: int
    length: int

    def of(self, x: Tensor) -> Tensor:
        return x.narrow(self.dim, self.start, self.length)


class TooLargeError(Exception):
    """The part of a node that is needed has more entries than the limit."""


class Replay:
    """Dropout is left out. With `exact`, everything from the products on runs in float64."""

    def __init__(
        self,
        values: Mapping[Node, Any],
        symbols: Mapping[Any, int],
        limit: float = math.inf,
        exact: bool = False,
        edits: Edits | None = None,
    ) -> None:
        self.values, self.symbols, self.limit, self.exact = values, symbols, limit, exact
        self.edits = edits or {}
        self._done: dict[tuple[Node, Box], Any] = {}

    def __call__(self, node: Node, window: Window | None = None) -> Any:
        """The value of `node`, or the part of it in `window`."""
        box = list(self._all_of(node))
        if window is not None:
            box[window.dim] = range(window.start, window.start + window.length)
        return self.part(node, tuple(box))

    def part(self, node: Node, box: Box) -> Any:
        """The part `box` of the value of `node`. Further runs in it narrow what `node` reduces."""
        everything = self._all_of(node)
        if node in self.values:
            return cut(self.values[node], box, everything)
        if (node, box) not in self._done:
            if name(node) == "dropout":
                x = self.part(node.all_input_nodes[0], box)
            elif box == everything:
                x = self._whole(node)
            elif rule := rule_of(node):
                x = self._by_rule(node, rule, box)
            else:
                return cut(self(node), box, everything)
            self._done[node, box] = self.edits[node](x, box) if node in self.edits else x
        return self._done[node, box]

    def _shape(self, node: Node) -> list[int]:
        return concrete(shape_of(node), self.symbols)

    def _all_of(self, node: Node) -> Box:
        return tuple(map(range, self._shape(node)))

    def _check_size(self, node: Node, box: Box) -> None:
        is_free = name(node) in views.EXPANDS or not is_tensor(node)
        if not is_free and _entries(box) > self.limit:
            raise TooLargeError(nodes.described(node))

    def _whole(self, node: Node) -> Any:
        """Call `node` as the graph would, but write to no argument."""
        if node.op == "get_attr":
            assert node.graph.owning_module is not None
            return Interpreter(node.graph.owning_module).fetch_attr(str(node.target))
        self._check_size(node, self._all_of(node))
        if operators.schema(node.target) is None:
            return node.target(*map_arg(node.args, self), **map_arg(node.kwargs, self))  # type: ignore[operator]
        args = dict(map_arg(nodes.arguments(node), self))
        if nodes.changes_in_place(node) and name(node) != "detach":
            first = next(iter(args))
            args[first] = args[first].clone()
        if self.exact and _starts_or_meets_float64(node, args):
            args = _in_float64(node, args)
        with _modes_of(node):
            return operators.call_by_name(node.target, args)

    def _by_rule(self, node: Node, rule: Rule, box: Box) -> Any:
        """Compute `box` of `node` from the parts of its operands that `rule` names."""
        fake, places = fake_of(node), itertools.count()
        assert fake is not None

        def argument(x: Node) -> Any:
            return self(x) if fake_of(x) is None else Operand(next(places))

        args, dtype = dict(map_arg(rule.args, argument)), fake.dtype
        shape, shapes = self._shape(node), [self._shape(x) for x in rule.operands]
        part = narrowed(rule.step(shape, dtype, args), box, shapes)
        if rule.kind == "reshape" and (pieces := _pieces(box, part.needs[0])):
            dim, boxes = pieces
            return torch.cat([self._by_rule(node, rule, piece) for piece in boxes], dim)
        rank = len(shape)
        self._check_size(node, part.box[:rank])
        operands = [
            None if need is None else self.part(x, need)
            for x, need in zip(rule.operands, part.needs, strict=True)
        ]
        if self.exact and _starts_or_meets_float64(node, operands):
            operands, args, dtype = _in_float64(node, (operands, args, dtype))
            part = narrowed(rule.step(shape, dtype, args), box, shapes)
        with _modes_of(node):
            return cut(part.compute(operands, fake.device), box[:rank], part.box[:rank])


def _entries(box: Box) -> int:
    return math.prod(sizes(box))


def _pieces(box: Box, need: Box | None) -> tuple[int, list[Box]] | None:
    """The outermost dimension to cut `box` along, and its pieces, if those need far less.

    A few rows of every head lie far apart once heads and rows share a dimension, so one box around
    them all would be nearly everything.
    """
    dim = next((d for d, run in enumerate(box) if len(run) > 1), None)
    if dim is None or need is None or _entries(need) <= 4 * _entries(box):
        return None
    if len(box[dim]) > MOST_PIECES:
        return None
    return dim, [(*box[:dim], range(n, n + 1), *box[dim + 1 :]) for n in box[dim]]


def _modes_of(node: Node) -> Any:
    """A context with the node's autocast, and with gradients only where both sides want them."""
    modes = nodes.modes(node)
    return modes._replace(grad=modes.grad and torch.is_grad_enabled()).entered()


def _starts_or_meets_float64(node: Node, arguments: Any) -> bool:
    """Products start float64, and whatever takes one in stays there.

    So does a learned table, whose gradient is a long sum.
    """
    tensors = [x for x in trees.tree_leaves(arguments) if isinstance(x, Tensor)]
    is_learned = name(node) in LOOKUPS and tensors[0].requires_grad
    return _starts_float64(node) or is_learned or any(x.dtype == torch.float64 for x in tensors)


def _starts_float64(node: Node) -> bool:
    return name(node) in OF_ACTIVATIONS or name(node) in ("exp", "softmax")


def _in_float64(node: Node, arguments: Any) -> Any:
    """`arguments`, with every float tensor and type widened. Autocast's rounding comes first."""

    def wide(x: Any) -> Any:
        if isinstance(x, Tensor) and x.is_floating_point():
            is_rounded = _starts_float64(node) and x.dtype != torch.float64
            return (x.to(nodes.dtype(node)) if is_rounded else x).double()
        return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x

    return trees.tree_map(wide, arguments)
