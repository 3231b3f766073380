"""Activation checkpoints in eager code."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.checkpoint import _CheckpointFrame


def around_recomputation(context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Have the non-reentrant checkpoint that is running, if any, recompute inside `context()`."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    closure = (hooks[0].__closure__ or ()) if hooks and inspect.isfunction(hooks[0]) else ()
    for frame in (cell.cell_contents for cell in closure):
        if isinstance(frame, _CheckpointFrame) and not hasattr(frame.recompute_fn, "context"):
            frame.recompute_fn = _inside(context, frame.recompute_fn)


def _inside(context: Callable[[], AbstractContextManager[Any]], function: Any) -> Any:
    def call(*args: Any) -> Any:
        with context():
            return function(*args)

    call.context = context  # type: ignore[attr-defined]
    return call
