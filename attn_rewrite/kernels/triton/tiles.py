"""Tile sizes for each card and kernel, and smaller ones for when shared memory runs short."""

from functools import cache
from typing import Literal, NamedTuple

import torch

from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.schedule.derived import derived
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.expr import KEY_AXIS, QUERY_AXIS, TRUE, walk

Role = Literal["forward", "dq", "dkv"]
ROLES: tuple[Role, ...] = ("forward", "dq", "dkv")
SMALLEST = 16  # of any side of a tensor-core product
FEW = SMALLEST  # so many positions fit one block, whatever the tiles


class Tiles(NamedTuple):
    """A program owns `own` positions of one axis, and walks the other `step` at a time."""

    own: int  # queries, or keys in the dK/dV kernel
    step: int
    stages: int
    warps: int
    registers: int | None = None  # a cap for each thread, which lets two programs share a processor

    def __str__(self) -> str:
        return ",".join(str(n) for n in self if n is not None)

    def smaller(self) -> "Tiles | None":
        """The next to try when these need more shared memory than the card has."""
        if self.stages > 2:
            return self._replace(stages=self.stages - 1)
        if self.step > SMALLEST and 2 * self.step >= self.own:
            return self._replace(step=self.step // 2)
        if self.own > SMALLEST:
            return Tiles(self.own // 2, self.step, self.stages, 4)
        return self._replace(stages=1) if self.stages > 1 else None

    @property
    def faults_on_hopper(self) -> bool:
        """Two warp groups then take 8 columns each, and Triton 3.6's code reads a bad address."""
        return (self.own, self.step, self.warps) == (64, SMALLEST, 8)

    def without_wgmma(self) -> "Tiles | None":
        """The next to try when these were miscompiled. Hopper's own product takes 64 rows."""
        return Tiles(32, min(self.step, 64), self.stages, 4) if self.own >= 64 else None


class Card(NamedTuple):
    family: str  # a key of TABLE
    processors: int

    @property
    def has_tma(self) -> bool:
        return self.family in ("sm_90", "sm_100")

    @property
    def precision(self) -> str:
        """How tensor cores make a float32 product. On Hopper six parts are quicker, and closer."""
        return "bf16x6" if self.family == "sm_90" else "tf32x3"


def _row(*tiles: tuple[int, int, int, int]) -> dict[Role, Tiles]:
    return {role: Tiles(*each) for role, each in zip(ROLES, tiles, strict=True)}


# family -> (bytes per element, widest head) -> tiles for forward, dQ and dK/dV
TABLE: dict[str, dict[tuple[int, int], dict[Role, Tiles]]] = {
    "sm_90": {  # measured on an H100. The other families' are only known to compile and fit.
        (2, 64): _row((64, 64, 3, 4), (64, 64, 3, 4), (64, 64, 3, 4)),
        (2, 128): _row((64, 64, 3, 4), (64, 64, 2, 4), (64, 64, 2, 4)),
        (2, 256): _row((128, 64, 2, 8), (64, 64, 2, 4), (64, 64, 2, 8)),
        (4, 64): _row((128, 64, 2, 8), (128, 64, 2, 8), (64, 64, 2, 4)),
        (4, 128): _row((128, 64, 2, 8), (128, 32, 1, 8), (128, 32, 1, 8)),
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
    "sm_89": {  # as much shared memory, spent on longer steps
        (2, 64): _row((128, 64, 3, 4), (128, 32, 3, 4), (64, 64, 3, 4)),
        (2, 128): _row((128, 64, 2, 8), (64, 64, 2, 4), (64, 32, 3, 4)),
        (2, 256): _row((64, 32, 2, 8), (32, 32, 2, 4), (32, 32, 2, 8)),
        (4, 64): _row((64, 32, 2, 4), (64, 16, 2, 4), (64, 16, 2, 4)),
        (4, 128): _row((32, 16, 2, 4), (32, 16, 2, 4), (32, 16, 2, 8)),
        (4, 256): _row((16, 16, 2, 4), (16, 16, 1, 4), (16, 16, 1, 4)),
    },
    "sm_100": {  # products accumulate in tensor memory, of which a program has 512 columns
        (2, 64): _row((128, 128, 3, 4), (128, 64, 3, 4), (128, 64, 3, 4)),
        (2, 128): _row((128, 64, 3, 8), (128, 64, 2, 8), (128, 32, 3, 8)),
        (2, 256): _row((128, 32, 2, 8), (64, 32, 2, 8), (32, 32, 2, 8)),
        (4, 64): _row((128, 32, 2, 8), (64, 32, 2, 4), (64, 16, 2, 4)),
        (4, 128): _row((32, 32, 2, 4), (32, 32, 2, 8), (32, 16, 2, 8)),
        (4, 256): _row((32, 16, 2, 8), (16, 16, 2, 4), (16, 16, 2, 8)),
    },
    "sm_120": {  # 99 KB again, in two stages
        (2, 64): _row((128, 64, 2, 4), (64, 64, 2, 4), (64, 64, 2, 4)),
        (2, 128): _row((128, 64, 2, 8), (64, 32, 2, 4), (64, 32, 2, 4)),
        (2, 256): _row((64, 32, 2, 8), (32, 32, 2, 4), (32, 32, 2, 8)),
        (4, 64): _row((64, 16, 2, 4), (64, 16, 2, 4), (64, 16, 2, 4)),
        (4, 128): _row((32, 16, 2, 4), (32, 16, 2, 4), (32, 16, 2, 8)),
        (4, 256): _row((16, 16, 2, 4), (16, 16, 1, 4), (16, 16, 1, 4)),
    },
}
# Hopper, in half precision. (widest head, role) -> tiles
# With registers to spare: descriptors hold the addresses, and nothing is read for each pair.
LEAN: dict[tuple[int, Role], Tiles] = {
    (64, "forward"): Tiles(64, 128, 2, 4),
    (64, "dq"): Tiles(64, 128, 3, 4),
    (64, "dkv"): Tiles(64, 128, 2, 4),
}
# Where a bias takes the shared memory that would let two smaller programs share a processor
LOADING: dict[tuple[int, Role], Tiles] = {
    (128, "forward"): Tiles(128, 64, 3, 8),
    (128, "dq"): Tiles(128, 64, 3, 8),
}
# Where addresses and a mask on the padding columns would spill. These have not been timed.
RAGGED: dict[tuple[int, Role], Tiles] = {(128, "dkv"): Tiles(64, 32, 3, 4)}


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card("sm_90", 1)  # the interpreter runs one program at a time
    if not is_present(device):
        return Card("sm_90", 132)  # memory is being predicted for a card elsewhere
    card = torch.cuda.get_device_properties(device)
    kin = f"sm_{card.major}{card.minor}", {10: "sm_100", 12: "sm_120"}.get(card.major, "sm_86")
    return Card(next(family for family in kin if family in TABLE), card.multi_processor_count)


def is_present(device: torch.device) -> bool:
    """A fake tensor may name a card that this machine lacks."""
    return torch.cuda.is_available() and (device.index or 0) < torch.cuda.device_count()


def panel(spec: Attention) -> int:
    """The side of the squares in a block map. A narrow band is worth following more closely."""
    return 64 if spec.diagonals else 128


def padded(width: int) -> int:
    return max(SMALLEST, 1 << (width - 1).bit_length())


def choose(
    card: Card, role: Role, problem: Problem, owned: int, *, sparse: bool, uses_tma: bool
) -> Tiles:
    """The first tiles to try, where the axis that programs own has length `owned`."""
    q, v, spec, facts = problem.q, problem.v, problem.spec, derived(problem.spec)
    width, mapped = (
        max(64, padded(max(q.shape[-1], v.shape[-1]))),
        spec.visibility.by_pair is not TRUE,
    )
    tiles = TABLE[card.family][max(q.itemsize, v.itemsize), width][role]
    if card.family == "sm_90" and q.itemsize == v.itemsize == 2:
        loads = (x for x in walk(facts.score) if x.op == "load")
        if any({QUERY_AXIS, KEY_AXIS} <= x.axes for x in loads):
            tiles = LOADING.get((width, role), tiles)
        elif uses_tma and not (facts.weighted or mapped):
            tiles = LEAN.get((width, role), tiles)
        elif not uses_tma and q.shape[-1] % SMALLEST:
            tiles = RAGGED.get((width, role), tiles)
    if sparse:  # the band is narrow, and each diagonal holds two slabs in registers
        tiles = Tiles(
            min(tiles.own, 32, 4096 // width), min(tiles.step, 32), min(tiles.stages, 2), 4
        )
    for start in range(0, len(spec.tuning), 5):
        number, own, step, stages, warps = spec.tuning[start : start + 5]
        tiles = Tiles(own, step, stages, warps) if ROLES[number] == role else tiles
    if mapped:
        tiles = tiles._replace(own=min(tiles.own, panel(spec)), step=min(tiles.step, panel(spec)))
    # Each size of block is another compilation, and a stored mask already doubles those.
    if owned <= FEW and (role == "forward" or not mapped):
        return Tiles(FEW, min(tiles.step, 64), tiles.stages, 4)
    if role == "forward" and problem.queries <= FEW and tiles.own > 64:  # the rows are packed
        return Tiles(64, tiles.step, tiles.stages, 4)
    return tiles


def knobs(problem: Problem, trains: bool) -> list[list[tuple[int, ...]]]:
    """For each role, the tiles next to the table's, after the role's number."""
    q, v = problem.q, problem.v
    width = max(64, padded(max(q.shape[-1], v.shape[-1])))
    shipped = TABLE[card_of(q.device).family][max(q.itemsize, v.itemsize), width]
    found: list[list[tuple[int, ...]]] = []
    for number, role in enumerate(ROLES if trains else ROLES[:1]):
        own, step, stages, warps, _ = shipped[role]
        near = [(own, 2 * step, 2, warps), (own, step // 2, stages + 1, warps)]
        near += [
            (2 * own, step, stages, 8),
            (own // 2, step, stages, 4),
            (own, step, stages, 12 - warps),
        ]
        found.append([(number, *x) for x in near if SMALLEST <= min(x[:2]) <= max(x[:2]) <= 128])
    return found
