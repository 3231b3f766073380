"""The pass on an exported program, whose parameters and buffers are inputs of its graph."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node

from attn_rewrite.entry import module_calls
from attn_rewrite.internals import exports, trees


def graph_inputs(program: ExportedProgram, user_inputs: Sequence[Any]) -> list[Any]:
    """A value for each placeholder: the user's examples, stored tensors and effect tokens."""
    stored = program.state_dict | program.constants
    given = trees.tree_leaves(_in_exported_order(program, user_inputs))
    specs = program.graph_signature.input_specs
    if len(given) != (count := sum(spec.kind == InputKind.USER_INPUT for spec in specs)):
        raise ValueError(f"the program takes {count} inputs, and {len(given)} examples were given")
    inputs = []
    for spec in specs:
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(given.pop(0))
        elif spec.kind == InputKind.TOKEN:
            inputs.append(torch.empty(0))
        else:
            inputs.append(stored[str(spec.target)])
    return inputs


def fake_inputs(program: ExportedProgram) -> list[Any]:
    """The fake value of each placeholder, in a form that autograd may save."""
    fakes = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    return [x.clone() if isinstance(x, torch.Tensor) and x.is_inference() else x for x in fakes]


def _in_exported_order(program: ExportedProgram, user_inputs: Sequence[Any]) -> Sequence[Any]:
    """`user_inputs`, with a last dict of keyword arguments put in the program's order."""
    names = exports.keyword_names(program)
    last = user_inputs[-1] if user_inputs else None
    if names and isinstance(last, dict) and last.keys() == set(names):
        return [*user_inputs[:-1], *(last[name] for name in names)]
    return user_inputs


def with_graph(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    """`program` with another graph of the same inputs and results."""
    named = module_calls.unmark(program, module.graph)
    module_calls.place_in_modules(program, module.graph, named)
    _restore_placeholders(program.graph, module.graph)
    signature = copy.deepcopy(program.graph_signature)
    _name_results(signature, module.graph)
    module.recompile()
    return exports.updated(program, module, signature, module_calls.renamed_calls(program, named))


def _restore_placeholders(old: Graph, new: Graph) -> None:
    """Give `new`'s placeholders the names and the meta of `old`'s, which the signature uses."""
    originals = old.find_nodes(op="placeholder")
    names = {node.name for node in originals}
    for node in new.nodes:
        if node.name in names:
            node.name = f"{node.name}_rewritten"
    for before, after in zip(originals, new.find_nodes(op="placeholder"), strict=True):
        after.name, after.target, after.meta = before.name, before.target, dict(before.meta)


def _name_results(signature: ExportGraphSignature, graph: Graph) -> None:
    results: Any = graph.output_node().args[0]
    for spec, result in zip(signature.output_specs, results, strict=True):
        if isinstance(result, Node):
            spec.arg.name = result.name
