"""Tile sizes for each card and kernel, and smaller ones for when shared memory runs short."""

from functools import cache
from typing import Literal, NamedTuple

import torch

Role = Literal["forward", "dq", "dkv"]
ROLES: tuple[Role, ...] = ("forward", "dq", "dkv")
SMALLEST = 16  # of any side of a tensor-core product


class Tiles(NamedTuple):
    """A program owns `own` positions of one axis, and walks the other `step` at a time."""

    own: int  # queries, or keys in the dK/dV kernel
    step: int
    stages: int
    warps: int

    def smaller(self) -> "Tiles | None":
        """The next to try when these need more shared memory than the card has."""
        if self.stages > 2:
            return self._replace(stages=self.stages - 1)
        if self.step > SMALLEST and 2 * self.step >= self.own:
            return self._replace(step=self.step // 2)
        if self.own > SMALLEST:
            return self._replace(own=self.own // 2, warps=4)
        return self._replace(stages=1) if self.stages > 1 else None


class Card(NamedTuple):
    family: str  # a key of TABLE
    processors: int


def _row(*tiles: tuple[int, int, int, int]) -> dict[Role, Tiles]:
    return {role: Tiles(*each) for role, each in zip(ROLES, tiles, strict=True)}


# family -> (bytes per element, widest head) -> tiles for forward, dQ and dK/dV
TABLE: dict[str, dict[tuple[int, int], dict[Role, Tiles]]] = {
    "sm_90": {
        (2, 64): _row((128, 64, 3, 8), (128, 64, 3, 8), (128, 64, 3, 8)),
        (2, 128): _row((128, 64, 3, 8), (128, 64, 3, 8), (128, 32, 3, 8)),
        (2, 256): _row((128, 32, 3, 8), (128, 32, 2, 8), (64, 32, 2, 8)),
        (4, 64): _row((128, 32, 3, 8), (128, 32, 2, 8), (128, 16, 2, 8)),
        (4, 128): _row((128, 32, 2, 8), (32, 32, 2, 4), (32, 16, 2, 4)),
        (4, 256): _row((32, 16, 2, 4), (16, 16, 2, 4), (16, 16, 2, 4)),
    },
    "sm_80": {
        (2, 64): _row((128, 64, 3, 4), (64, 64, 3, 4), (64, 64, 3, 4)),
        (2, 128): _row((128, 64, 3, 8), (128, 32, 3, 8), (64, 32, 3, 4)),
        (2, 256): _row((64, 32, 2, 4), (64, 32, 2, 8), (32, 32, 2, 8)),
        (4, 64): _row((64, 32, 2, 4), (64, 32, 2, 4), (64, 16, 2, 4)),
        (4, 128): _row((64, 16, 2, 4), (32, 16, 2, 4), (32, 16, 2, 4)),
        (4, 256): _row((16, 16, 2, 4), (16, 16, 2, 4), (16, 16, 2, 4)),
    },
    "sm_86": {  # and every other card with 99 KB of shared memory
        (2, 64): _row((128, 64, 3, 4), (64, 64, 3, 4), (64, 64, 3, 4)),
        (2, 128): _row((128, 32, 3, 8), (64, 32, 3, 4), (64, 32, 3, 4)),
        (2, 256): _row((64, 32, 2, 4), (32, 32, 2, 4), (32, 32, 2, 8)),
        (4, 64): _row((64, 32, 2, 4), (64, 32, 2, 4), (64, 16, 2, 4)),
        (4, 128): _row((32, 16, 2, 4), (32, 16, 2, 4), (32, 16, 2, 4)),
        (4, 256): _row((16, 16, 2, 4), (16, 16, 1, 4), (16, 16, 1, 4)),
    },
}


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card("sm_90", 1)  # the interpreter runs one program at a time
    card = torch.cuda.get_device_properties(device)
    family = {(8, 0): "sm_80", (9, 0): "sm_90", (10, 0): "sm_90"}.get((card.major, card.minor))
    return Card(family or "sm_86", card.multi_processor_count)


def padded(width: int) -> int:
    return max(SMALLEST, 1 << (width - 1).bit_length())


def choose(card: Card, role: Role, itemsize: int, width: int, owned: int, sparse: bool) -> Tiles:
    """The first tiles to try, where the axis that programs own has length `owned`."""
    tiles = TABLE[card.family][itemsize, max(64, padded(width))][role]
    if sparse:  # the band is narrow, and each diagonal holds two slabs in registers
        own = min(tiles.own, 4096 // max(64, padded(width)))
        tiles = Tiles(own, min(tiles.step, 32), min(tiles.stages, 2), 4)
    for own in SMALLEST, 64:
        if owned <= own < tiles.own:
            return tiles._replace(own=own, warps=4)
    return tiles
