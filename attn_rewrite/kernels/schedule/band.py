"""Dividing the visible ages between a dense band and single diagonals, on the host."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from attn_rewrite.kernels.schedule.ages import visible_ages
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.expr import TRUE

# A pair on a diagonal reads a key and a value for itself alone, off the tensor cores. This is
# its estimated price, in pairs of a masked block.
DIAGONAL_COST = 32
MAX_DIAGONALS = 64  # they travel as kernel arguments


@dataclass(frozen=True)
class Band:
    """Every visible pair has an age in `youngest..oldest` or in `diagonals`."""

    youngest: int
    oldest: int
    has_full_blocks: bool  # `by_age` holds throughout the band
    diagonals: tuple[int, ...] = ()


def far_diagonals(visible_ages: Tensor, cost: int = DIAGONAL_COST) -> tuple[int, ...]:
    """Those of the ascending ages that are cheaper read one by one than inside the band.

    Empty when skipping blocks is cheapest.
    """
    if len(visible_ages) < 2:
        return ()
    # Keeping ages[i..j] in the band costs ages[j] - ages[i] + cost * (i - j) + a constant,
    # which is level[j] - level[i]. Ties go to the wider band.
    ages = visible_ages.long()
    level = ages - cost * torch.arange(len(ages), device=ages.device)
    price = level - level.cummax(0).values
    last = len(ages) - 1 - int(price.flip(0).argmin())
    first = int(level[: last + 1].argmax())
    far = (*ages[:first].tolist(), *ages[last + 1 :].tolist())
    return far if len(far) <= MAX_DIAGONALS else ()


@lru_cache(256)
def band_of(spec: Attention, queries: int, keys: int, sizes: tuple[int, ...]) -> Band:
    visibility = spec.visibility
    hinted: tuple[int, ...] = ()
    if visibility.by_pair is not TRUE:
        hinted = tuple(sorted(set(spec.diagonals), key=abs)[:MAX_DIAGONALS])
    if visibility.by_age is TRUE:
        return Band(1 - keys, queries - 1, True, hinted)
    ages = visible_ages(visibility.by_age, queries, keys, sizes)
    if far := far_diagonals(ages):
        ages = ages[~torch.isin(ages, ages.new_tensor(far))]
    if not len(ages):
        return Band(queries, -keys, False)
    youngest, oldest = int(ages[0]), int(ages[-1])
    return Band(youngest, oldest, len(ages) == oldest - youngest + 1, far or hinted)
