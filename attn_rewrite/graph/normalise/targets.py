"""Telling the calls in a Dynamo graph apart."""

import math
from collections.abc import Collection
from functools import partial

import torch
from torch.fx import GraphModule, Node

from attn_rewrite.graph.nodes import RECORDED, example, example_sizes, reach
from attn_rewrite.internals import dispatch, operators
from attn_rewrite.shapes import pairwise, products

_LIBRARIES = frozenset(
    {"_operator", "math", "torch.functional", "torch.nn.functional", "torch._tensor"}
    | {"torch._C._nn", "torch._C._linalg", "torch._C._special", "einops.einops"}
)
_AUTOGRAD = frozenset({"requires_grad_", "retain_grad", "register_hook", "backward", "grad"})
_LAYERS = products.LAYERS | {"embedding", "conv1d", "conv2d"}
_ATTENTION = ("softmax", "softmin", "logsumexp", "attention", "transformer_encoder")


def target_name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)) if node.op.startswith("call") else ""


def is_tensor_code(node: Node) -> bool:
    """Whether the ATen calls that `node` makes are all there is to it.

    Not so for a custom autograd function, whose backward a trace would lose, nor for hooks,
    switches of mode and anything unknown.
    """
    name, module = target_name(node), getattr(node.target, "__module__", None)
    if node.op == "call_module" or RECORDED in node.meta:
        return True
    if node.op == "call_method" or getattr(node.target, "__objclass__", None) in torch.Tensor.mro():
        return name not in _AUTOGRAD
    if node.target is getattr:
        return node.args[1] not in _AUTOGRAD
    if module == "torch":
        constructs = name in ("tensor", "as_tensor", "asarray", "Size") or name.startswith("sym_")
        return constructs or hasattr(torch.ops.aten, name)
    return module in _LIBRARIES or operators.is_aten(node.target)


def softmaxes(module: GraphModule) -> list[Node]:
    """The calls that may hold a softmax, in nested graphs too."""
    calls = [(node, target_name(node)) for node in _nodes(module)]
    sums = any(name.startswith("sum") for _, name in calls)
    return [
        node
        for node, name in calls
        if node.op == "call_module"
        or any(word in name for word in _ATTENTION)
        or (sums and name.split(".")[0] in ("exp", "exp_"))
    ]


def births(module: GraphModule) -> list[Node]:
    """The calls in which two long axes may meet. Only a graph from Dynamo shows its shapes."""

    def entries(x: torch.Tensor) -> int:
        return math.prod(example_sizes(x.shape))

    def grows(node: Node) -> bool:
        if not isinstance(result := node.meta.get("example_value"), torch.Tensor):
            return RECORDED in node.meta or (result is None and _is_product(node))
        values = (x.meta.get("example_value") for x in node.all_input_nodes)
        operands = [x for x in values if isinstance(x, torch.Tensor)]
        is_square = result.ndim == 2 and len({*example_sizes(result.shape)}) == 1
        is_layer = target_name(node) in _LAYERS and not is_square
        if is_layer or not (operands and result.is_floating_point()):
            return False
        both_vary = sum(isinstance(n, torch.SymInt) for n in result.shape) > 1
        has_grown = pairwise.has_grown(entries(result), map(entries, operands))
        return both_vary or (has_grown and pairwise.has_two_long_axes(result.shape))

    return [node for node in _nodes(module) if target_name(node) and grows(node)]


def triangles(module: GraphModule) -> list[Node]:
    """The calls that may give a causal mask, which is quadratic whatever reads it."""
    calls = (
        x
        for x in module.graph.nodes
        if target_name(x).split(".")[0].strip("_") in pairwise.TRIANGLES
    )
    return [x for x in calls if pairwise.is_large_mask(getattr(example(x), "shape", ()))]


def may_drop_weights(module: GraphModule) -> bool:
    """Whether a dropout is on for a batch of matrices, as when a graph break has cut a site."""

    def drops(node: Node) -> bool:
        if target_name(node).split(".")[0] not in ("dropout", "dropout_"):
            return False
        switches = *node.args[2:3], node.kwargs.get("training"), node.kwargs.get("train")
        return not any(x is False for x in switches) and getattr(example(node), "ndim", 3) > 2

    return any(map(drops, _nodes(module)))


def has_nested_tensors(module: GraphModule) -> bool:
    return any(getattr(example(node), "is_nested", False) for node in _nodes(module))


def likely_attention(module: GraphModule) -> list[Node]:
    """The `softmaxes` that may be attention, by the names of the calls alone."""

    def follows_product(node: Node) -> bool:
        return any(map(_is_product, reach([node], lambda x: x.all_input_nodes)))

    return [x for x in softmaxes(module) if "attention" in target_name(x) or follows_product(x)]


def attention_among(calls: Collection[Node]) -> list[Node]:
    """The attention among `calls`, which the pass cannot read, by their names and shapes.

    That is each softmax of a product, and each other long product of two batches.
    """
    found: list[Node] = []
    explained: set[Node] = set()
    for node in calls:
        if "softmax" in target_name(node) and isinstance(example(node), torch.Tensor):
            behind = reach([node], partial(_operands_as_large, node))
            if any(_is_product(x) and not _pairing(x).may_be_logits for x in behind):
                found.append(node)
                explained.update(behind)
    for node in calls:
        if _is_product(node) and node not in explained:
            pairing = _pairing(node)
            is_batched = pairing.is_surely_quadratic and min(pairing.ranks) > 2
            if is_batched and pairwise.IN_A_GRAPH.admit(pairing):
                found.append(node)
    return found


def gives_classes(softmax: Node) -> bool:
    """Whether `softmax` is on a vector or an oblong matrix that no product of activations gives."""
    shape = _shape(softmax)
    is_oblong = len(shape) == 1 or (len(shape) == 2 and shape[0] != shape[1])
    behind = reach([softmax], partial(_operands_as_large, softmax))
    return is_oblong and not any(map(_is_product, behind))


def subclass_calls(module: GraphModule) -> list[Node]:
    """The calls that give a tensor subclass, such as a DTensor."""
    return [x for x in module.graph.nodes if dispatch.is_subclass(example(x))]


def nested_calls(module: GraphModule) -> list[Node]:
    """The nodes of the graphs that are nested in `module`."""
    return [node for node in _nodes(module) if node.graph is not module.graph]


def _operands_as_large(scores: Node, node: Node) -> list[Node]:
    operands = [] if _is_product(node) else node.all_input_nodes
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


def _is_product(node: Node) -> bool:
    return target_name(node).split(".")[0] in products.OF_ACTIVATIONS


def _nodes(module: GraphModule) -> list[Node]:
    """The nodes of `module`'s graph, and of the graphs nested in it."""
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    return [node for graph in graphs for node in graph.nodes]
