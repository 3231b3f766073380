"""The parts of a graph that run under `vmap`, `grad` or `jvp`.

Their tensors are wrappers, whose shapes hide an axis or which carry a derivative, so the matcher
must not read them. Each outermost transform becomes one opaque call. A `vmap` of pointwise steps,
which is how some models build a mask, becomes those steps on ordinary tensors instead.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from attn_rewrite.graph import nodes, subgraphs
from attn_rewrite.graph.normalise.targets import is_tensor_code
from attn_rewrite.internals import operators, tracing, trees

# What a mask or a bias is made with, besides views and ops that are tagged as pointwise.
_MASK_OPS = frozenset(
    {"index", "gather", "embedding", "index_select", "unsafe_view", "to_copy", "lift_fresh_copy"}
    | {"arange", "scalar_tensor", "zeros", "ones", "full", "zeros_like", "ones_like", "full_like"}
    | {"new_zeros", "new_ones", "new_full", "masked_fill", "floor_divide", "sym_size"}
)


@dataclass
class Escaped:
    """A wrapper that outlives its transform, as `vjp` keeps for its pullback. It is no tensor."""

    wrapper: Tensor


def function_transform(body: GraphModule, *inputs: Any) -> Any:
    """Run `body`, which holds a whole transform, in the grad mode that it was traced in."""
    inputs = trees.tree_map_only(Escaped, lambda x: x.wrapper, inputs)
    with torch.set_grad_enabled(body.meta[nodes.MODES].grad):
        results = body(*inputs)
    return trees.tree_map(lambda x: Escaped(x) if operators.is_wrapper(x) else x, results)


def outline_transforms(module: GraphModule) -> GraphModule:
    """`module`, or a copy in which each outermost transform is a call of `function_transform`."""
    if not any(_transforms(module.graph)):
        return module
    module = subgraphs.copied(module)
    for members in list(_transforms(module.graph)):
        call, _ = subgraphs.outline(module, members, function_transform)
        call.meta = nodes.inherited(members[0])
    return module


def _transforms(graph: Graph) -> Iterator[list[Node]]:
    """The nodes of each outermost transform. The attributes that it reads stay outside."""
    depth, members = 0, list[Node]()
    for node in graph.nodes:
        if node.op == "get_attr":
            continue
        depth += operators.nesting_change(node)
        if members or depth or operators.is_vmap_call(node) or operators.is_pullback(node):
            members.append(node)
        if depth == 0 and (operators.nesting_change(node) or operators.is_pullback(node)):
            yield members
            members = []


def without_vmap(body: GraphModule, inputs: Sequence[Any]) -> GraphModule | None:
    """`body` as ops on ordinary tensors, if it is a `vmap` of steps that the matcher can read."""
    calls = [node for node in body.graph.nodes if node.op.startswith("call")]
    if not all(operators.is_vmap_call(node) or is_tensor_code(node) for node in calls):
        return None
    lowered = tracing.trace_below_transforms(body, inputs)
    steps = lowered.graph.nodes
    return lowered if all(_is_mask_step(x) for x in steps if operators.schema(x.target)) else None


def _is_mask_step(node: Node) -> bool:
    op: Any = node.target
    is_readable = op.is_view or operators.is_pointwise(op) or nodes.name(node) in _MASK_OPS
    return is_readable and operators.out_of_place(op) is op  # it neither writes nor is random
