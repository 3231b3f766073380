"""The pass on an exported program, whose parameters and buffers are inputs of its graph."""

import copy
from collections.abc import Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from attn_rewrite.internals import exports, trees


def graph_inputs(program: ExportedProgram, user_inputs: Sequence[Any]) -> list[Any]:
    stored, given = program.state_dict | program.constants, trees.tree_leaves(user_inputs)
    specs = program.graph_signature.input_specs
    if len(given) != (count := sum(spec.kind == InputKind.USER_INPUT for spec in specs)):
        raise ValueError(f"the program takes {count} inputs, and {len(given)} examples were given")
    return [
        given.pop(0) if x.kind == InputKind.USER_INPUT else stored[str(x.target)] for x in specs
    ]


def with_graph(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    """`program` with another graph of the same inputs and results."""
    signature = copy.deepcopy(program.graph_signature)
    old, new = (graph.find_nodes(op="placeholder") for graph in (program.graph, module.graph))
    names = {node.name for node in old}
    for node in module.graph.nodes:
        if node.name in names:
            node.name = f"{node.name}_rewritten"
        node.meta.setdefault("nn_module_stack", {})
        if node.op in ("placeholder", "output"):
            del node.meta["nn_module_stack"]
    for before, after in zip(old, new, strict=True):
        after.name, after.target, after.meta = before.name, before.target, dict(before.meta)
    results: Any = module.graph.output_node().args[0]
    for spec, result in zip(signature.output_specs, results, strict=True):
        if isinstance(result, Node):
            spec.arg.name = result.name
    module.recompile()
    return exports.updated(program, module, signature)
