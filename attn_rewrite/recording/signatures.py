"""Telling a call's arguments from others by their rough sizes and their flags."""

from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.internals import dispatch, dynamo
from attn_rewrite.recording.tensor import ORDINARY


def signature_of(args: Any, kwargs: Any, is_training: bool) -> Hashable:
    """The same in both passes of a checkpoint. None if a size is a symbol, or ragged."""
    parts: list[Any] = [is_training]
    try:
        with dispatch.no_functions():
            _describe((*args, *kwargs.values()) if kwargs else args, parts, _rounded)
    except (TypeError, AttributeError, RuntimeError):
        return None
    return tuple(parts)


def shapes_in(args: Any, kwargs: Any) -> list[torch.Size]:
    """The exact shapes that a signature has rounded."""
    parts: list[Any] = []
    with dispatch.no_functions():
        _describe((*args, *kwargs.values()), parts, lambda sizes: sizes)
    return [x for x in parts if isinstance(x, torch.Size)]


def _describe(values: Iterable[Any], parts: list[Any], rounded: Callable[[Any], Any]) -> None:
    """Add to `parts` what tells `values` from others."""
    for x in values:
        kind = x.__class__
        if x is None or kind is bool:
            parts += (x,)
        elif Tensor in kind.__mro__:
            parts += (kind in ORDINARY, x.device, rounded(x.shape))
        elif kind is int:
            parts += (rounded((x,)),)
        elif isinstance(x, tuple | list):
            parts += (rounded((len(x),)),)
            _describe(x[:16], parts, rounded)
        elif isinstance(x, dict):
            _describe(x.values(), parts, rounded)


@lru_cache(4096)
def _rounded(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Each size down to its first three binary digits, so that decoding meets few signatures."""
    dropped = [max(size.bit_length() - 3, 0) for size in sizes]
    return tuple(size >> n << n for size, n in zip(sizes, dropped, strict=True))


dynamo.never_compile(signature_of, shapes_in)
