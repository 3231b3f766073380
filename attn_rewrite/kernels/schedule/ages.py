"""Masks that depend on age alone, read on the host in O(length) with no device work."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from attn_rewrite.internals import dispatch
from attn_rewrite.kernels.schedule.evaluate import Evaluator
from attn_rewrite.spec.expr import AGE, Expr


def at_ages(expr: Expr, ages: Tensor, sizes: Sequence[int]) -> Tensor:
    """An expression of `age`, sizes and constants, at each of the int32 `ages`."""
    return Evaluator({AGE: ages}, ages.device, sizes)(expr).expand(ages.shape)


@lru_cache(64)
def visible_ages(by_age: Expr, queries: int, keys: int, sizes: tuple[int, ...]) -> Tensor:
    """The ages that occur and that `by_age` leaves visible: ascending, on the CPU, read-only."""
    with dispatch.real_tensors():
        ages = torch.arange(1 - keys, queries, dtype=torch.int32, device="cpu")
        return ages[at_ages(by_age, ages, sizes)]
