"""Which large tensors the model has made itself, as opposed to those that it was given.

A mask that the caller passes is the caller's memory, and so is a copy of it. One that grew out of
smaller tensors is the model's, and keeps it quadratic. Only its history tells them apart, and that
may lie in another graph or module than the attention that reads it.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.internals import ambient
from attn_rewrite.kernels.storage import distinct
from attn_rewrite.shapes.pairwise import LEAST_MASK

# By storage, so that views count too: the call that made it, as a message names it
_makers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def note_maker(x: Any, maker: str | None) -> None:
    """Note that the call `maker` made `x`, or a tensor that `x` is a copy of."""
    if maker is not None and has_storage(x):
        _makers[x.untyped_storage()] = maker


def maker_of(x: Any) -> str | None:
    """The call that made `x`. None if the model was given it."""
    return _makers.get(x.untyped_storage()) if _makers and has_storage(x) else None


def maker_of_mask(x: Any) -> str | None:
    """As `maker_of`, for a mask or a bias that is large enough to count."""
    maker = maker_of(x)
    return maker if maker and distinct(x).numel() >= LEAST_MASK else None


def first_maker(tensors: Sequence[Tensor]) -> str | None:
    """The maker of the first of `tensors` that the model has made."""
    return next(filter(None, map(maker_of, tensors)), None)


def has_storage(x: Any) -> bool:
    """Whether `x` is a dense tensor whose memory can be asked for."""
    return isinstance(x, Tensor) and not torch.nn.parameter.is_lazy(x) and ambient.has_storage(x)
