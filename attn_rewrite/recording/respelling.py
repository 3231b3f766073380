"""Other spellings of calls, which take no more than a shape or a type from one of their tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Spelling = tuple[Any, Any, dict[str, Any]]  # a function, its arguments and its keywords


def _shaped_as(method: Any, x: Tensor, other: Tensor) -> Spelling:
    return method, (x, other.shape), {}


def _type_as(x: Tensor, other: Tensor) -> Spelling:
    return Tensor.to, (x, other.device, other.dtype), {}


def _to(x: Tensor, *args: Any, **kwargs: Any) -> Spelling:
    if args and isinstance(other := args[0], Tensor):
        return Tensor.to, (x, other.device, other.dtype, *args[1:]), kwargs
    return Tensor.to, (x, *args), kwargs


def _new(factory: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Spelling:
    inherited = {"dtype": x.dtype, "device": x.device}
    return factory, args, inherited | {name: y for name, y in kwargs.items() if y is not None}


def _einsum(*args: Any) -> Spelling:
    """The operands may come in one list."""
    is_listed = len(args) == 2 and isinstance(args[1], list | tuple)
    return torch.einsum, (args[0], *args[1]) if is_listed else args, {}


NEW_TENSORS = {
    getattr(Tensor, f"new_{x}"): getattr(torch, x) for x in ("zeros", "ones", "full", "empty")
}
RESPELLINGS: dict[Any, Callable[..., Spelling]] = {
    Tensor.expand_as: partial(_shaped_as, Tensor.expand),
    Tensor.view_as: partial(_shaped_as, Tensor.view),
    Tensor.reshape_as: partial(_shaped_as, Tensor.reshape),
    Tensor.type_as: _type_as,
    Tensor.to: _to,
    Tensor.new_tensor: partial(_new, torch.tensor),
    **{method: partial(_new, factory) for method, factory in NEW_TENSORS.items()},
    torch.einsum: _einsum,
}
