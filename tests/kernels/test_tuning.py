"""Under max-autotune the machine chooses the kernel, once."""

import os

import pytest
import torch

from attn_rewrite.kernels import tuning
from attn_rewrite.kernels.registry import KERNELS
from attn_rewrite.kernels.tiled import kernel as tiled
from attn_rewrite.kernels.triton import tiles
from tests.kernels.cases import CASES
from tests.kernels.test_determinism import deterministic
from tests.support import assert_fused, plain, qkv


@pytest.fixture
def timings(tmp_path, monkeypatch):
    """The choices that were timed. `tiled` wins, and `sdpa` comes second."""
    seen, seconds = [], tuning.seconds

    def rigged(choice, *args):
        seen.append(choice)
        return seconds(choice, *args) + {"tiled": 0, "sdpa": 10}.get(choice.kernel, 20)

    monkeypatch.setattr(tuning, "seconds", rigged)
    monkeypatch.setattr(tuning.compilers, "cache_directory", lambda: tmp_path)
    return seen


def tuned(n=37):
    torch.compiler.reset()
    return assert_fused(plain, *qkv(n), max_autotune=True).kernel


def test_the_fastest_is_kept_on_disk(timings, tmp_path):
    assert [tuned(), tuned()] == ["tiled"] * 2
    assert sorted(x.kernel for x in timings) == ["cpu", "sdpa", "tiled"]
    (saved,) = tmp_path.rglob("*.json")
    saved.write_text("{")
    assert [tuned(), tuned(38), len(timings)] == ["tiled", "tiled", 9]


def test_the_memos_unused_for_longest_are_deleted(timings, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_MEMOS", 2)
    memos = [tuning.Memo(CASES["causal"].problem(stretch=n), False, "auto") for n in (1, 2, 3)]
    for moment, n in enumerate((0, 1, 0, 2)):
        memos[n].keep(tuning.Choice("cpu"))
        os.utime(memos[n].path, (moment, moment))
    assert [bool(memo.recalled()) for memo in memos] == [True, False, True]


def test_the_fastest_must_be_right(timings, monkeypatch):
    wrong = tiled.KERNEL._replace(forward=lambda problem: [2 * x for x in tiled.forward(problem)])
    monkeypatch.setitem(KERNELS, "tiled", wrong)
    assert tuned() == "sdpa"


def test_no_timing_decides_what_must_repeat(timings):
    assert tuned() == "tiled"
    timings.clear()
    with deterministic():
        assert (tuned(), tuned(38), timings) == ("cpu", "cpu", [])


def test_nothing_is_timed_by_default(timings):
    assert (assert_fused(plain, *qkv()).kernel, timings) == ("cpu", [])


def test_a_setting_reaches_the_tiles_of_its_role():
    problem, card = CASES["causal"].problem(), tiles.Card("sm_90", 1)
    setting = tiles.knobs(problem, trains=True)[1][0]
    changed = tuning.Choice("triton", setting).applied(problem)
    before, after = (
        [tiles.choose(card, role, x, 999, sparse=False, uses_tma=False) for role in tiles.ROLES]
        for x in (problem, changed)
    )
    assert after == [before[0], tiles.Tiles(*setting[1:]), before[2]] != before
