"""From the graph that Dynamo captured to the one that the matcher reads."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import PARAMETER, storages
from attn_rewrite.graph.normalise.fold import fold_written_constants
from attn_rewrite.graph.normalise.trace import trace
from attn_rewrite.graph.normalise.unfuse import unfuse_quadratic_calls
from attn_rewrite.graph.normalise.writes import respell_writes
from attn_rewrite.graph.splice import concrete, free_symbols, input_symbols, splice
from attn_rewrite.internals import dispatch, dynamo, tracing, trees

# op: the argument of which it reads only the shape, dtype and device
_SHAPE_ONLY = {
    **dict.fromkeys(("expand_as", "view_as", "reshape_as", "type_as"), 1),
    **dict.fromkeys(
        ("zeros_like", "ones_like", "full_like", "empty_like", "rand_like", "randn_like"), 0
    ),
    **dict.fromkeys(("new_zeros", "new_ones", "new_full", "new_empty"), 0),
    **dict.fromkeys(("sym_size", "sym_numel"), 0),
}


def normalise(
    module: GraphModule, inputs: Sequence[Any]
) -> tuple[GraphModule, dispatch.FakeTensorMode]:
    """An ATen graph with the same inputs and results, and the mode that its fake values live in."""
    mode, fakes = tracing.fake_inputs(module, inputs)
    traced = trace(fold_written_constants(module), fakes, mode)
    placeholders = (graph.find_nodes(op="placeholder") for graph in (module.graph, traced.graph))
    for old, new, x in zip(*placeholders, inputs, strict=True):
        tracing.copy_source(old, new)
        new.meta[PARAMETER] = isinstance(x, torch.nn.Parameter)
    tracing.copy_sources(module, traced)

    _name_sizes(traced.graph)
    unfuse_quadratic_calls(traced.graph, mode)
    _drop_identities(traced.graph)
    _inline_literals(traced)
    respell_writes(traced.graph, mode)
    _name_attributes(module.graph, traced.graph)
    _stand_in_for_shapes(traced.graph, mode)
    return traced, mode


def _name_sizes(graph: Graph) -> None:
    """Dynamo passes each symbolic size as an input. An exported graph has them only in shapes."""
    start = next(node for node in graph.nodes if node.op != "placeholder")
    known = set(input_symbols(graph))
    for x in filter(nodes.is_tensor, graph.find_nodes(op="placeholder")):
        for dim, size in enumerate(nodes.shape(x)):
            if getattr(size, "is_Symbol", False) and size not in known:
                with graph.inserting_before(start):
                    node = graph.call_function(torch.ops.aten.sym_size.int, (x, dim))
                node.meta["val"] = nodes.value(x).shape[dim]
                known.add(size)


def _name_attributes(captured: Graph, traced: Graph) -> None:
    attributes = dynamo.kept_attributes()
    results = (trees.tree_leaves(graph.output_node().args) for graph in (captured, traced))
    for old, new in zip(*results, strict=False):
        if isinstance(old, Node) and isinstance(new, Node) and old.name in attributes:
            new.meta[nodes.KEPT_IN] = f"the attribute `{attributes[old.name]}`"


def _drop_identities(graph: Graph) -> None:
    """A call that returned its argument was traced as the source of that tensor's later uses."""
    for node in list(graph.nodes):
        op = nodes.name(node)
        if op in ("to", "type_as", "contiguous", "dropout") and isinstance(x := node.args[0], Node):
            if op == "dropout":
                idle = not nodes.arguments(node)["train"] or nodes.arguments(node)["p"] == 0
            else:
                idle = storages(node) == storages(x)
            if idle:
                node.replace_all_uses_with(x)
                graph.erase_node(node)
        elif op == "assert_tensor_metadata":
            graph.erase_node(node)


def _inline_literals(module: GraphModule) -> None:
    """`torch.tensor(x)` was traced as a copy of a stored tensor. As `full`, x can be read."""
    for node in module.graph.nodes:
        stored = node.args[0] if nodes.name(node) == "lift_fresh_copy" else None
        if isinstance(stored, Node) and stored.op == "get_attr":
            x = operator.attrgetter(str(stored.target))(module)
            if x.numel() == 1 and not dispatch.is_fake(x):
                with dispatch.real_tensors():
                    node.target, node.args = torch.ops.aten.full.default, (list(x.shape), x.item())
                node.kwargs = {"dtype": x.dtype, "device": x.device}


def _stand_in_for_shapes(graph: Graph, mode: dispatch.FakeTensorMode) -> None:
    """`mask.expand_as(scores)` must not keep the scores alive: give it an empty stand-in."""
    symbols = input_symbols(graph)
    start = max([*graph.find_nodes(op="placeholder"), *symbols.values()], default=None)
    start = start.next if start else next(iter(graph.nodes))
    stand_ins: dict[object, Node] = {}
    for node in list(graph.nodes):
        position = _SHAPE_ONLY.get(nodes.name(node))
        x = None if position is None else node.args[position]
        if position is None or not isinstance(x, Node) or x.op == "placeholder":
            continue
        fake, shape = nodes.value(x), nodes.shape(x)
        keeps_layout = nodes.name(node).endswith("_like") and not fake.is_contiguous()
        strides = tuple(nodes.dense_strides(x)) if keeps_layout else (0,) * len(shape)
        needed = free_symbols(shape + strides)
        if not shape or not symbols.keys() >= set(needed):
            continue

        key = shape, strides, fake.dtype, fake.device
        make = partial(_uninitialised, *key, needed)
        if key not in stand_ins:
            with graph.inserting_before(start):
                stand_ins[key] = splice(
                    graph, make, [symbols[s] for s in needed], graph.output_node(), mode
                )
        node.update_arg(position, stand_ins[key])


def _uninitialised(
    shape: Any, strides: Any, dtype: torch.dtype, device: torch.device, symbols: Any, *values: Any
) -> torch.Tensor:
    known = dict(zip(symbols, values, strict=True))
    if any(strides):
        layout = concrete(shape, known), concrete(strides, known)
        return torch.empty_strided(*layout, dtype=dtype, device=device)
    return torch.empty((), dtype=dtype, device=device).expand(concrete(shape, known))
