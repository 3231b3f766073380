"""Activation checkpoints, which were traced in line, as calls again."""

import itertools
import operator

from torch.fx import Graph, GraphModule, Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.normalise.trace import Checkpoint
from attn_rewrite.internals import operators


def restore_checkpoints(module: GraphModule) -> None:
    for region, members in itertools.groupby(list(module.graph.nodes), _region):
        if region is not None:
            _wrap(module, region, list(members))


def _region(node: Node) -> Checkpoint | None:
    return node.meta.get(nodes.CHECKPOINT)


def _wrap(module: GraphModule, region: Checkpoint, members: list[Node]) -> None:
    """Put consecutive nodes back into their activation checkpoint."""
    graph, body, inside = module.graph, Graph(), set(members)
    inputs = list(
        dict.fromkeys(x for node in members for x in node.all_input_nodes if x not in inside)
    )
    outputs = [node for node in members if not inside.issuperset(node.users)]
    copies = {x: body.placeholder(x.name) for x in inputs}
    for node in members:
        copies[node] = forget(body.node_copy(node, copies.__getitem__))
    body.output(tuple(copies[node] for node in outputs))

    name = f"checkpoint_{members[0].name}"
    module.add_module(name, GraphModule(module, body))
    module.get_submodule(name).meta = dict(region.body.meta)  # type: ignore[assignment]
    with graph.inserting_before(members[0]):
        args = graph.get_attr(name), *inputs
        call = graph.call_function(operators.checkpoint_op(), args, region.options)
        for n, node in enumerate(outputs):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (call, n)))
    for node in reversed(members):
        graph.erase_node(node)


def forget(node: Node) -> Node:
    """Drop the matcher's notes, which the compiler could not serialise."""
    node.meta = {key: x for key, x in node.meta.items() if not key.startswith("attn_rewrite.")}
    return node
