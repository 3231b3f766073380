"""A call's arguments, apart from the tensors and numbers among them."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

Template = tuple[Hashable, ...]  # the names of the keywords, then a pattern for each argument
_CONSTANTS = {bool, str, type(None), type(...)}
_CONSTANTS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}


class UnsupportedError(TypeError):
    """An argument may change before the call is made, or cannot be compared."""


def split_arguments(
    args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Template, list[Tensor], tuple[Any, ...]]:
    """Split arguments into a hashable template, their tensors and their numbers.

    `(x, [2, 3]), {"keepdim": True}` gives the tensors `[x]`, the numbers `(2, 3)` and the template
    `(("keepdim",), Tensor, (list, int, int), (None, True))`.
    """
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    patterns = _patterns((*args, *kwargs.values()) if kwargs else args, tensors, numbers)
    return (tuple(kwargs), *patterns), tensors, tuple(numbers)


def join_arguments(
    template: Template, tensors: Sequence[Any], numbers: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `split_arguments`. Anything may stand for a tensor or a number."""
    keywords: Any = template[0]
    next_tensor, next_number = iter(tensors), iter(numbers)
    values = [_value(pattern, next_tensor, next_number) for pattern in template[1:]]
    positional = len(values) - len(keywords)
    return values[:positional], dict(zip(keywords, values[positional:], strict=True))


def _patterns(values: Sequence[Any], tensors: list[Tensor], numbers: list[Any]) -> list[Hashable]:
    patterns: list[Any] = []
    for x in values:
        kind = x.__class__
        if kind is int or (kind is float and 0 < abs(x) < math.inf):
            numbers += (x,)
            patterns += (kind,)
        elif kind in _CONSTANTS:
            patterns += ((None, x),)
        elif Tensor in kind.__mro__:
            tensors += (x,)
            patterns += (Tensor,)
        elif kind is float:  # as text, since NaN differs from itself and -0.0 equals 0.0
            patterns += ((float, repr(x)),)
        elif kind is slice:
            patterns += ((slice, *_patterns((x.start, x.stop, x.step), tensors, numbers)),)
        elif isinstance(x, list | tuple):
            patterns += ((list if kind is list else tuple, *_patterns(x, tensors, numbers)),)
        elif isinstance(x, numpy.generic) and x.dtype.char in "?bhilqBHILQefd":  # real, to 64 bits
            patterns += _patterns([x.item()], tensors, numbers)
        else:
            raise UnsupportedError
    return patterns


def _value(pattern: Any, tensors: Iterator[Any], numbers: Iterator[Any]) -> Any:
    if not isinstance(pattern, tuple):
        return next(tensors if pattern is Tensor else numbers)
    kind, *parts = pattern
    if kind is None:
        return parts[0]
    if kind is float:
        return float(parts[0])
    parts = [_value(part, tensors, numbers) for part in parts]
    return slice(*parts) if kind is slice else kind(parts)
