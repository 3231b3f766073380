"""The calls that a recording makes up, so that each step is pure and gives one tensor."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_rewrite.internals import trees


class Item(NamedTuple):
    """One of a function's results."""

    function: Any
    n: int

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return trees.tree_leaves(self.function(*args, **kwargs))[self.n]


class Write(NamedTuple):
    """A copy of a tensor, changed by `function` through some views.

    Its arguments are the tensor, then the `(args, keyword values)` of each view and of `function`.
    """

    functions: tuple[Any, ...]  # the views, and last the one that writes
    keywords: tuple[tuple[str, ...], ...]  # of each

    def __call__(self, x: Tensor, *arguments: Any) -> Tensor:
        return self.in_place(x.clone(), *arguments)

    def in_place(self, x: Tensor, *arguments: Any) -> Tensor:
        part = x
        for function, names, (args, values) in zip(*self, arguments, strict=True):
            part = function(part, *args, **dict(zip(names, values, strict=True)))
        return x


def positions(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """0, 1, 2... along the one long axis of `shape`."""
    return torch.arange(math.prod(shape), dtype=dtype, device=device).view(shape)
