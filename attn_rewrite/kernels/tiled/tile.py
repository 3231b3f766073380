"""A tile of the score matrix: a box of batch entries, a stripe of rows, and some keys."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Box = tuple[range, ...]
Keys = range | Tensor  # a run of keys, or a list of them in ascending order


@dataclass(frozen=True)
class Tile:
    box: Box
    rows: range
    keys: Keys

    @property
    def shape(self) -> tuple[int, ...]:
        return (*map(len, self.box), len(self.rows), len(self.keys))

    def along(self, axis: int) -> Keys:
        return (*self.box, self.rows, self.keys)[axis]

    def positions(self, axis: int, device: torch.device) -> Tensor:
        """The int32 positions along `axis`, shaped to broadcast against the tile."""
        run = self.along(axis)
        if isinstance(run, range):
            run = torch.arange(run.start, run.stop, device=device)
        return run.int().view(-1, *[1] * (-1 - axis))

    def rows_of(self, x: Tensor) -> Tensor:
        """A view of this tile's part of `x`, which is [*batch, queries, ...]."""
        return x[tuple(slice(run.start, run.stop) for run in (*self.box, self.rows))]


def take(x: Tensor, dim: int, keys: Keys) -> Tensor:
    if isinstance(keys, range):
        return x.narrow(dim, keys.start, len(keys))
    return x.index_select(dim, keys)


def runs(whole: range, length: int) -> Iterator[range]:
    return (whole[start : start + length] for start in range(0, len(whole), length))


def boxes(whole: Box, groups: Sequence[int], entries: int) -> Iterator[Box]:
    """Cut `whole` into boxes of at most `entries`, last axis fastest.

    Along each axis, `groups` consecutive entries share their keys. A box holds whole groups, or
    lies inside one.
    """
    lengths: list[int] = []
    for run, group in zip(whole[::-1], groups[::-1], strict=True):
        length = max(1, min(len(run), entries // math.prod(lengths)))
        while length % group and group % length:
            length -= 1
        lengths.append(length)
        if length < len(run):
            entries = 0
    return itertools.product(*map(runs, whole, lengths[::-1]))
