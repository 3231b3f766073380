"""Pairwise tensors that a graph makes, though they begin at no meeting of two activations."""

from collections.abc import Iterator, Mapping

import torch
from torch.fx import Graph, Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.axes import einsum_of
from attn_rewrite.graph.nodes import name
from attn_rewrite.graph.site import Refusal
from attn_rewrite.graph.sources import is_made
from attn_rewrite.shapes import pairwise, products


def leftovers(
    unexplained: set[Node], sources: Mapping[Node, Node], reported: set[Node]
) -> Iterator[Refusal]:
    """A refusal for each large triangle and each softmax over a square, among these live nodes.

    There is one for each source, and none for the sources that are `reported` already.
    """
    reported = set(reported)
    for node in sorted(unexplained):
        if name(node) in pairwise.TRIANGLES and _ends_in_large_mask(node):
            tensor, code, what = node, "stays-quadratic", "a triangle"
        elif _normalises_a_square(node):
            tensor, code, what = node.all_input_nodes[0], "not-row-wise", "the scores"
        else:
            continue
        source = sources[tensor]
        if is_made(source) and source not in reported:
            reported.add(source)
            reason = f"{nodes.described(source)} makes {what} with an entry for each query and key"
            yield Refusal(tensor, code, reason, [tensor])


def masks_for_pytorch(graph: Graph) -> dict[Node, Node]:
    """By the call of `scaled_dot_product_attention`, each mask that is stored for every pair."""
    masks = {}
    for call in graph.nodes:
        if name(call) == "scaled_dot_product_attention":
            mask = nodes.arguments(call)["attn_mask"]
            if mask is not None and _ends_in_large_mask(mask):
                is_repeated = 0 in nodes.example_sizes(nodes.value(mask).stride()[-2:])
                if not is_repeated or nodes.dtype(mask) == torch.bool:  # which becomes floats
                    masks[call] = mask
    return masks


def _ends_in_large_mask(node: Node) -> bool:
    shape = nodes.value(node).shape
    return pairwise.has_two_long_axes(shape[-2:]) and pairwise.is_large_mask(shape)


def _normalises_a_square(node: Node) -> bool:
    if name(node) not in pairwise.NORMALISERS:
        return False
    scores = node.all_input_nodes[0]
    shape, dim = nodes.example_shape(scores), nodes.arguments(node).get("dim", 1)
    return pairwise.is_softmax_over_a_square(shape, dim) and not _are_logits(scores)


def _are_logits(scores: Node) -> bool:
    """Whether a layer has made the last axis of `scores`, which is then square by chance."""
    shape = nodes.example_shape(scores)

    def operands_as_large(node: Node) -> list[Node]:
        if name(node) in products.PRODUCTS:
            return []
        tensors = filter(nodes.is_tensor, node.all_input_nodes)
        return [x for x in tensors if pairwise.is_about_as_large(nodes.example_shape(x), shape)]

    return any(_is_layer(x, shape[-1]) for x in nodes.reach([scores], operands_as_large))


def _is_layer(node: Node, width: int) -> bool:
    """Whether `node` is a product with a matrix, and has a last axis of this `width`."""
    if (product := einsum_of(node)) is None or nodes.example_shape(node)[-1:] != (width,):
        return False
    return any(len(labels) == 2 for _, labels in product[0][-1:])
