"""Finding attention in calls that the pass cannot read, by their names and shapes alone."""

import math
from collections.abc import Collection
from functools import partial

import torch
from torch.fx import GraphModule, Node

from attn_rewrite.graph.nodes import example, example_sizes, reach
from attn_rewrite.graph.normalise.targets import all_nodes, is_product, softmaxes, target_name
from attn_rewrite.internals import dispatch
from attn_rewrite.shapes import pairwise


def attention_by_name(module: GraphModule) -> list[Node]:
    """The attention in a graph whose shapes cannot be read either, as with nested tensors."""

    def follows_product(node: Node) -> bool:
        return any(map(is_product, reach([node], lambda x: x.all_input_nodes)))

    return [x for x in softmaxes(module) if "attention" in target_name(x) or follows_product(x)]


def attention_by_shape(module: GraphModule) -> list[Node]:
    """The attention anywhere in `module`."""
    return _attention_among(all_nodes(module))


def attention_on_subclasses(module: GraphModule) -> list[Node]:
    """The attention on tensor subclasses, such as DTensors."""
    return _attention_among([x for x in module.graph.nodes if dispatch.is_subclass(example(x))])


def attention_in_nested_graphs(module: GraphModule) -> list[Node]:
    """The attention in transforms, custom functions and branches, whose product may be outside."""
    nested = [x for x in softmaxes(module) if x.graph is not module.graph and not _gives_classes(x)]
    return nested or _attention_among([x for x in all_nodes(module) if x.graph is not module.graph])


def _attention_among(calls: Collection[Node]) -> list[Node]:
    """The attention among `calls`.

    That is each softmax of a product, and each other long product of two batches.
    """
    found: list[Node] = []
    explained: set[Node] = set()
    for node in calls:
        if "softmax" in target_name(node) and isinstance(example(node), torch.Tensor):
            behind = reach([node], partial(_operands_as_large, node))
            if any(is_product(x) and not _pairing(x).may_be_logits for x in behind):
                found.append(node)
                explained.update(behind)
    for node in calls:
        if is_product(node) and node not in explained:
            pairing = _pairing(node)
            if pairing.is_product_of_batches and pairwise.IN_A_GRAPH.admit(pairing):
                found.append(node)
    return found


def _gives_classes(softmax: Node) -> bool:
    """Whether `softmax` is on a vector or an oblong matrix that no product of activations gives."""
    shape = _shape(softmax)
    is_oblong = len(shape) == 1 or (len(shape) == 2 and shape[0] != shape[1])
    behind = reach([softmax], partial(_operands_as_large, softmax))
    return is_oblong and not any(map(is_product, behind))


def _operands_as_large(scores: Node, node: Node) -> list[Node]:
    operands = [] if is_product(node) else node.all_input_nodes
    return [x for x in operands if pairwise.is_about_as_large(_shape(x), _shape(scores))]


def _pairing(product: Node) -> pairwise.Pairing:
    """The axes that meet in `product`, taken to be its last two."""
    *_, a, b = (1, 1), (1, 1), *filter(None, map(_shape, product.all_input_nodes))
    *_, queries, keys = shape = 1, 1, *_shape(product)
    has_table = any(isinstance(example(x), torch.nn.Parameter) for x in product.all_input_nodes)
    kind = pairwise.Kind.TABLE if has_table else pairwise.Kind.PRODUCT
    return pairwise.Pairing(kind, queries, keys, math.prod(shape), a[-1], (len(a), len(b)))


def _shape(node: Node) -> tuple[int, ...]:
    return example_sizes(getattr(example(node), "shape", ()))
