"""One call's spec and tensors: what every kernel takes, and what backward gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, get_args

import torch
from torch import Tensor

from attn_rewrite.spec.attention import Attention

Result = Literal["out", "q", "k", "v"]
RESULTS: tuple[Result, ...] = get_args(Result)


@dataclass(slots=True)  # never changed; freezing it would slow every call
class Problem:
    """Tensors may have any strides.

    Each batch size of `k` and `v` divides the query's, and consecutive positions share an entry:
    that is both broadcasting and grouped heads. `q` and `k` have one dtype, and the result `v`'s.
    """

    spec: Attention
    q: Tensor  # [*batch, queries, width], with at least one batch axis
    k: Tensor  # [*batch, keys, width], where sharing makes batch sizes smaller
    v: Tensor  # [*batch, keys, value width], likewise
    sink: Tensor | None = None  # [*batch, queries]: a logit that joins the softmax with no value
    operands: Sequence[Tensor] = ()  # what `load` reads
    sizes: Sequence[int] = ()  # what `size` reads
    # For the output, dQ, dK and dV in turn, the order in memory of every axis but the last, which
    # is always innermost. Empty when all four are contiguous.
    layout: Sequence[int] = ()

    @property
    def batch(self) -> torch.Size:
        return self.q.shape[:-2]

    @property
    def queries(self) -> int:
        return self.q.shape[-2]

    @property
    def keys(self) -> int:
        return self.k.shape[-2]

    def like_on(self, device: str) -> "Problem":
        """With empty tensors of the same shapes, strides and types."""
        q, k, v, *operands = (like_on(x, device) for x in (self.q, self.k, self.v, *self.operands))
        sink = None if self.sink is None else like_on(self.sink, device)
        return replace(self, q=q, k=k, v=v, sink=sink, operands=operands)

    def order(self, result: Result) -> tuple[int, ...]:
        """The axes of the output or of a gradient, outermost first."""
        return _order(tuple(self.layout), self.q.ndim, result)

    def new_output(self) -> Tensor:
        """[*batch, queries, value width]"""
        return self._new(self.v, (*self.q.shape[:-1], self.v.shape[-1]), "out")

    def new_gradient(self, of: Result) -> Tensor:
        x: Tensor = getattr(self, of)
        return self._new(x, x.shape, of)

    def _new(self, like: Tensor, shape: Sequence[int], result: Result) -> Tensor:
        return like.new_empty_strided(shape, dense_strides(shape, self.order(result)))

    def new_statistics(self) -> Tensor:
        """[2, *batch, queries], contiguous: a shift and a total for each row.

        The softmax is exp(score - shift) / total. A row of -inf has a total of 0. The two stay
        apart because one float32 logsumexp loses log(keys) beside a fill of -1e9.
        """
        return self.q.new_empty((2, *self.q.shape[:-1]), dtype=torch.float32)


@dataclass(frozen=True)
class Gradients:
    """Each has its input's shape. The op gives it its input's dtype and the problem's layout."""

    q: Tensor
    k: Tensor
    v: Tensor
    sink: Tensor | None
    operands: dict[int, Tensor]  # one for each operand asked for


@lru_cache(1024)
def _order(layout: tuple[int, ...], rank: int, result: Result) -> tuple[int, ...]:
    start = (rank - 1) * RESULTS.index(result)
    return *(layout[start : start + rank - 1] or range(rank - 1)), rank - 1


def dense_strides(shape: Sequence[int], order: Sequence[int] = ()) -> list[int]:
    """The strides of a tensor without gaps. `order` has its axes, outermost first, if permuted."""
    strides, step = [1] * len(shape), 1
    for axis in (order or range(len(shape)))[::-1]:
        strides[axis], step = step, step * shape[axis]
    return strides


def spread(x: Tensor, batch: Sequence[int]) -> Tensor:
    """Keys or values with their shared entries repeated up to `batch`."""
    for dim, size in enumerate(batch):
        if x.shape[dim] not in (1, size):
            x = x.repeat_interleave(size // x.shape[dim], dim)
    return x.expand(*batch, -1, -1)


def summed(gradient: Tensor, x: Tensor) -> Tensor:
    """The gradient of `x`, from that of `spread(x)`."""
    for dim, size in enumerate(() if gradient.shape == x.shape else x.shape[:-2]):
        if gradient.shape[dim] != size:
            gradient = gradient.unflatten(dim, (size, -1)).sum(dim + 1)
    return gradient


def size_of(*tensors: Tensor) -> int:
    """In bytes."""
    return sum(x.numel() * x.element_size() for x in tensors)


def like_on(x: Tensor, device: str) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
