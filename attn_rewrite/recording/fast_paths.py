"""Keeping the inference paths of PyTorch's transformer modules, which any mode turns off.

They are not only quicker. `nn.TransformerEncoder` gives zeros at padded positions only on its own.
"""

import types
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from attn_rewrite.internals import dynamo, function_modes, modules
from attn_rewrite.recording.mode import WATCHER
from attn_rewrite.recording.running import thread

MODULES = nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention


@cache
def keep_fast_paths() -> None:
    """Route every call of these classes through `call_with_fast_path`.

    It is done for the class, since a fused function may call any instance.
    """
    for kind in MODULES:
        setattr(kind, modules.CALL_SLOT, call_with_fast_path)


def call_with_fast_path(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call one of `MODULES`, which then takes the path that it would take without the mode."""
    if torch.compiler.is_dynamo_compiling() or module.training or thread.call is None:
        return modules.hooks_and_forward(module)(*args, **kwargs)
    was_on, (body, shows_mode) = function_modes.is_on(WATCHER), _body(module, args, kwargs)
    try:
        function_modes.switch(WATCHER, shows_mode and bool(thread.call.watched))
        return body(*args, **kwargs)
    finally:
        function_modes.switch(WATCHER, was_on)


def _body(module: nn.Module, args: Any, kwargs: Any) -> tuple[Callable[..., Any], bool]:
    """What to call for `module`, and whether the mode may be on meanwhile."""
    twin = _TWINS.get(type(module).forward)
    if twin and not (
        "forward" in vars(module) or modules.has_hooks(module) or dynamo.frame_handler()
    ):
        return types.MethodType(twin, module), True
    is_nested = any(isinstance(x, Tensor) and x.is_nested for x in (*args, *kwargs.values()))
    needs_its_path = is_nested or isinstance(module, nn.TransformerEncoder)
    return modules.hooks_and_forward(module), not needs_its_path


def _has_other_torch_function(args: Any) -> bool:
    was_on = function_modes.is_on(WATCHER)
    function_modes.switch(WATCHER, False)
    try:
        return torch.overrides.has_torch_function(args)
    finally:
        function_modes.switch(WATCHER, was_on)


class _TorchWithoutMode:
    """The `torch` module, as code sees it that must not notice the mode."""

    overrides = types.SimpleNamespace(has_torch_function=_has_other_torch_function)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _twin(forward: Any) -> Callable[..., Any]:
    """A copy of `forward` that does not notice the mode."""
    names = forward.__globals__ | {"torch": _TorchWithoutMode()}
    return types.FunctionType(
        forward.__code__, names, None, forward.__defaults__, forward.__closure__
    )


_TWINS = {kind.forward: _twin(kind.forward) for kind in MODULES}
dynamo.never_compile(call_with_fast_path, callees=False)
dynamo.never_compile(function_modes.switch, function_modes.is_on, modules.has_hooks)
dynamo.never_compile(_body, callees=False)
