"""Cutting the score matrix into tiles, leaving out the keys that a tile's rows cannot see.

A tile holds every visible key of its rows, so its softmax is complete and nothing is carried
from tile to tile. Stored masks are read on every call, so a plan is never stale.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from attn_rewrite.kernels.ages import visible_ages
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.tiled.evaluate import Evaluator, any_row, span
from attn_rewrite.kernels.tiled.tile import Box, Keys, Tile, boxes, runs
from attn_rewrite.spec.algebra import all_of
from attn_rewrite.spec.expr import TRUE, Expr

CPU_TILE = 2**18  # scores per thread: 1 MB, the size of a core's cache
DEVICE_TILE = 2**24  # large enough to hide the cost of launching kernels
DENSE_ROWS, SKIPPING_ROWS, GATHERING_ROWS = 256, 128, 32
GATHER_COST = 1.5  # of a gathered key, against one in a run


class Plan:
    """With `gather`, a tile lists its visible keys. Otherwise it spans them."""

    def __init__(self, problem: Problem, gather: bool = False, backward: bool = False) -> None:
        self.problem, self.gather = problem, gather
        visibility = problem.spec.visibility
        # Skipping reads values on the host, which would stall a GPU.
        skips = gather or problem.q.device.type == "cpu"
        self.by_age = visibility.by_age if skips else TRUE
        self.stored = all_of(visibility.by_key, visibility.by_pair) if skips else TRUE
        self.evaluator = Evaluator(problem, [self.stored])
        self.groups = [q // k for q, k in zip(problem.batch, problem.k.shape[:-2], strict=True)]
        self.batch: Box = tuple(map(range, problem.batch))

        on_cpu = problem.q.device.type == "cpu"
        budget = CPU_TILE * torch.get_num_threads() if on_cpu else DEVICE_TILE
        # Short inputs must save memory too, and backward holds several tiles at once.
        scores = math.prod(problem.q.shape[:-1]) * problem.keys
        share = scores // 16 if backward and scores > 2**20 else scores // 4
        self.budget = min(budget, max(share, 2**12))
        banded = self.by_age is not TRUE or visibility.by_pair is not TRUE
        self.height = GATHERING_ROWS if gather else SKIPPING_ROWS if banded else DENSE_ROWS
        self.height = max(1, min(self.height, 4 * budget // problem.keys, self.budget // 64))

    def __iter__(self) -> Iterator[Tile]:
        for rows in runs(range(self.problem.queries), self.height):
            yield from self.stripe(rows)

    def stripe(self, rows: range) -> Iterator[Tile]:
        keys = self._by_age(rows)
        if self.stored is not TRUE and self.stored.axes <= {-2, -1}:
            keys = self._by_stored(Tile(self.batch, rows, keys))
        for tile in self._fitted(Tile(self.batch, rows, keys)):
            shared = self.stored.axes <= {-2, -1}
            yield tile if shared else Tile(tile.box, tile.rows, self._by_stored(tile))

    def densely(self, tile: Tile) -> Iterator[Tile]:
        """The same rows over every key."""
        return self._fitted(Tile(tile.box, tile.rows, range(self.problem.keys)))

    def _fitted(self, tile: Tile) -> Iterator[Tile]:
        width = max(1, len(tile.keys))
        for rows in runs(tile.rows, max(DENSE_ROWS // 8, self.budget // width)):
            for box in boxes(tile.box, self.groups, self.budget // (len(rows) * width)):
                yield Tile(box, rows, tile.keys)

    def _by_age(self, rows: range) -> Keys:
        problem = self.problem
        if self.by_age is TRUE:
            return range(problem.keys)
        shape = self.by_age, problem.queries, problem.keys, tuple(problem.sizes)
        if self.gather:
            # Row r sees key r - age, so the stripe sees a fixed set of keys, shifted.
            keys = _reach(*shape, len(rows)) + rows.start
            return self._cheaper(keys[(keys >= 0) & (keys < problem.keys)].to(problem.q.device))
        ages = visible_ages(*shape)
        if not len(ages):
            return range(0)
        return range(
            max(0, rows.start - int(ages[-1])), min(problem.keys, rows.stop - int(ages[0]))
        )

    def _by_stored(self, tile: Tile) -> Keys:
        def narrowed() -> Keys:
            flags, keys = any_row(self.evaluator(self.stored)), tile.keys
            if not self.gather:
                inside = span(flags)
                return keys[inside.start : inside.stop]
            found = flags.nonzero()[:, 0]
            return self._cheaper(found + keys.start if isinstance(keys, range) else keys[found])

        if not len(tile.keys):
            return tile.keys
        return self.evaluator.at(tile).shared("keys", self.stored, narrowed)

    @staticmethod
    def _cheaper(keys: Tensor) -> Keys:
        run = range(int(keys[0]), int(keys[-1]) + 1) if len(keys) else range(0)
        return keys if len(keys) < len(run) / GATHER_COST else run


@lru_cache(64)
def _reach(by_age: Expr, queries: int, keys: int, sizes: tuple[int, ...], height: int) -> Tensor:
    """The keys that rows 0 to `height` would see, if keys went on for ever in both directions."""
    ages = visible_ages(by_age, queries, keys, sizes).long()
    return (torch.arange(height, device="cpu")[:, None] - ages).unique()
