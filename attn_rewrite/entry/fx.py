"""The pass on an FX graph or an exported program."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from attn_rewrite.entry import exported, module_calls
from attn_rewrite.graph import nodes
from attn_rewrite.internals import operators
from attn_rewrite.options import Options
from attn_rewrite.report.report import Report
from attn_rewrite.rewriting import Rewriting

Rewritable = TypeVar("Rewritable", GraphModule, ExportedProgram)


def rewrite(
    graph: Rewritable, example_inputs: Sequence[Any], **options: Any
) -> tuple[Rewritable, Report]:
    """Fuse the attention in an FX graph or an exported program. Takes the backend's options.

    Returns a new one, or the given one if nothing was fused, and a report. The new one shares the
    old one's parameters. A graph is specialised to the examples' shapes, which it checks. A program
    keeps its dynamic shapes, and chooses its kernels where it runs.
    """
    parsed = Options.parse(options)
    if isinstance(graph, ExportedProgram):
        module, inputs = module_calls.marked(graph), exported.graph_inputs(graph, example_inputs)
        with torch.inference_mode(False), torch.enable_grad():  # a program may train later
            rewriting = Rewriting(module, exported.fake_inputs(graph), parsed, defers=False)
    elif isinstance(graph, GraphModule):
        module, inputs = graph, list(example_inputs)
        rewriting = Rewriting(module, inputs, parsed)
    else:
        raise TypeError(
            f"rewrite takes an FX graph or an exported program, not a {type(graph).__name__}."
            " Call attn_rewrite.fuse(model), or pass torch.export.export(model, inputs)"
        )
    rewriting.try_on(inputs)
    result = rewriting.result(portable=module is not graph)
    rewriting.announce()
    if not rewriting.candidates:
        return graph, rewriting.report
    if isinstance(graph, ExportedProgram):
        return cast(Any, exported.with_graph(graph, result)), rewriting.report
    _assert_shapes(result)
    return result, rewriting.report


def _assert_shapes(module: GraphModule) -> None:
    graph = module.graph
    start = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(start):
        for node in filter(nodes.is_tensor, graph.find_nodes(op="placeholder")):
            if all(isinstance(size, int) for size in nodes.shape(node)):
                graph.call_function(
                    operators.assert_metadata, (node, nodes.shape(node), None, nodes.dtype(node))
                )
    module.recompile()
