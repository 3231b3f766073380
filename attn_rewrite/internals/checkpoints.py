"""Activation checkpoints in eager code: calls whose backward runs them again.

They are of two kinds. One sets saved-tensor hooks, and must save the same tensors both times, as
`torch.utils.checkpoint` does unless it is reentrant. The other is an `autograd.Function`.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CodeType, FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction

Identity = tuple[int, int] | None  # of the innermost of each kind; None outside all
Runner = Callable[..., Any]  # calls its first argument with the others

_TORCH_CHECKPOINT = torch.utils.checkpoint.__file__
_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def current() -> Identity:
    """What tells the running checkpoint from others. Any hooks or custom function may be one."""
    hooks = _top_hooks(False)
    # A custom function's forward turns forward-mode gradients off.
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return hooks and (id(hooks[0]), 0)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is_function_forward(frame.f_code):
        frame = frame.f_back
    return id(hooks[0]) if hooks else 0, id(frame)


def may_be_recomputed() -> bool:
    """Whether the running code is in either pass of a checkpoint."""
    return current() is not None or torch._C._current_graph_task_id() != -1


def pack_hook() -> Callable[..., Any] | None:
    """The running saved-tensor hook. A checkpoint's lives until its backward is over."""
    hooks = _top_hooks(False)
    return hooks and hooks[0]


def lifetime_of(hook: Callable[..., Any]) -> weakref.ref[Any]:
    """A weak reference that lasts as long as `hook`."""
    try:
        return weakref.ref(hook)
    except TypeError:  # a built-in method, which lasts for good
        return weakref.ref(lifetime_of)


def is_in_function(identity: Identity) -> bool:
    return identity is not None and identity[1] != 0


def is_outermost_forward(identity: Identity) -> bool:
    """Whether the running checkpoint lies in no other, and is not being recomputed."""
    if torch._C._current_graph_task_id() != -1:
        return False
    if (hooks := _top_hooks(False)) is None:
        return True
    torch._C._autograd._pop_saved_tensors_default_hooks()
    is_alone = _top_hooks(False) is None
    torch._C._autograd._push_saved_tensors_default_hooks(*hooks)
    return is_alone and not is_in_function(identity)


def recompute_through(runner: Runner, inner: FrameType, outer: FrameType) -> bool:
    """Have the checkpoints that began between two frames recompute through `runner`.

    Returns False if one of them cannot be reached.
    """
    reached = True
    for frame in _frames_between(inner, outer):
        if _is_function_forward(frame.f_code):
            reached &= _wrap_backward(runner, frame)
        elif frame.f_code.co_filename == _TORCH_CHECKPOINT and "gen" in frame.f_code.co_varnames:
            _wrap_recomputation(runner, frame.f_locals.get("gen"))
    return reached


def _frames_between(inner: FrameType | None, outer: FrameType) -> Iterator[FrameType]:
    while inner is not None and inner is not outer:
        yield inner
        inner = inner.f_back


@lru_cache(4096)
def _is_function_forward(code: CodeType) -> bool:
    """Whether `code` is the forward of a custom function, under any decorators."""
    kinds = [torch.autograd.Function]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return any(getattr(inspect.unwrap(x.forward), "__code__", None) == code for x in kinds)


def _wrap_backward(runner: Runner, forward: FrameType) -> bool:
    """Returns False for a function with `setup_context`, whose forward gets no context."""
    code = forward.f_code
    ctx = forward.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    if not isinstance(ctx, BackwardCFunction):
        return False
    vars(ctx).setdefault("apply", partial(_backward, runner, weakref.ref(ctx)))
    return True


def _backward(runner: Runner, reference: Any, *grads: Any) -> Any:
    ctx = reference()
    return runner(type(ctx).apply, ctx, *grads)


def _wrap_recomputation(runner: Runner, generator: Any) -> None:
    state = generator and generator.gi_frame.f_locals.get("new_frame")
    if state and not isinstance(state.recompute_fn, partial):
        state.recompute_fn = partial(runner, state.recompute_fn)
