"""The element of a table that is read at positions which other tensors hold."""

from typing import Any

import torch
from torch.fx import Node

from attn_rewrite.graph.axes import rule_of
from attn_rewrite.graph.index import Digit, Digits, Index, along, whole
from attn_rewrite.graph.match.lowerer import Lowerer
from attn_rewrite.graph.nodes import OpaqueError, Size, dtype, name, same, shape
from attn_rewrite.spec.algebra import call
from attn_rewrite.spec.expr import Expr


def _position(lower: Lowerer, x: Node, at: Index, length: Size, wraps: bool = False) -> Digits:
    """The position that `x` holds. With `wraps`, a negative one counts from the end."""
    if dtype(x) not in (torch.int64, torch.int32):
        raise OpaqueError("selects by a mask")
    found = lower.operand(x, at)
    if found.depends_on_scores:
        raise OpaqueError("picks elements by their scores")
    if found.op == "cast" and found.args[0].dtype == torch.int32:
        found = found.args[0]
    if wraps:
        wrapped = call("add", found, lower.positions.number(length, found.dtype))
        found = call("where", call("lt", found, 0), wrapped, found)
    return (Digit(found, 1, length, length),)  # even in a table of one entry, it may be wrong


def _embedding(lower: Lowerer, node: Node, index: Index, args: dict[str, Any]) -> Expr:
    if args["scale_grad_by_freq"] or args["sparse"]:
        raise OpaqueError("has a gradient of its own")
    rows = _position(lower, args["indices"], index[:-1], shape(args["weight"])[0])
    found = lower.load(args["weight"], (rows, index[-1]))
    if args["padding_idx"] < 0:
        return found
    padding = call("eq", lower.positions.of(rows), args["padding_idx"])
    return call("where", padding, call("detach", found), found)


def _index(lower: Lowerer, node: Node, index: Index, args: dict[str, Any]) -> Expr:
    if (rule := rule_of(node)) is None:
        raise OpaqueError("selects by a mask")
    at, sizes = list(along(rule.labels[0], index)), shape(args["self"])
    given = {dim: x for dim, x in enumerate(args["indices"]) if x is not None}
    for (dim, x), labels in zip(given.items(), rule.labels[1:], strict=True):
        at[dim] = _position(lower, x, along(labels, index), sizes[dim], wraps=True)
    return lower.load(args["self"], tuple(at))


def _along_a_dimension(lower: Lowerer, node: Node, index: Index, args: dict[str, Any]) -> Expr:
    sizes = shape(args["self"])
    if not sizes or args.get("sparse_grad"):
        raise OpaqueError("has a gradient of its own")
    at = [  # gather's result may be smaller than the table in every dimension
        digits if same(part, size) else whole(lower.positions.of(digits), size)
        for digits, part, size in zip(index, shape(node), sizes, strict=True)
    ]
    dim = args["dim"] % len(sizes)
    within = index if name(node) == "gather" else (index[dim],)
    at[dim] = _position(lower, args["index"], within, sizes[dim])
    return lower.load(args["self"], tuple(at))


LOOKUPS = {
    "embedding": _embedding,
    "index": _index,
    "gather": _along_a_dimension,
    "index_select": _along_a_dimension,
}
