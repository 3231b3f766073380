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
    registers: int | None = None  # a cap for each thread, which lets two programs share a processor

    def smaller(self) -> "Tiles | None":
        """The next to try when these need more shared memory than the card has."""
        if self.stages > 2:
            return self._replace(stages=self.stages - 1)
        if self.step > SMALLEST and 2 * self.step >= self.own:
            return self._replace(step=self.step // 2)
        if self.own > SMALLEST:
            return Tiles(self.own // 2, self.step, self.stages, 4)
        return self._replace(stages=1) if self.stages > 1 else None


class Card(NamedTuple):
    family: str  # a key of TABLE
    processors: int


def _row(*tiles: tuple[int, int, int, int]) -> dict[Role, Tiles]:
    return {role: Tiles(*each) for role, each in zip(ROLES, tiles, strict=True)}


# family -> (bytes per element, widest head) -> tiles for forward, dQ and dK/dV
TABLE: dict[str, dict[tuple[int, int], dict[Role, Tiles]]] = {
    "sm_90": {
        (2, 64): _row((128, 64, 3, 8), (64, 64, 3, 4), (64, 64, 3, 4)),
        (2, 128): _row((128, 64, 3, 8), (128, 64, 3, 8), (128, 32, 3, 8)),
        (2, 256): _row((128, 32, 3, 8), (128, 32, 2, 8), (64, 32, 2, 8)),
        (4, 64): _row((128, 32, 3, 8), (128, 32, 2, 8), (128, 16, 2, 8)),
        (4, 128): _row((128, 32, 2, 8), (32, 32, 2, 8), (32, 32, 2, 8)),
        (4, 256): _row((32, 32, 2, 8), (16, 32, 2, 8), (16, 16, 2, 8)),
    },
    "sm_80": {
        (2, 64): _row((128, 64, 3, 4), (64, 64, 3, 4), (64, 64, 3, 4)),
        (2, 128): _row((128, 32, 3, 8), (128, 32, 3, 8), (64, 32, 3, 4)),
        (2, 256): _row((64, 32, 2, 8), (64, 32, 2, 8), (32, 32, 2, 8)),
        (4, 64): _row((64, 16, 3, 4), (64, 16, 2, 4), (64, 16, 2, 4)),
        (4, 128): _row((32, 16, 2, 4), (32, 16, 2, 4), (32, 16, 2, 8)),
        (4, 256): _row((16, 16, 2, 4), (16, 16, 2, 4), (16, 16, 2, 4)),
    },
    "sm_86": {  # 99 KB of shared memory, and so safe for any card not listed
        (2, 64): _row((128, 64, 3, 4), (64, 64, 3, 4), (64, 64, 3, 4)),
        (2, 128): _row((128, 32, 3, 8), (64, 32, 3, 4), (64, 32, 3, 4)),
        (2, 256): _row((64, 32, 2, 8), (32, 32, 2, 4), (32, 32, 2, 8)),
        (4, 64): _row((64, 16, 3, 4), (64, 16, 2, 4), (64, 16, 2, 4)),
        (4, 128): _row((32, 16, 2, 4), (32, 16, 2, 4), (32, 16, 2, 8)),
        (4, 256): _row((16, 16, 2, 4), (16, 16, 1, 4), (16, 16, 1, 4)),
    },
}
# For kernels with registers to spare: descriptors hold their addresses, and their full blocks do
# nothing to a score but scale it. (widest head, role) -> tiles
LEAN: dict[tuple[int, Role], Tiles] = {
    (64, "forward"): Tiles(128, 64, 3, 8, registers=128),
    (128, "forward"): Tiles(128, 128, 3, 8),
    (128, "dkv"): Tiles(128, 64, 3, 8),
}


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card("sm_90", 1)  # the interpreter runs one program at a time
    card = torch.cuda.get_device_properties(device)
    family = f"sm_{card.major}{card.minor}"
    return Card(family if family in TABLE else "sm_86", card.multi_processor_count)


def padded(width: int) -> int:
    return max(SMALLEST, 1 << (width - 1).bit_length())


def choose(
    card: Card, role: Role, itemsize: int, width: int, owned: int, *, sparse: bool, lean: bool
) -> Tiles:
    """The first tiles to try, where the axis that programs own has length `owned`."""
    width = max(64, padded(width))
    tiles = TABLE[card.family][itemsize, width][role]
    if lean:
        tiles = LEAN.get((width, role), tiles)
    if sparse:  # the band is narrow, and each diagonal holds two slabs in registers
        tiles = Tiles(min(tiles.own, 4096 // width), min(tiles.step, 32), min(tiles.stages, 2), 4)
    for own in SMALLEST, 64:
        if owned <= own < tiles.own:
            return Tiles(own, tiles.step, tiles.stages, 4)
    return tiles
