"""One pre-pass over a stored mask for all the layers that read it."""

from collections.abc import Hashable
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import Effects, storages
from attn_rewrite.kernels.triton.prepass import BLOCK_MAP


def share_block_maps(graph: Graph) -> None:
    if len(calls := graph.find_nodes(op="call_function", target=BLOCK_MAP)) < 2:
        return
    effects, first = Effects(graph), dict[Hashable, Node]()
    for node in sorted(calls):
        if not any(map(effects.is_written, node.all_input_nodes)):
            key = map_arg(node.args, contents), node.meta.get(nodes.CHECKPOINT)
            if first.setdefault(key, node) is not node:
                node.replace_all_uses_with(first[key])
                graph.erase_node(node)


def contents(x: Node) -> Any:
    """The same for nodes that show the same part of one tensor, or the same size."""
    if not nodes.is_tensor(x):
        return nodes.size(x)
    fake = nodes.value(x)
    layout = map(nodes.size, (fake.storage_offset(), *fake.stride()))
    return *storages(x), fake.dtype, nodes.shape(x), *layout
