"""Predicted peaks at any length, each worked out once."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property

from attn_rewrite.inspection.capture import Capture
from attn_rewrite.inspection.runs import Run, measured, predicted
from attn_rewrite.inspection.workload import InspectionError, Workload
from attn_rewrite.options import Options
from attn_rewrite.report.data import Budget
from attn_rewrite.report.memory import curve
from attn_rewrite.report.memory.measure import room

Progress = Callable[[str], None]
_FAR = 2**20  # a model that takes this length is taken to have no limit


def at_length(length: int | None) -> str:
    return f" at length {length:,}" if length else ""


class Forecast:
    """From fake tensors."""

    def __init__(
        self, workload: Workload, target: str, options: Options, progress: Progress
    ) -> None:
        self.workload, self.target, self.progress = workload, target, progress
        self.options = replace(options, verify=False)
        self.original, self.rewritten = cache(self._original), cache(self._rewritten)

    def accepts(self, length: int) -> bool:
        try:
            self.original(length)
        except Exception:
            return False
        return True

    def plan(self, budget: int) -> Budget:
        start = self.workload.length
        assert start
        limit = None if self.accepts(_FAR) else self._limit(start)

        curves: dict[str, list[tuple[int, int]]] = {}

        def longest(side: str) -> int:
            seen: dict[int, int] = {}

            def peak(length: int) -> int:
                return seen.setdefault(length, getattr(self, side)(length).peak)

            end = curve.longest(peak, budget, start, limit or curve.LONGEST)
            # The search leaps, so the line between its probes is filled in from their parabola.
            between = (start << n for n in range((end // start).bit_length()))
            line = curve.through({n: seen[n] for n in _spread_out(sorted(seen))})
            points = {n: max(1, round(line(n))) for n in between} | seen
            curves[side] = sorted((n, size) for n, size in points.items() if n <= end)
            return end

        before, after = longest("original"), longest("rewritten")
        return Budget(budget, before, after, limit if limit in (before, after) else None, curves)

    def _limit(self, start: int) -> int:
        """The longest input that the model takes, which is most often a power of two."""
        while 2 * start < _FAR and self.accepts(2 * start):
            start *= 2
        if not self.accepts(start + 1):
            return start
        return curve.last_true(self.accepts, start, 2 * start)

    def _original(self, length: int | None) -> Run:
        self.progress(f"predicting the original{at_length(length)}")
        return predicted(self.workload.at(length), self.target)

    def _rewritten(self, length: int | None) -> Run:
        self.progress(f"predicting the rewritten model{at_length(length)}")
        run = predicted(self.workload.at(length), self.target, Capture(self.options))
        if any(site.rewritten for site in run.sites):
            return run
        return replace(run, peak=self.original(length).peak)


class Extrapolation(Forecast):
    """From real runs on short inputs, for a model that fake tensors cannot follow."""

    def __init__(
        self,
        workload: Workload,
        target: str,
        options: Options,
        progress: Progress,
        why: str,
        top: int,
    ) -> None:
        """`top` is the longest input to compile."""
        super().__init__(workload, target, options, progress)
        self.why, self.top = why, top

    def accepts(self, length: int) -> bool:
        return True

    def _original(self, length: int | None) -> Run:
        return Run(_along(self._original_points, length))

    def _rewritten(self, length: int | None) -> Run:
        return Run(min(_along(self._rewritten_points, length), self.original(length).peak))

    @cached_property
    def _original_points(self) -> dict[int, int]:
        """The last three of a doubling run of lengths, since the scores must have taken over."""
        given = self.workload.length
        if not given or not self.workload.has_values:
            raise InspectionError("the model cannot run on fake tensors, nor on a shorter input")
        top = min(max(given, 4), 1024)
        points: dict[int, int] = {}
        for length in (top >> n for n in (4, 3, 2, 1, 0) if top >> n):
            if len(points) >= 3 and _along(points, length) > min(room(self.workload.device), 2**31):
                break
            self.progress(f"measuring the original{at_length(length)}")
            points[length] = measured(self.workload.at(length)).peak
            points = dict(list(points.items())[-3:])
        return points

    @cached_property
    def _rewritten_points(self) -> dict[int, int]:
        """Two for a line if every site is rewritten, and otherwise a third for a parabola."""
        top = min(self.top, max(self._original_points))
        points = {}
        for length in (top, top // 2, top // 4):
            self.progress(f"measuring the rewritten model{at_length(length)}")
            run = measured(self.workload.at(length), Capture(self.options))
            points[length] = run.peak
            if not any(site.rewritten for site in run.sites):
                return self._original_points
            if len(points) == 2 and all(site.rewritten for site in run.sites):
                break
        return points


def _spread_out(lengths: list[int]) -> list[int]:
    """The first, the last, and the one furthest from both."""
    first, last = lengths[0], lengths[-1]
    return [first, last, max(lengths, key=lambda n: min(n / first, last / n))]


def _along(points: dict[int, int], length: int | None) -> int:
    """The curve through `points`, which beyond them grows at least in a straight line."""
    assert length
    value = curve.through(points)(length)
    if length > max(points):
        value = max(value, curve.through(dict(sorted(points.items())[-2:]))(length))
    return max(1, math.ceil(value))
