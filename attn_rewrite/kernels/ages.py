"""Masks that depend on age alone, read on the host in O(length) with no device work."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from attn_rewrite import internals
from attn_rewrite.spec.expr import Expr, walk
from attn_rewrite.spec.functions import compute


def at_ages(expr: Expr, ages: Tensor, sizes: Sequence[int]) -> Tensor:
    """An expression of `age`, sizes and constants, at each of the int32 `ages`."""
    values: dict[Expr, Tensor] = {}
    for part in walk(expr):
        if part.op == "age":
            values[part] = ages
        elif part.op in ("const", "size"):
            number = sizes[part.number] if part.op == "size" else part.constant
            assert number is not None
            values[part] = torch.full((), number, dtype=part.dtype, device=ages.device)
        else:
            values[part] = compute(part, [values[arg] for arg in part.args])
    return values[expr].expand(ages.shape)


@lru_cache(64)
def visible_ages(by_age: Expr, queries: int, keys: int, sizes: tuple[int, ...]) -> Tensor:
    """The ages that occur and that `by_age` leaves visible: ascending, on the CPU, read-only."""
    with internals.real_tensors():
        ages = torch.arange(1 - keys, queries, dtype=torch.int32, device="cpu")
        return ages[at_ages(by_age, ages, sizes)]
