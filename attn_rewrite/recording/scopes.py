"""Where recordings may start: in a thread, while a fused module or function is running."""

import contextlib
import sys
import threading
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attn_rewrite.deferred.tensor import READS
from attn_rewrite.graph.nodes import LONG
from attn_rewrite.internals import ambient, checkpoints, dispatch, dynamo
from attn_rewrite.recording.births import SHAPES, birth
from attn_rewrite.recording.record import record
from attn_rewrite.recording.rewriter import Rewriter
from attn_rewrite.recording.tensor import QUERIES, WATCHES, Recorded, Source

LARGE = 2**18  # scores; fewer take less time than recording them would
_UNRECORDED = {*QUERIES, *READS, *WATCHES, torch.autograd.grad, Tensor.backward}
_OURS = {Tensor, nn.Parameter, Recorded}
# To a mode this is one call, so its body is run with the check for modes taken out.
_multi_head = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


@dataclass(frozen=True, eq=False)
class Scope:
    rewriter: Rewriter | None  # None for an excluded module
    module: str
    at_any_size: bool = False

    def enter(self, frame: types.FrameType) -> None:
        """Until `exit`, or until `frame` has gone: an interrupt skips a module's hooks."""
        calls = _calls()
        while calls and not _is_running(calls[-1].frame):
            calls[-1].scope.exit()
        installs = not ambient.has_function_mode(_RECORDER)
        calls.append(_Call(self, frame, installs))
        if installs:
            _RECORDER.__enter__()

    def exit(self) -> None:
        calls = _calls()
        if calls and calls[-1].scope is self and calls.pop().installed:
            ambient.remove_function_mode(_RECORDER)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        self.enter(sys._getframe(2))
        try:
            yield
        finally:
            self.exit()


@dataclass(frozen=True)
class _Call:
    scope: Scope
    frame: types.FrameType
    installed: bool  # whether it put the recorder on


_thread = threading.local()


def _calls() -> list[_Call]:
    return vars(_thread).setdefault("calls", [])


def _is_running(frame: types.FrameType) -> bool:
    current: types.FrameType | None = sys._getframe(1)
    while current is not None and current is not frame:
        current = current.f_back
    return current is frame


class _Recorder(TorchFunctionMode):
    """Sees every call, so it does least for those that start nothing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            if func is F.multi_head_attention_forward and _OURS.issuperset(types):
                with self:
                    return _multi_head(*args, **kwargs)
            if func in SHAPES or (Recorded in types and func not in _UNRECORDED):
                result = _recorded(func, types, args, kwargs or {})
                if result is not NotImplemented:
                    return result
        return func(*args, **kwargs) if kwargs else func(*args)


def _recorded(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not (calls := _calls()) or not _OURS.issuperset(types):
        return NotImplemented
    scope, found = calls[-1].scope, None
    with dispatch.no_functions():
        if func in SHAPES:
            found = birth(
                func, (*args, *kwargs.values()), *((2, 0) if scope.at_any_size else (LONG, LARGE))
            )
        if not ((found or Recorded in types) and scope.rewriter and _is_running(calls[-1].frame)):
            return NotImplemented
        checkpoints.around_recomputation(scope.entered)  # which must save the same tensors again
        return record(func, args, kwargs, found and Source(found, scope.module, scope.rewriter))


_RECORDER = _Recorder()
dynamo.never_compile(_Recorder.__torch_function__)
