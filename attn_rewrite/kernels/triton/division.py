"""How a problem is divided among programs. Reads shapes alone, and needs no Triton."""

import math

from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.schedule.band import Band
from attn_rewrite.kernels.schedule.derived import derived
from attn_rewrite.kernels.triton.arguments import Sharing, known
from attn_rewrite.kernels.triton.tiles import FEW, Card, Tiles
from attn_rewrite.spec.expr import QUERY_AXIS

_BLOCKS_PER_SPLIT = 4  # fewer would not fill the load pipeline
_CACHE = 2**24  # bytes of the card's shared cache to count on


def blocks_in(length: int, block: int) -> int:
    return -(-length // block)


def forward_sharing(problem: Problem) -> Sharing | None:
    """Where queries are few, the heads whose rows fill one block and read K and V once.

    They walk together, so they must also share the mask.
    """
    masked = derived(problem.spec).visible.axes
    numbered = enumerate(_group(problem), QUERY_AXIS - len(problem.batch))
    group = tuple(1 if axis in masked else n for axis, n in numbered)
    return _sharing(problem, group) if problem.queries <= FEW and math.prod(group) > 1 else None


def backward_sharing(problem: Problem, card: Card) -> Sharing:
    """The heads whose dK and dV one program sums, unless that would leave the card idle."""
    group = _group(problem)
    programs = math.prod(problem.batch) // math.prod(group) * blocks_in(problem.keys, 128)
    return _sharing(problem, group if programs >= card.processors else (1,) * len(group))


def splits(problem: Problem, band: Band, card: Card, tiles: Tiles, programs: int) -> int:
    """Among how many programs to divide each walk, where few queries would leave the card idle."""
    if band.diagonals or problem.queries > tiles.own:
        return 1
    blocks = min(problem.keys, band.oldest - band.youngest + tiles.own) // tiles.step
    return max(1, min(2 * card.processors // programs, blocks // _BLOCKS_PER_SPLIT))


def pairs(problem: Problem, band: Band) -> int:
    """About how many the kernels visit."""
    return problem.q.shape[:-1].numel() * min(problem.keys, band.oldest - band.youngest + 1)


def cohort(problem: Problem) -> int:
    """How many batch positions to work on at once, so that what they walk stays in cache."""
    row_bytes = problem.k.shape[-1] * problem.k.itemsize + problem.v.shape[-1] * problem.v.itemsize
    fitting = _CACHE // (row_bytes * max(problem.queries, problem.keys))
    return min(max(1, fitting), math.prod(problem.batch))


def _group(problem: Problem) -> tuple[int, ...]:
    sizes = zip(problem.batch, problem.k.shape, problem.v.shape, strict=False)
    return tuple(math.gcd(whole // k, whole // v) for whole, k, v in sizes)


def _sharing(problem: Problem, group: tuple[int, ...]) -> Sharing:
    groups = tuple(whole // n for whole, n in zip(problem.batch, group, strict=True))
    return Sharing(groups, tuple(map(known, group)), known(math.prod(group)))
