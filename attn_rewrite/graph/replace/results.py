"""Keeping deferred results out of a compiler's sight, which would compute them."""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from attn_rewrite.deferred.results import defer

Compiler = Callable[[GraphModule], Callable[..., Any]]


def compiled_around_deferred(module: GraphModule, compiler: Compiler) -> Callable[..., Any]:
    """The compiled part returns what the `defer` calls take, and they are made after it."""
    graph, output = module.graph, module.graph.output_node()
    if not (calls := graph.find_nodes(op="call_function", target=defer)):
        return compiler(module)
    results, arguments = output.args[0], {node: node.args for node in calls}
    taken = (x for node in (output, *calls) for x in node.all_input_nodes if x not in arguments)
    computed = tuple(dict.fromkeys(taken))
    output.args = (computed,)
    for node in calls:
        graph.erase_node(node)
    module.recompile()
    compiled = compiler(module)

    def call(*inputs: Any) -> Any:
        values: dict[Node, Any] = dict(zip(computed, compiled(*inputs), strict=True))
        for node, args in arguments.items():
            values[node] = defer(*map_arg(args, values.__getitem__))
        return map_arg(results, values.__getitem__)

    return call
