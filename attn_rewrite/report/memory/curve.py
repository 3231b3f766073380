"""Peak memory as a function of length: nearly a parabola, and costly to evaluate."""

import math
from collections.abc import Callable, Mapping

LONGEST = 2**24


def through(points: Mapping[int, int]) -> Callable[[int], float]:
    """The polynomial through `points`."""

    def value(length: int) -> float:
        return sum(
            peak * math.prod((length - other) / (at - other) for other in points if other != at)
            for at, peak in points.items()
        )

    return value


def last_true(holds: Callable[[int], bool], low: int, high: int) -> int:
    """Bisect, given that `holds(low)` and not `holds(high)`."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def longest(peak: Callable[[int], int], budget: int, start: int, limit: int = LONGEST) -> int:
    """The longest length up to `limit` whose peak is within `budget`, rounded down by under 1%.

    Each probe goes where the curve through the nearest probes so far meets the budget.
    """
    known: dict[int, int] = {}
    fits, exceeds, probe = 0, limit + 1, min(start, limit)
    while fits < probe < exceeds:
        known[probe] = peak(probe)
        fits, exceeds = (probe, exceeds) if known[probe] <= budget else (fits, probe)
        if len(known) == 1:
            guess = 2 * fits if fits else exceeds // 2
        else:
            nearest = sorted(known, key=lambda length: abs(known[length] - budget))[:3]
            guess = _crossing(through({n: known[n] for n in nearest}), budget, fits, exceeds)
        if len(known) > 8:  # the curve is no parabola here
            guess = (fits + exceeds) // 2
        probe = min(max(_rounded(guess), _rounded(fits) + _step(fits)), limit)
        if probe >= exceeds:
            probe = _rounded(exceeds - 1)
    return fits


def _crossing(curve: Callable[[int], float], budget: int, low: int, high: int) -> int:
    reach = min(high, 256 * max(low, 1)) if low else high
    return last_true(lambda length: curve(length) <= budget, low, reach)


def _step(length: int) -> int:
    """A power of two, since some models take only multiples of a block."""
    return 2 ** max(0, length.bit_length() - 8)


def _rounded(length: int) -> int:
    return length - length % _step(length)
