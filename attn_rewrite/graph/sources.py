"""Where each tensor in a graph gets its size from: an input, or the call in which it grew."""

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from attn_rewrite.graph import nodes
from attn_rewrite.internals import trees
from attn_rewrite.shapes.pairwise import has_grown


def sources_of_size(graph: Graph) -> dict[Node, Node]:
    """By node, the first tensor of about its size that it is computed from.

    For `~given_mask` that is the input. For `ones(n, n).tril() == 0` it is the call of `ones`.
    Where several operands are large, one that the graph has made counts before an input.
    """
    sources: dict[Node, Node] = {}
    entries: dict[Node, int] = {}
    for node in graph.nodes:
        entries[node] = _stored_entries(nodes.example(node))
        large = [x for x in node.all_input_nodes if not has_grown(entries[node], [entries[x]])]
        made = [sources[x] for x in large if is_made(sources[x])]
        sources[node] = next(iter(made or [sources[x] for x in large]), node)
    return sources


def is_made(source: Node) -> bool:
    """Whether the graph makes `source`, which is no input or constant then."""
    return source.op.startswith("call")


def _stored_entries(value: Any) -> int:
    """The entries of the largest tensor in `value`. Those that `expand` repeats count once."""
    tensors = [x for x in trees.tree_leaves(value) if isinstance(x, Tensor)]
    return max(map(nodes.stored_entries, tensors), default=0)
