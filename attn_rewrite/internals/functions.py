"""Custom autograd functions, at the least cost to the host."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def lean_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, for a function that no transform will see.

    It skips the checks for those, and the engine calls `backward` with no wrapper in between.
    """
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def save(ctx: Any, tensors: Sequence[Tensor | None]) -> None:
    """Save `tensors` for a backward that takes None, and not zeros, for a missing gradient."""
    ctx.to_save, ctx.materialize_grads = tensors, False


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()
