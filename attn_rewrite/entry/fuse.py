"""The pass without Dynamo, on a model as it runs."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from attn_rewrite.entry.history import HISTORY
from attn_rewrite.internals import dynamo, modules
from attn_rewrite.options import Options, is_named
from attn_rewrite.recording.rewriter import Rewriter
from attn_rewrite.recording.scopes import Scope
from attn_rewrite.report.report import Report

Model = TypeVar("Model", bound=Callable[..., Any])


def fuse(model: Model, /, **options: Any) -> Model:
    """Fuse attention as eager code runs it. Takes the backend's options as keywords.

    A module is changed in place and returned. For a function, a new one is returned.
    """
    return fused(model, Options.parse(options), HISTORY)


def unfuse(model: Model, /) -> Model:
    """Undo `fuse`. A module is changed in place, and a function gives back the original."""
    if not isinstance(model, nn.Module):
        return getattr(model, "_unfused", model)
    for module in model.modules():
        modules.remove_hooks(
            module, lambda hook: isinstance(getattr(hook, "__self__", None), _Hooks)
        )
    return model


def fused(model: Any, options: Options, report: Report, at_any_size: bool = False) -> Any:
    if isinstance(model, type) or not callable(model):
        raise TypeError(f"fuse takes a module or a function, not {model!r}")
    model, shared = unfuse(model), _Shared(options, report, at_any_size)
    if not isinstance(model, nn.Module):
        return _wrapped(model, _Hooks(shared, "").scope)
    for name, module in model.named_modules():
        if _may_attend(module):
            hooks = _Hooks(shared, name.removeprefix("_orig_mod."))
            module.register_forward_pre_hook(hooks.enter, prepend=True)
            module.register_forward_hook(hooks.exit, always_call=True)
    return model


def _may_attend(module: nn.Module) -> bool:
    """PyTorch's own single layers do not, and a hook on each would slow short inputs."""
    layer = type(module).__module__.startswith("torch.nn.") and not any(
        True for _ in module.children()
    )
    return not (layer or isinstance(module, torch.jit.ScriptModule))


def _wrapped(function: Callable[..., Any], scope: Scope) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        with scope.entered():
            return function(*args, **kwargs)

    call._unfused = function  # type: ignore[attr-defined]
    return call


class _Shared:
    """One model's rewriter. A copy of the model, or a pickle, starts with an empty one."""

    def __init__(self, options: Options, report: Report = HISTORY, at_any_size: bool = False):
        self.rewriter, self.at_any_size = Rewriter(options, report), at_any_size

    def __reduce__(self) -> Any:
        return _Shared, (self.rewriter.options,)


class _Hooks:
    """Where Dynamo captures a call, these do nothing, and the graph goes to its backend."""

    def __init__(self, shared: _Shared, name: str) -> None:
        self.shared, self.name = shared, name
        excluded = is_named(name, shared.rewriter.options.exclude)
        self.scope = Scope(None if excluded else shared.rewriter, name, shared.at_any_size)

    def __reduce__(self) -> Any:
        return _Hooks, (self.shared, self.name)

    def enter(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.scope.enter(sys._getframe(1))

    def exit(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.scope.exit()


dynamo.never_compile(_Hooks.enter, _Hooks.exit)
