"""Following an index through an op that only moves elements, from its result to its input."""

from typing import Any

import sympy
from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.axes import rule_of
from attn_rewrite.graph.index import Digits, Index, Positions, along, whole
from attn_rewrite.graph.nodes import OpaqueError, Size, name, shape
from attn_rewrite.graph.views import EXPANDS, PERMUTATIONS, RESHAPES
from attn_rewrite.spec.algebra import call


def through(node: Node, index: Index, positions: Positions) -> tuple[Node, Index]:
    """The input of an op in VIEWS or PARTS, and where `index` falls in it."""
    op, args = name(node), nodes.arguments(node)
    x = args["self"]
    if nodes.dtype(x) != nodes.dtype(node):
        raise OpaqueError("reinterprets bits")
    if op in RESHAPES:
        return x, positions.reshape(index, shape(x))
    if op in EXPANDS or op in PERMUTATIONS:
        if (rule := rule_of(node)) is None:
            raise OpaqueError("changes its layout in place")
        return x, along(rule.labels[0], index)
    if op == "repeat":  # tiles: the input's position is the low digits
        pairs = zip(args["repeats"][::-1], shape(x)[::-1], index[::-1], strict=False)
        low = [positions.reshape([digits], (nodes.size(r), n))[1] for r, n, digits in pairs]
        return x, tuple(low[::-1])
    return x, _along_one_dimension(node, args, index, positions)


def _along_one_dimension(
    node: Node, args: dict[str, Any], index: Index, positions: Positions
) -> Index:
    op, sizes = name(node), shape(args["self"])
    dims = args["dims"] if op == "flip" else [args["dim"]]
    if len(dims) != 1 or dims[0] is None or any(map(nodes.is_tensor, list(args.values())[1:])):
        raise OpaqueError("moves elements irregularly")
    dim = dims[0] % len(sizes)
    length = sizes[dim]

    def strided(digits: Digits, start: Size, step: Size) -> Digits:
        position = positions.of(digits)
        position = call("mul", position, positions.number(step, position.dtype))
        return whole(call("add", position, positions.number(start, position.dtype)), length)

    if op == "select":
        return (*index[:dim], strided((), _start(args["index"], length), 0), *index[dim:])
    if op == "repeat_interleave":  # the input's position is the high digits
        digits = positions.reshape([index[dim]], (length, nodes.size(args["repeats"])))[0]
    elif op == "flip":
        digits = strided(index[dim], length - 1, -1)
    elif nodes.same(shape(node)[dim], length):
        digits = index[dim]
    else:
        step = nodes.size(args.get("step", 1))
        digits = strided(index[dim], _start(args["start"] or 0, length), step)
    return (*index[:dim], digits, *index[dim + 1 :])


def _start(argument: int | Node, length: Size) -> Size:
    start = sympy.sympify(nodes.size(argument))
    if start.is_nonnegative:
        return nodes.plain(start)
    if start.is_negative:
        return nodes.plain(sympy.Max(0, start + length))
    raise OpaqueError("starts at a position of unknown sign")
