"""Cutting the scores into stripes of rows, each with the keys that its rows' ages can reach."""

import math
from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.schedule.ages import visible_ages
from attn_rewrite.kernels.schedule.evaluate import Positions
from attn_rewrite.spec.expr import TRUE, Expr

CPU_SCORES, DEVICE_SCORES = 2**20, 2**24  # in a stripe: enough to hide the cost of each call
SKIPPING_ROWS = 128


def height(problem: Problem, keys: int) -> int:
    """The rows in a stripe of so many keys. Short inputs must save memory too."""
    entries = math.prod(problem.batch)
    most = CPU_SCORES if problem.q.device.type == "cpu" else DEVICE_SCORES
    scores = min(most, max(entries * problem.queries * problem.keys // 16, 2**12))
    return max(1, scores // (entries * keys))


def stripes(problem: Problem) -> Iterator[tuple[range, Positions]]:
    by_age, rows = problem.spec.visibility.by_age, range(problem.queries)
    # Skipping means looking for starved rows on the host, which a CUDA graph cannot do.
    if by_age is TRUE or (problem.q.is_cuda and torch.cuda.is_current_stream_capturing()):
        yield from fitted(problem, rows, range(problem.keys))
        return
    reach = _reach(by_age, problem.queries, problem.keys, tuple(problem.sizes))
    for start in rows[::SKIPPING_ROWS]:
        keys = reach[(reach >= -start) & (reach < problem.keys - start)] + start
        run = range(int(keys[0]), int(keys[-1]) + 1) if len(keys) else range(1)
        cheaper = keys.to(problem.q.device) if 0 < 2 * len(keys) < len(run) else run
        yield from fitted(problem, rows[start : start + SKIPPING_ROWS], cheaper)


def fitted(problem: Problem, rows: range, keys: Positions) -> Iterator[tuple[range, Positions]]:
    step = height(problem, len(keys))
    return ((rows[start : start + step], keys) for start in range(0, len(rows), step))


@lru_cache(64)
def _reach(by_age: Expr, queries: int, keys: int, sizes: tuple[int, ...]) -> Tensor:
    """The keys that the first stripe would see, if keys went on for ever in both directions."""
    ages = visible_ages(by_age, queries, keys, sizes).long()
    return (torch.arange(min(queries, SKIPPING_ROWS), device="cpu")[:, None] - ages).unique()
