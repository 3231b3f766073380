"""Giving the graph back the nesting that normalising changed.

Checkpoints and an exported program's mode blocks were traced in line, and become calls again.
Function transforms were made calls, and go back in line.
"""

import itertools
from typing import Any

from torch.fx import GraphModule, Node

from attn_rewrite.graph import nodes, subgraphs
from attn_rewrite.graph.normalise.scopes import begin_scope, end_scope
from attn_rewrite.graph.normalise.trace import Checkpoint
from attn_rewrite.graph.normalise.transforms import function_transform
from attn_rewrite.internals import exports, operators


def restore_nesting(module: GraphModule) -> None:
    """Restore all three, and drop the matcher's notes, which a compiler could not serialise."""
    _inline_transforms(module)
    bodies = [*_wrap_checkpoints(module), *_wrap_scopes(module)]
    for part in (module, *bodies):
        for node in part.graph.nodes:
            node.meta = {k: x for k, x in node.meta.items() if not k.startswith("attn_rewrite.")}


def _inline_transforms(module: GraphModule) -> None:
    for call in module.graph.find_nodes(op="call_function", target=function_transform):
        attribute, *inputs = call.args
        body, inherited = module.get_submodule(attribute.target), nodes.inherited(call)
        assert isinstance(body, GraphModule)
        for node in subgraphs.inline(call, body, inputs):
            node.meta = inherited | node.meta
        module.graph.erase_node(attribute)
        module.delete_submodule(attribute.target)


def _wrap_checkpoints(module: GraphModule) -> list[GraphModule]:
    """Put consecutive nodes back into their activation checkpoint. Returns the new bodies."""
    bodies = []
    for region, members in itertools.groupby(list(module.graph.nodes), _checkpoint_of):
        if region is not None:
            op = operators.checkpoint_op()
            _, body = subgraphs.outline(module, list(members), op, options=region.options)
            body.meta = dict(region.body.meta)
            bodies.append(body)
    return bodies


def _checkpoint_of(node: Node) -> Checkpoint | None:
    return node.meta.get(nodes.CHECKPOINT)


def _wrap_scopes(module: GraphModule) -> list[GraphModule]:
    """Nest what lies between each pair of marks, innermost first. Returns the new bodies."""
    graph, bodies, open_marks = module.graph, [], []
    for node in list(graph.nodes):
        if node.target is begin_scope:
            open_marks.append(node)
        elif node.target is end_scope:
            begin = open_marks.pop()
            if members := [x for x in graph.nodes if begin < x < node]:
                bodies.append(_wrap_scope(module, begin, members))
            graph.erase_node(begin)
            graph.erase_node(node)
    return bodies


def _wrap_scope(module: GraphModule, begin: Node, members: list[Node]) -> GraphModule:
    settings: Any
    kind, *settings = begin.args
    call, body = subgraphs.outline(module, members, exports.SCOPES[str(kind)].op, settings)
    for node in (call.all_input_nodes[0], call, *call.users):  # the body, the call, its results
        node.meta |= nodes.inherited(begin)
    return body
