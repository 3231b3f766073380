"""Putting PyTorch code into a graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from attn_rewrite.graph import nodes
from attn_rewrite.internals import dispatch, operators, symbolics, tracing


def splice(
    graph: Graph,
    function: Callable[..., Any],
    args: Sequence[Node],
    like: Node,
    mode: dispatch.FakeTensorMode,
) -> Any:
    """Trace `function(*args)` in at the insertion point, with `like`'s meta. Returns its nodes."""
    with operators.no_autocast():
        # Fresh tensors, because the tracer would merge two arguments that are one object.
        with mode:
            fakes = [
                x.detach() if isinstance(x, torch.Tensor) else x for x in map(nodes.value, args)
            ]
        traced = tracing.trace(function, fakes, mode).graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), args, strict=True))
    result = graph.graph_copy(traced, copies)
    outside = True  # of a block in which `function` turns autocast off
    for copy in list(copies.values())[len(args) :]:
        copy.meta.pop("nn_module_stack", None)
        copy.meta |= nodes.inherited(like)
        if copy.target is operators.enter_autocast or copy.target is operators.exit_autocast:
            outside = copy.target is operators.exit_autocast
        elif not outside:
            copy.meta[nodes.MODES] = nodes.modes(like)._replace(autocast=())
    return result


def substitute(node: Node, function: Callable[..., Any], mode: dispatch.FakeTensorMode) -> None:
    """Replace `node` by a trace of `function`, called with the same arguments."""
    inputs = node.all_input_nodes

    def call(*values: Any) -> Any:
        lookup = dict(zip(inputs, values, strict=True)).__getitem__
        return function(*map_arg(node.args, lookup), **map_arg(node.kwargs, lookup))

    with node.graph.inserting_before(node):
        node.replace_all_uses_with(splice(node.graph, call, inputs, node, mode))
    node.graph.erase_node(node)


def symbol_nodes(graph: Graph) -> dict[Any, Node]:
    """The first node to yield each symbolic size."""
    found: dict[Any, Node] = {}
    for node in graph.nodes:
        if isinstance(nodes.value(node), torch.SymInt) and getattr(
            nodes.size(node), "is_Symbol", False
        ):
            found.setdefault(nodes.size(node), node)
    return found


def free_symbols(sizes: Iterable[nodes.Size]) -> list[Any]:
    return sorted({s for size in sizes for s in getattr(size, "free_symbols", ())}, key=str)


def concrete(sizes: Iterable[nodes.Size], symbols: Mapping[Any, Any]) -> list[Any]:
    return [symbolics.evaluate(size, symbols) for size in sizes]
