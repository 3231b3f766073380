"""Putting PyTorch code into a graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from attn_rewrite.graph import nodes
from attn_rewrite.internals import dispatch, operators, symbolics, tracing, trees

_ATTACHED = "attn_rewrite.attached"  # in a node's meta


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


def respelled(
    node: Node,
    swaps: Mapping[Node, Node],
    mode: dispatch.FakeTensorMode,
    function: Callable[..., Any] | None = None,
    *first: Node,
) -> Any:
    """Trace `node`'s call in again, with some inputs swapped, or with `function(*first, ...)`."""
    inputs, target = node.all_input_nodes, function or node.target
    assert callable(target)

    def call(*values: Any) -> Any:
        lookup = dict(zip(inputs, values[len(first) :], strict=True)).__getitem__
        args, kwargs = map_arg((node.args, node.kwargs), lookup)
        return target(*values[: len(first)], *args, **kwargs)

    return splice(node.graph, call, [*first, *(swaps.get(x, x) for x in inputs)], node, mode)


def substitute(node: Node, function: Callable[..., Any], mode: dispatch.FakeTensorMode) -> None:
    """Replace `node` by a trace of `function`, called with the same arguments."""
    with node.graph.inserting_before(node):
        node.replace_all_uses_with(respelled(node, {}, mode, function))
    node.graph.erase_node(node)


def attached(owner: Node, near: Node, kind: object, make: Callable[..., Any], *args: Node) -> Node:
    """A node for the tensor `make(*args)`, put just before `near`, once for each owner and kind."""
    made = owner.meta.setdefault(_ATTACHED, {})
    if (near, kind) not in made:
        mode = trees.tree_leaves(nodes.value(near))[0].fake_mode
        with owner.graph.inserting_before(near):
            made[near, kind] = splice(owner.graph, make, args, near, mode)
    return made[near, kind]


def symbol_nodes(graph: Graph) -> dict[Any, Node]:
    """The first node to yield each symbolic size."""
    found: dict[Any, Node] = {}
    for node in graph.nodes:
        if isinstance(nodes.value(node), torch.SymInt):
            # A site keeps the symbols that it was matched with, even one that is fixed later.
            for size in nodes.size(node), symbolics.as_traced(nodes.value(node)):
                if getattr(size, "is_Symbol", False):
                    found.setdefault(size, node)
    return found


def fake_symbols(graph: Graph) -> dict[Any, Any]:
    return {symbol: nodes.value(node) for symbol, node in symbol_nodes(graph).items()}


def input_symbols(graph: Graph) -> dict[Any, Node]:
    """Those of `symbol_nodes` that the graph starts with: inputs, and the sizes of inputs."""
    leading = takewhile(lambda x: x.op == "placeholder" or nodes.name(x) == "sym_size", graph.nodes)
    first = set(leading)
    return {symbol: node for symbol, node in symbol_nodes(graph).items() if node in first}


def free_symbols(sizes: Iterable[nodes.Size]) -> list[Any]:
    return sorted({s for size in sizes for s in getattr(size, "free_symbols", ())}, key=str)


def concrete(sizes: Iterable[nodes.Size], symbols: Mapping[Any, Any]) -> list[Any]:
    return [symbolics.evaluate(size, symbols) for size in sizes]
