"""Registering our ops with PyTorch's dispatcher.

Each function is handed to the dispatcher as it is. `torch.library.custom_op` would wrap it in
checks that cost the host time on every call.
"""

from collections.abc import Callable
from typing import Any

import torch

from attn_rewrite.internals.imports import after_import

Function = Callable[..., Any]

_library = torch.library.Library("attn_rewrite", "FRAGMENT")


def define_composite_op(schema: str, body: Function) -> Any:
    """Define and return an op that autograd and compilers see as the calls in its `body`."""
    op = _define(schema)
    _library.impl(op, body, "CompositeImplicitAutograd")
    return op


def define_opaque_op(
    schema: str,
    real: Function,
    fake: Function,
    *,
    autograd: Function = torch.library.fallthrough_kernel,
    vmap: Function | None = None,
    flops: Callable[..., int] | None = None,
) -> Any:
    """Define and return an op that no compiler looks into.

    real: computes it, on any device.
    fake: gives empty results with the shapes, strides and types of the real ones.
    autograd: runs first, where gradients may be recorded. By default the op records none.
    vmap: its rule under `torch.vmap`.
    flops: from its arguments, what `FlopCounterMode` counts for it.
    """
    op = _define(schema)
    _library.impl(op, real, "CompositeExplicitAutograd")
    _library.impl(op, autograd, "Autograd")
    torch.library.register_fake(op, fake, lib=_library)
    if vmap is not None:
        torch.library.register_vmap(op, vmap, lib=_library)
    if flops is not None:
        _register_flops(op, flops)
    return op


def _define(schema: str) -> Any:
    _library.define(schema)
    name, _, overload = schema.partition("(")[0].partition(".")
    return getattr(getattr(torch.ops.attn_rewrite, name), overload or "default")


def _register_flops(op: Any, flops: Callable[..., int]) -> None:
    """Register the formula once the counter's module is imported, since that imports Triton."""

    def register(module: Any) -> None:
        decorator = module.register_flop_formula(op.overloadpacket, get_raw=True)
        decorator(lambda *args, **_: flops(*args))  # the keyword is the op's result

    after_import("torch.utils.flop_counter", register)
