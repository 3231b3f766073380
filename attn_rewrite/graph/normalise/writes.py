"""Respelling writes in place, so that the matcher may read the graph as if it were pure."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import WRITES, Effects, storages, written
from attn_rewrite.graph.normalise.scatter import scatter_partial_writes
from attn_rewrite.graph.splice import splice, substitute
from attn_rewrite.graph.views import RESHAPES
from attn_rewrite.internals import dispatch, operators, symbolics

Mode = dispatch.FakeTensorMode


def respell_writes(graph: Graph, mode: Mode) -> None:
    for node in list(graph.nodes):
        if (schema := operators.schema(node.target)) is None or not schema.is_mutable:
            continue
        if any(arg.is_write and arg.kwarg_only for arg in schema.arguments):
            _without_out(node, mode)
        elif nodes.name(node) == "index_put" and _fills_a_mask(node):
            substitute(node, _masked_fill, mode)
    scatter_partial_writes(graph, mode)
    _fence_overwritten(graph, mode)


def _without_out(node: Node, mode: Mode) -> None:
    """f(x, out=y) is y.copy_(f(x)), unless it resizes y."""
    out, op = node.kwargs.get("out"), getattr(torch.ops.aten, nodes.name(node), None)
    product = nodes.name(node) in ("matmul", "bmm", "mm", "baddbmm", "softmax", "add", "mul", "div")
    if op and product and isinstance(out, Node) and nodes.shape(out) == nodes.shape(node):
        substitute(node, lambda *args, out, **kwargs: out.copy_(op(*args, **kwargs)), mode)
    else:
        node.meta |= {nodes.OPAQUE: True, WRITES: set().union(*map(storages, written(node)))}


def _fills_a_mask(node: Node) -> bool:
    """x[:, mask] = number"""
    args = nodes.arguments(node)
    *whole, mask = args["indices"]
    by_mask = mask is not None and not any(whole) and nodes.dtype(mask) == torch.bool
    return by_mask and not nodes.shape(args["values"]) and not args["accumulate"]


def _masked_fill(x: Tensor, indices: list[Any], value: Tensor, *_: Any) -> Tensor:
    mask = indices[-1].to(x.device)
    trailing = x.dim() - (len(indices) - 1) - mask.dim()
    return x.masked_fill_(mask[(..., *[None] * trailing)], value)


def _fence_overwritten(graph: Graph, mode: Mode) -> None:
    """Redirect each read of a tensor that has changed since its node made it.

    After a write to the whole tensor, the reader takes that write's result. After any other, it
    takes an opaque alias, which the matcher can only load.
    """
    effects = Effects(graph)
    fences: dict[object, Node] = {}  # shared, as a softmax by hand must read one tensor twice
    for user in effects.nodes[:-1] if effects.writes else ():
        for arg in filter(nodes.is_tensor, user.all_input_nodes):
            if (write := effects.last_write(arg, user)) is None:
                continue
            key = arg, write, nodes.modes(user)
            if key not in fences:
                with graph.inserting_before(user):
                    fences[key] = _fence(arg, write, user, mode)
            user.replace_input_with(arg, fences[key])


def _fence(x: Node, write: Node, user: Node, mode: Mode) -> Node:
    if _covers(write, x):
        return splice(x.graph, lambda y, like: y.view_as(like), [write, x], user, mode)
    alias = x.graph.call_function(torch.ops.aten.alias.default, (x,))
    alias.meta = nodes.inherited(user) | {"val": nodes.value(x), nodes.OPAQUE: True}
    return alias


def _covers(write: Node, x: Node) -> bool:
    """Whether `write` returns `x` reshaped, and autograd knows that."""

    def origin(node: Node) -> Node:
        behind = node.all_input_nodes[:1]
        same_size = nodes.name(node) == "slice" and nodes.shape(node) == nodes.shape(behind[0])
        reshaped = same_size or nodes.name(node) in RESHAPES - {"clone", "contiguous"}
        follows = nodes.name(node) and (reshaped or written(node) == behind != [])
        return origin(behind[0]) if follows and nodes.modes(node) == nodes.modes(x) else node

    if not (nodes.name(write) and nodes.is_tensor(write) and nodes.dtype(write) == nodes.dtype(x)):
        return False
    contiguous = all(symbolics.is_contiguous(nodes.value(y)) for y in (write, x))
    return contiguous and write is not origin(write) is origin(x)
