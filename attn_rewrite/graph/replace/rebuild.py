"""Building the rewritten graph. The normalised one is left as it is."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import Effects
from attn_rewrite.graph.normalise.trace import Region
from attn_rewrite.graph.replace.fusion import Fusion, symbols_of
from attn_rewrite.graph.replace.layout import wanted_order
from attn_rewrite.graph.splice import splice, symbol_nodes
from attn_rewrite.internals import dispatch, operators, tracing


def replace(
    module: GraphModule, fusions: Sequence[Fusion], mode: dispatch.FakeTensorMode
) -> GraphModule:
    symbols = symbol_nodes(module.graph)
    fused = {fusion.site.output: fusion for fusion in fusions}
    inputs = {
        output: [*fusion.site.inputs, *(symbols[s] for s in symbols_of(fusion.site))]
        for output, fusion in fused.items()
    }
    effects = Effects(module.graph)
    live = effects.live(inputs)
    graph = Graph()
    graph.set_codegen(tracing.codegen(module.graph))
    copies: dict[Node, Node] = {}
    for node in filter(live.__contains__, module.graph.nodes):
        if node in fused:
            args = [copies[x] for x in inputs[node]]
            copies[node] = splice(graph, _positional(fused[node], effects), args, node, mode)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            tracing.copy_source(node, copies[node])
    result = GraphModule(module, graph)
    for region, members in itertools.groupby(list(graph.nodes), _region):
        if region is not None:
            _wrap(result, region, list(members))
    for node in graph.nodes:
        _forget(node)
    tracing.copy_sources(module, result)
    result.recompile()
    return result


def _positional(fusion: Fusion, effects: Effects) -> Any:
    fusion = dataclasses.replace(fusion, order=wanted_order(fusion.site.output, effects))
    tensors, symbols = fusion.site.inputs, symbols_of(fusion.site)

    def call(*args: Any) -> Any:
        values = dict(zip([*tensors, *symbols], args, strict=True))
        sizes = {symbol: values[symbol] for symbol in symbols}
        if fusion.site.output not in effects.needs_grad:
            return fusion(values, sizes)
        # Backward keeps the op's inputs and its result, which the original was free to overwrite.
        values |= {x: values[x].clone() for x in tensors if effects.is_written(x)}
        out = fusion(values, sizes)
        if effects.is_returned(fusion.site.output):
            return out.neg().neg()  # a copy that Inductor does not optimise away
        return out.clone() if effects.is_written(fusion.site.output) else out

    return call


def _region(node: Node) -> Region | None:
    return node.meta.get(nodes.CHECKPOINT)


def _wrap(module: GraphModule, region: Region, members: list[Node]) -> None:
    """Put consecutive nodes back into their activation checkpoint."""
    graph, body, inside = module.graph, Graph(), set(members)
    inputs = list(
        dict.fromkeys(x for node in members for x in node.all_input_nodes if x not in inside)
    )
    outputs = [node for node in members if not inside.issuperset(node.users)]
    copies = {x: body.placeholder(x.name) for x in inputs}
    for node in members:
        copies[node] = _forget(body.node_copy(node, copies.__getitem__))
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


def _forget(node: Node) -> Node:
    """Drop the matcher's notes, which the compiler could not serialise."""
    node.meta = {key: x for key, x in node.meta.items() if not key.startswith("attn_rewrite.")}
    return node
