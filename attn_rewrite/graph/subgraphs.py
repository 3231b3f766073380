"""Moving a run of nodes into a graph of its own, and back."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from attn_rewrite.graph import nodes


def copied(module: GraphModule) -> GraphModule:
    """A module with `module`'s attributes, and a copy of its graph that is free to be edited."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    result = GraphModule(module, graph)
    result.meta = dict(module.meta)
    return result


def outline(
    module: GraphModule,
    members: Sequence[Node],
    target: Callable[..., Any],
    settings: Sequence[Any] = (),
    options: dict[str, Any] | None = None,
) -> tuple[Node, GraphModule]:
    """Replace consecutive nodes by `target(*settings, body, *inputs, **options)`.

    Returns that call, and the body that now holds the nodes.
    """
    graph, body, last = module.graph, Graph(), members[-1]
    inside = dict.fromkeys(members)
    read = (x for node in inside for x in node.all_input_nodes)
    inputs = list(dict.fromkeys(x for x in read if x not in inside))
    outputs = [node for node in inside if not inside.keys() >= node.users.keys()]
    copies = {x: body.placeholder(x.name) for x in inputs}
    for x in inputs:
        copies[x].meta = _value_of(x)
    for node in inside:
        copies[node] = body.node_copy(node, copies.__getitem__)
    body.output(tuple(copies[node] for node in outputs))

    name, outlined = f"body_from_{members[0].name}", GraphModule(module, body)
    while hasattr(module, name):
        name += "_"
    module.add_module(name, outlined)
    with graph.inserting_before(last.next):
        call = graph.call_function(target, (*settings, graph.get_attr(name), *inputs), options)
        call.meta["val"] = tuple(map(nodes.value, outputs))
        for n, node in enumerate(outputs):
            result = graph.call_function(operator.getitem, (call, n))
            result.meta = _value_of(node)
            node.replace_all_uses_with(result, lambda user: user not in inside)
    for node in reversed(inside):
        graph.erase_node(node)
    return call, outlined


def inline(call: Node, body: GraphModule, inputs: Sequence[Any]) -> list[Node]:
    """Undo `outline`: put `body`'s nodes in the place of `call`, and return them.

    `body` must read no attribute.
    """
    graph = call.graph
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(call):
        graph.graph_copy(body.graph, copies)
    results: Any = map_arg(body.graph.output_node().args[0], copies.__getitem__)
    for user in list(call.users):
        position: Any = user.args[1]
        user.replace_all_uses_with(results[position])
        graph.erase_node(user)
    graph.erase_node(call)
    return list(copies.values())[len(inputs) :]


def _value_of(node: Node) -> dict[str, Any]:
    return {"val": node.meta["val"]} if "val" in node.meta else {}
