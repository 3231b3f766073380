"""A thread's working memory, which the host takes from PyTorch's allocator."""

import math

import torch

from attn_rewrite.kernels.cpu.arguments import Scratch
from attn_rewrite.kernels.cpu.language import F32, Array, Value

LINE = 64  # bytes in a cache line


def staggered(words: int) -> int:
    """A row's length as an odd number of lines, so that a column spreads over the cache's sets."""
    return words | LINE // 4


class Arena:
    """Lays arrays out one after another."""

    def __init__(self, base: Array) -> None:
        self.base, self.size = base, 0

    def take(self, *shape: int, dtype: torch.dtype = F32) -> Array:
        strides = [math.prod(shape[n + 1 :]) for n in range(len(shape))]
        taken, size = self.base[self.size].view(dtype, *strides), math.prod(shape) * dtype.itemsize
        self.size += size + -size % LINE
        return taken


class Memory:
    """The sizes of the fixed part and of a slot are found by generating the kernel."""

    def __init__(self, base: Array, scratch: Scratch) -> None:
        self.fixed = Arena(base)
        self._scratch, self._slots = scratch, [Arena(base)]

    def slot(self, n: Value) -> Arena:
        """Each call starts afresh, so the same `take`s give the same arrays."""
        self._slots.append(
            Arena(self.fixed.base[self._scratch.fixed + n * self._scratch.slot].view(torch.uint8))
        )
        return self._slots[-1]

    @property
    def slot_size(self) -> int:
        return max(arena.size for arena in self._slots)
