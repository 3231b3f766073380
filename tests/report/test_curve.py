import pytest

from attn_rewrite.report.memory.curve import last_true, longest

CURVES = {
    "parabola": lambda n: 2**22 + 4096 * n + 128 * n * n,
    "line": lambda n: 2**22 + 98304 * n,
    "flat, then a parabola": lambda n: max(2**29, 64 * n * n),
    "stairs": lambda n: 2**27 * (n // 1000),
}


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.parametrize("start", [1, 512, 100_000])
def test_the_search_ends_just_below_the_budget(name, start):
    peak, budget = CURVES[name], 2**30
    exact = last_true(lambda n: peak(n) <= budget, 0, 2**24)
    assert 0.99 * exact <= longest(peak, budget, start) <= exact


@pytest.mark.parametrize("name", ["parabola", "line"])
def test_a_smooth_curve_takes_few_probes(name):
    probes = []
    longest(lambda n: probes.append(n) or CURVES[name](n), 24 * 2**30, 1024)
    assert len(probes) <= 6


def test_nothing_fits_and_everything_fits():
    assert longest(CURVES["line"], 2**20, 512) == 0
    assert longest(CURVES["line"], 2**40, 512, limit=1001) == 1001
