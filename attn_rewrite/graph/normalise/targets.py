"""Telling the calls in a Dynamo graph apart."""

import math

import torch
from torch.fx import GraphModule, Node

from attn_rewrite.graph.nodes import RECORDED, example, example_sizes
from attn_rewrite.internals import operators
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
    calls = [(node, target_name(node)) for node in all_nodes(module)]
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
            return RECORDED in node.meta or (result is None and is_product(node))
        values = (x.meta.get("example_value") for x in node.all_input_nodes)
        operands = [x for x in values if isinstance(x, torch.Tensor)]
        is_square = result.ndim == 2 and len({*example_sizes(result.shape)}) == 1
        is_layer = target_name(node) in _LAYERS and not is_square
        if is_layer or not (operands and result.is_floating_point()):
            return False
        both_vary = sum(isinstance(n, torch.SymInt) for n in result.shape) > 1
        has_grown = pairwise.has_grown(entries(result), map(entries, operands))
        return both_vary or (has_grown and pairwise.has_two_long_axes(result.shape))

    return [node for node in all_nodes(module) if target_name(node) and grows(node)]


def triangles(module: GraphModule) -> list[Node]:
    """The calls that may give a causal mask, which is quadratic whatever reads it."""
    calls = (x for x in module.graph.nodes if _op_name(x).strip("_") in pairwise.TRIANGLES)
    return [x for x in calls if pairwise.is_large_mask(getattr(example(x), "shape", ()))]


def may_drop_weights(module: GraphModule) -> bool:
    """Whether a dropout is on for a batch of matrices, as when a graph break has cut a site."""

    def drops(node: Node) -> bool:
        if _op_name(node) not in ("dropout", "dropout_"):
            return False
        switches = *node.args[2:3], node.kwargs.get("training"), node.kwargs.get("train")
        return not any(x is False for x in switches) and getattr(example(node), "ndim", 3) > 2

    return any(map(drops, all_nodes(module)))


def has_nested_tensors(module: GraphModule) -> bool:
    return any(getattr(example(node), "is_nested", False) for node in all_nodes(module))


def is_product(node: Node) -> bool:
    """Whether `node` calls a product that may have activations on both sides."""
    return _op_name(node) in products.OF_ACTIVATIONS


def _op_name(node: Node) -> str:
    """The name of the call, without an ATen overload."""
    return target_name(node).partition(".")[0]


def all_nodes(module: GraphModule) -> list[Node]:
    """The nodes of `module`'s graph, and of the graphs nested in it."""
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    return [node for graph in graphs for node in graph.nodes]
