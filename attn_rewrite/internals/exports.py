"""Exported programs."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch._guards import detect_fake_mode
from torch._higher_order_ops.wrap import wrap_with_autocast, wrap_with_set_grad_enabled
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves


class Scope(NamedTuple):
    """`op(*settings, body, *inputs)` runs `body(*inputs)` under `mode(*settings)`."""

    op: Callable[..., Any]
    mode: Callable[..., AbstractContextManager[Any]]


SCOPES = {
    "grad": Scope(wrap_with_set_grad_enabled, torch.set_grad_enabled),
    "autocast": Scope(wrap_with_autocast, torch.autocast),
}


def scope_kind(target: object) -> str | None:
    """The key in `SCOPES` of the op `target`, if it has one."""
    return next((kind for kind, scope in SCOPES.items() if scope.op is target), None)


def keyword_names(program: ExportedProgram) -> list[str]:
    """The keyword arguments that `program` takes, in the order of its placeholders."""
    return program.call_spec.in_spec.child(1).context


def updated(
    program: ExportedProgram,
    module: GraphModule,
    signature: ExportGraphSignature,
    calls: list[ModuleCallEntry],
) -> ExportedProgram:
    """A program with `program`'s weights and ranges of sizes, verified."""
    program = copy.copy(program)
    program._module_call_graph = calls
    ranges = {x: r for x, r in program.range_constraints.items() if not free_unbacked_symbols(x)}
    program._range_constraints = ranges | _data_dependent_ranges(module)
    return program._update(module, signature)


def _data_dependent_ranges(module: GraphModule) -> dict[Any, Any]:
    """The range of each size that depends on data. Tracing again gave those new symbols."""
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    values = [node.meta.get("val") for graph in graphs for node in graph.nodes]
    env = getattr(detect_fake_mode(values), "shape_env", None)
    symbolic = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    symbols = free_unbacked_symbols([x for x in tree_leaves(values) if isinstance(x, symbolic)])
    return {symbol: env.var_to_range[symbol] for symbol in symbols} if env else {}
