"""Turning a rewritten graph into a function that costs the host little."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from attn_rewrite.graph import nodes, views
from attn_rewrite.kernels.keeping import snapshot
from attn_rewrite.kernels.ops import ATTENTION, body_for
from attn_rewrite.kernels.triton.prepass import BLOCK_MAP
from attn_rewrite.recording.inputs import private_copy
from attn_rewrite.recording.running import thread


def launcher(module: GraphModule) -> Callable[..., Tensor]:
    """`module` without its idle views, and with what the layers can share looked up."""
    graph = module.graph
    for node in list(graph.nodes):
        if _returns_its_input(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
        elif node.target is snapshot:  # there is no compiler to hide it from
            node.target = private_copy
        elif node.target is ATTENTION:  # the dispatcher would only hand the call back
            node.target = body_for(str(node.args[0]))
        elif node.target is BLOCK_MAP:
            node.target = _shared_block_map
    module.recompile()
    return module.forward


def _shared_block_map(*args: Any) -> Tensor:
    assert thread.call is not None
    return thread.call.run.keeper.block_map(*args)


def _returns_its_input(node: Node) -> bool:
    """Whether `node` changes nothing, whatever strides its input has."""
    op, source = nodes.name(node), node.args[0] if node.args else None
    if not (isinstance(source, Node) and nodes.is_tensor(source) and nodes.is_tensor(node)):
        return False
    if nodes.changes_in_place(node):
        return False
    before, after = nodes.value(source), nodes.value(node)
    if op == "permute":
        return list(views.permutation(node)) == list(range(after.dim()))
    if op == "reshape":
        return nodes.shape(node) == nodes.shape(source)
    if op == "to":
        arguments = nodes.arguments(node)
        copies = arguments["copy"] or arguments["memory_format"] not in (
            None,
            torch.preserve_format,
        )
        return not copies and (before.dtype, before.device) == (after.dtype, after.device)
    return op == "detach" and not after.is_floating_point() and not after.is_complex()
