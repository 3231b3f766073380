"""Exported programs."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch._higher_order_ops.wrap import wrap_with_autocast, wrap_with_set_grad_enabled
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry
from torch.fx import GraphModule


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
    return program._update(module, signature)
