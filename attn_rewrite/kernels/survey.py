"""The shape of a problem's mask, read from a sample of its rows.

It guides the choice of kernel and the report. Results never depend on it.
"""

from dataclasses import dataclass, replace

import torch

from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.schedule.band import far_diagonals
from attn_rewrite.kernels.schedule.evaluate import Evaluator
from attn_rewrite.spec.algebra import all_of
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.expr import TRUE, walk

STRIPES, STRIPE_ROWS = 32, 16
BLOCK = 64  # keys
SCATTERED = 0.2  # at most this share of the pairs are visible, in the blocks that hold any


@dataclass(frozen=True)
class Pattern:
    density: float = 1.0  # padding apart
    causal: bool = False
    window: int | None = None  # the keys in a band that does not reach the first key
    scattered: bool = False
    diagonals: tuple[int, ...] = ()  # for Attention.diagonals
    empty_rows: bool = False

    def hinted(self, spec: Attention) -> Attention:
        """`spec` with what was seen of its stored mask."""
        stored = spec.visibility.by_pair
        if stored is TRUE:
            return spec
        # Floats in which nothing is hidden are a bias, and will be one on later calls too.
        is_bias = self.density == 1 and all(
            x.dtype.is_floating_point for x in walk(stored) if x.op == "load"
        )
        return replace(spec, diagonals=self.diagonals, scan=not is_bias, scattered=self.scattered)

    def __str__(self) -> str:
        shape = ["causal"] * self.causal + ["scattered"] * (self.scattered and not self.window)
        shape += [f"window {self.window}"] if self.window else []
        percent = f"{self.density:.0%}" if self.density >= 0.1 else f"{self.density:.1%}"
        return ", ".join([*(shape or ["mask"]), f"{percent} dense"]) if self.density < 1 else ""


def survey(problem: Problem) -> Pattern:
    visibility, queries, keys = problem.spec.visibility, problem.queries, problem.keys
    shape = all_of(visibility.by_age, visibility.by_pair)
    everything = all_of(shape, visibility.by_key)
    if everything is TRUE or not queries * keys:
        return Pattern()
    stripes = [range(queries)[n : n + STRIPE_ROWS] for n in range(0, queries, STRIPE_ROWS)]
    picks = torch.linspace(0, len(stripes) - 1, min(STRIPES, len(stripes)), device="cpu")
    seen, possible = torch.zeros(2, queries + keys - 1, device="cpu")  # by age, the oldest first
    occupied, empty_rows = 0, False
    for rows in (stripes[n] for n in picks.round().int().tolist()):
        values = Evaluator.over(problem, rows, range(keys))
        empty_rows |= not values(everything).any(-1).all()
        visible = values(shape)
        visible = visible.expand(*visible.shape[:-2], len(rows), keys).reshape(-1, len(rows), keys)
        visible = visible.any(0).cpu()
        occupied += len(rows) * min(keys, BLOCK * len((visible.any(0).nonzero() // BLOCK).unique()))
        for row, flags in zip(rows, visible, strict=True):
            seen[queries - 1 - row :][:keys] += flags
            possible[queries - 1 - row :][:keys] += 1

    ages = torch.arange(queries - 1, -keys, -1, device="cpu")
    used, regular = ages[seen > 0], ages[2 * seen > possible].flip(0).int()
    density = float(seen.sum() / possible.sum())
    if not len(used) or shape is TRUE:
        return Pattern(density, empty_rows=empty_rows)
    scattered = bool(seen.sum() <= SCATTERED * occupied)
    banded = used[0] < queries - 1 and len(regular) == len(used) == used[0] - used[-1] + 1
    return Pattern(
        density,
        causal=queries > 1 and int(used[-1]) in (0, queries - keys),
        window=len(used) if banded else None,
        scattered=scattered,
        diagonals=far_diagonals(regular) if len(regular) else (),
        empty_rows=empty_rows,
    )
