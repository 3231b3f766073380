"""The pass without Dynamo, on a model as it runs."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from attn_rewrite.entry.history import HISTORY
from attn_rewrite.internals import dynamo, modules
from attn_rewrite.options import Options
from attn_rewrite.recording import fast_paths
from attn_rewrite.recording.rewriter import Rewriter
from attn_rewrite.recording.running import Scope, thread
from attn_rewrite.recording.scopes import call_scope
from attn_rewrite.report.report import Report
from attn_rewrite.shapes.pairwise import ANY_SIZE, WORTH_RECORDING, Limits

Model = TypeVar("Model", bound=Callable[..., Any])

_MARK = "_attn_rewrite_call"  # an attribute of each fused module


def fuse(model: Model, /, **options: Any) -> Model:
    """Fuse attention as eager code runs it. Takes the backend's options as keywords.

    A module is changed in place and returned. For a function, a new one is returned.
    """
    return fused(model, Options.parse(options), HISTORY)


def unfuse(model: Model, /) -> Model:
    """Undo `fuse`. A module is changed in place, and a function gives back the original."""
    if not isinstance(model, nn.Module):
        # `functools.wraps` copies attributes, so a wrapper has those of what it wraps.
        wrapper, original = getattr(model, "_unfused", (lambda: None, model))
        return original if wrapper() is model else model
    for module in model.modules():
        modules.remove_hooks(module, _is_stored_hook)
        if _MARK in vars(module):
            modules.unset_call(module, _MARK, getattr(vars(module)[_MARK], "compiled", None))
    return model


def fused(model: Any, options: Options, report: Report, at_any_size: bool = False) -> Any:
    if isinstance(model, type) or not callable(model):
        raise TypeError(f"fuse takes a module or a function, not {model!r}")
    model, shared = (
        unfuse(model),
        _Shared(options, report, ANY_SIZE if at_any_size else WORTH_RECORDING),
    )
    if not isinstance(model, nn.Module):
        return _wrapped(model, shared.scope(""))
    for name, module in model.named_modules():
        if _may_attend(module):
            _ModuleCall(module, shared, name.removeprefix("_orig_mod").removeprefix("."))
    return model


def _may_attend(module: nn.Module) -> bool:
    """Whether `module` may have attention in its own code. PyTorch's single layers have none."""
    is_layer = type(module).__module__.startswith("torch.nn.") and not any(
        True for _ in module.children()
    )
    return not (is_layer or isinstance(module, torch.jit.ScriptModule))


def _wrapped(function: Callable[..., Any], scope: Scope) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        return call_scope(scope, function, args, kwargs, False)

    call._unfused = weakref.ref(call), function  # type: ignore[attr-defined]
    return call


class _Shared:
    """One model's rewriter. A copy of the model, or a pickle, starts with an empty one."""

    def __init__(
        self, options: Options, report: Report = HISTORY, limits: Limits = WORTH_RECORDING
    ):
        self.rewriter, self.limits = Rewriter(options, report), limits
        fast_paths.keep_fast_paths()

    def __reduce__(self) -> Any:
        return _Shared, (self.rewriter.options,)

    def scope(self, name: str) -> Scope:
        return Scope(self.rewriter, name, self.limits)


class _ModuleCall:
    """What a fused module's `__call__` runs. Making one puts it on the module.

    Hooks would not do: an interrupt skips them, and TorchScript tries to compile them.
    """

    def __init__(self, module: nn.Module, shared: _Shared, name: str) -> None:
        self.module, self.shared, self.scope = weakref.ref(module), shared, shared.scope(name)
        self.compiled = vars(module).get(modules.CALL_SLOT)  # by `module.compile()`
        self.scope.is_compiled = bool(self.compiled) or dynamo.uncompiled(module) is not module
        self.is_ordinary = not (self.compiled or isinstance(module, fast_paths.MODULES))
        modules.set_call(module, self, _MARK)

    def __reduce__(self) -> Any:
        module = self.module()
        if type(module).__reduce__ is not object.__reduce__ or module is None:
            return type(None), ()  # its pickle needs this one first, as a GraphModule's does
        return _ModuleCall, (module, self.shared, self.scope.name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        body, parent = modules.callers_hooks_and_forward(), thread.call
        if self.is_ordinary and self.scope.is_plain and parent is not None and parent.is_quiet:
            return body(*args, **kwargs)
        module = body.__self__
        if not self.is_ordinary:
            body = self.compiled or functools.partial(fast_paths.call_with_fast_path, module)
        return call_scope(self.scope, body, args, kwargs, module.training)

    def captured(self, /, *args: Any, **kwargs: Any) -> Any:
        """What Dynamo sees of a call. The attention in it is then its backend's."""
        module: Any = self.module()
        return modules.hooks_and_forward(module)(*args, **kwargs)


class _Hooks:
    """What an earlier release's pickle has for `_ModuleCall`. Its first call replaces it."""

    def __init__(self, shared: _Shared, name: str) -> None:
        self.shared, self.name = shared, name

    def enter(self, module: nn.Module, args: Any) -> None:
        modules.remove_hooks(module, _is_stored_hook)
        _ModuleCall(module, self.shared, self.name)

    exit = enter


def _is_stored_hook(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), _Hooks)


dynamo.trace_instead(_ModuleCall.__call__, _ModuleCall.captured)
dynamo.never_compile(_ModuleCall.__call__, callees=False)
dynamo.never_compile(modules.callers_hooks_and_forward, modules.hooks_and_forward)
