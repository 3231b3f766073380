"""Folding masks that a model fills in element by element.

Dynamo unrolls such loops into thousands of writes. They read no input, so they run once, here.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from attn_rewrite.graph import subgraphs
from attn_rewrite.graph.nodes import reach
from attn_rewrite.graph.normalise.targets import is_tensor_code, target_name
from attn_rewrite.internals import dispatch

MIN_WRITES = 4  # fewer are as cheap to run as to store


def fold_written_constants(module: GraphModule) -> GraphModule:
    """`module`, or a copy with each such tensor replaced by its final value."""
    if sum(map(_writes, _constants(module))) < MIN_WRITES:
        return module

    folded = subgraphs.copied(module)
    order = {node: n for n, node in enumerate(folded.graph.nodes)}
    constants = _constants(folded)
    pending = set(constants)
    for start in constants:
        if start in pending:
            group = reach([start], lambda x: pending.intersection([*x.users, *x.all_input_nodes]))
            pending.difference_update(group)
            _fold(folded, sorted(group, key=order.__getitem__), order)
    folded.recompile()
    return folded


def _constants(module: GraphModule) -> list[Node]:
    """The calls that depend on no input."""
    constant: dict[Node, None] = {}
    for node in module.graph.nodes:
        computes = node.op in ("call_function", "call_method") and is_tensor_code(node)
        if computes and all(arg in constant for arg in node.all_input_nodes):
            constant[node] = None
    return list(constant)


def _writes(node: Node) -> bool:
    name = target_name(node)
    return name == "setitem" or (name.endswith("_") and not name.endswith("__"))


def _fold(module: GraphModule, group: list[Node], order: dict[Node, int]) -> None:
    writes = [order[node] for node in group if _writes(node)]
    if len(writes) < MIN_WRITES:
        return
    steps = dict.fromkeys(node for node in group if order[node] <= writes[-1])
    readers = {node: [user for user in node.users if user not in steps] for node in steps}
    results = [node for node in steps if readers[node]]
    if len(results) != 1 or min(order[user] for user in readers[results[0]]) < writes[-1]:
        return  # something sees the tensor half written, or through two names
    values = Interpreter(module, garbage_collect_values=False)
    try:
        with dispatch.real_tensors(), _Deterministic():
            for node in steps:
                values.env[node] = values.run_node(node)
    except _RandomError:
        return
    result, expected = values.env[results[0]], results[0].meta.get("example_value")
    if not isinstance(result, Tensor) or result.dtype != getattr(expected, "dtype", result.dtype):
        return
    with module.graph.inserting_before(results[0]), dispatch.real_tensors():
        replacement = _as_band(module, result) or _as_literal(module, result)
    results[0].replace_all_uses_with(replacement)
    for node in reversed(steps):
        module.graph.erase_node(node)


def _as_literal(module: GraphModule, x: Tensor) -> Node:
    name = f"folded_{len(vars(module))}"
    setattr(module, name, x)
    stored = module.graph.create_node("get_attr", name)  # get_attr() warns unless it is a buffer
    return module.graph.call_function(torch.ops.aten.lift_fresh_copy.default, (stored,))


def _as_band(module: GraphModule, x: Tensor) -> Node | None:
    """One value on a run of diagonals and another elsewhere needs no storage."""
    if x.dim() != 2 or not x.numel() or not x.is_contiguous():
        return None
    outside = x[0, -1].item()
    inside = x != outside
    ages = [*(-inside[0].nonzero()[:, 0]).tolist(), *inside[:, 0].nonzero()[:, 0].tolist()]
    if not ages:
        return None
    low, high = min(ages), max(ages)
    fill = x[max(low, 0), max(-low, 0)].item()

    def band(make: Any) -> Any:
        visible = make(torch.ones, tuple(x.shape), dtype=torch.bool, device=x.device)
        visible = make(torch.tril, visible, -low)
        visible = visible if high == len(x) - 1 else make(torch.triu, visible, -high)
        rest = make(torch.full, tuple(x.shape), outside, dtype=x.dtype, device=x.device)
        return make(torch.masked_fill, rest, visible, fill)

    if not torch.equal(x, band(lambda f, *args, **kwargs: f(*args, **kwargs))):
        return None
    return band(lambda f, *args, **kwargs: module.graph.call_function(f, args, kwargs))


class _RandomError(Exception):
    pass


class _Deterministic(dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise _RandomError
        return func(*args, **(kwargs or {}))
