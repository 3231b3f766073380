"""The pass on an FX graph."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from attn_rewrite.graph import nodes
from attn_rewrite.internals import operators
from attn_rewrite.options import Options
from attn_rewrite.report.report import Report
from attn_rewrite.rewriting import Rewriting


def rewrite(
    graph_module: GraphModule, example_inputs: Sequence[Any], **options: Any
) -> tuple[GraphModule, Report]:
    """Fuse the attention in an FX graph. Takes the backend's options as keywords.

    Returns a new graph, or the given one if nothing was fused, and a report. The new graph shares
    the old one's parameters, and is specialised to the examples' shapes, which it checks.
    """
    rewriting = Rewriting(graph_module, example_inputs, Options.parse(options))
    rewriting.try_on(example_inputs)
    result = rewriting.result()
    rewriting.announce()
    if result is not graph_module:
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
