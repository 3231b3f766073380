"""A call's arguments, apart from the tensors and numbers among them."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

_CONSTANTS = (bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


class UnsupportedError(TypeError):
    """An argument may change before the call is made, or cannot be compared."""


class Template(NamedTuple):
    shape: Hashable

    def filled(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        return _filled(self.shape, iter(tensors), iter(numbers))


def taken_apart(args: Any, kwargs: Any, kind: type) -> tuple[Template, list[Any], list[Any]]:
    """The template, the instances of `kind`, and the numbers."""
    tensors: list[Any] = []
    numbers: list[Any] = []

    def shape(x: Any) -> Hashable:
        if isinstance(x, kind):
            tensors.append(x)
            return torch.Tensor
        if isinstance(x, _CONSTANTS):
            return (None, x)
        if isinstance(x, int | float):
            numbers.append(x)
            return int if isinstance(x, int) else float
        if isinstance(x, slice):
            return slice, *map(shape, (x.start, x.stop, x.step))
        if isinstance(x, dict):
            return dict, *map(shape, x.items())
        if isinstance(x, list | tuple):
            return list if isinstance(x, list) else tuple, *map(shape, x)
        raise UnsupportedError

    return Template(shape((args, kwargs))), tensors, numbers


def _filled(shape: Any, tensors: Iterator[Any], numbers: Iterator[Any]) -> Any:
    if not isinstance(shape, tuple):
        return next(tensors if shape is torch.Tensor else numbers)
    kind, *parts = shape
    if kind is None:
        return parts[0]
    parts = [_filled(part, tensors, numbers) for part in parts]
    return slice(*parts) if kind is slice else kind(parts)
