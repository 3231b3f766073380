"""The kernels compile and launch for real cards. The interpreter accepts much that those do not."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attn_rewrite.kernels.triton import tiles

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real driver is in the way")

FEATURES = {
    "sm_90": [
        *("left_padding_half", "stored_causal", "decoding_stored_with_sink", "logsparse_composed"),
        *("logsparse_stored", "t5_buckets", "gates", "learned_scale_and_key_bias", "nan_to_zero"),
        *("float64_bias", "grouped_apart", "odd_widths", "one_pair", "float32_scores_half_values"),
    ],
    "sm_80": ["logsparse_composed", "stored_additive", "decoding_starved", "relative_table"],
    "sm_86": ["logsparse_both_ways", "softcap", "channels_first", "width_256"],
    "sm_100": ["left_padding_half", "stored_causal"],
}


def python(*arguments, **variables):
    environment = {**os.environ, "TRITON_INTERPRET": "0", **variables}
    root = Path(__file__).parents[2]
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def compiled(*arguments, **variables):
    """What a job of `compilation` prints."""
    return json.loads(python("-m", "tests.kernels.compilation", *arguments, **variables))


@pytest.mark.slow
@pytest.mark.parametrize("family", tiles.TABLE)
def test_shipped_tiles_fit(family):
    kernels = compiled("shipped", family)
    assert len(kernels) >= 18
    assert [x for x in kernels if x["refusal"]] == []


@pytest.mark.slow
@pytest.mark.parametrize("family", FEATURES)
def test_features(family):
    assert not compiled("cases", family, 16, *FEATURES[family])[-1]["refusal"]


@pytest.mark.parametrize("family", ["sm_90", pytest.param("sm_80", marks=pytest.mark.slow)])
def test_stored_dropout_compiles_once_for_any_rate_and_length(family):
    assert compiled("stored_dropout", family) == [10, 4, True]


def test_core_features():
    """A quick sample of the above, for other versions of Triton."""
    names = ["left_padding_half", "decoding_stored_with_sink", "logsparse_composed", "t5_buckets"]
    kernels = {x["name"] for x in compiled("cases", "sm_90", 16, *names)}
    assert kernels >= {"combine", "classify_panels", "list_panels", "tabulate", "key_gradients"}


def test_core_features_sum_groups_of_heads():
    assert compiled("summed_groups")[-1]["name"] == "key_gradients"


def test_core_features_launch_nothing_miscompiled():
    assert compiled("narrow_widths") == [[], []]
    assert compiled("miscompiled") == [[True, "a fault"], [False, None]]


@pytest.mark.slow
def test_every_operation():
    assert compiled("every_operation", "sm_90")


@pytest.mark.slow
def test_a_second_process_finds_the_same_kernels_and_no_others(tmp_path):
    def keys(*names, seed):
        variables = {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed}
        return [x["key"] for x in compiled("cases", "sm_80", 1, *names, **variables)]

    first = keys("float16", seed="1")
    second = keys("negative_scale", "float16", seed="2")
    assert second[3:] == first
    assert set(second[:3]).isdisjoint(first)


def test_a_binary_is_unloaded_only_when_nothing_can_launch_it():
    assert compiled("evictions") == {
        "with scripts": [0, 1, 2, 3],
        "without": [0, 1, 2, 3],  # launches of 1 may still be queued
        "while capturing": [0, 1, 2, 3, 4],
        "waits": [[0, 1, 2, 3, 4]],
        "afterwards": [0, 3, 4, 5],  # 3 has just been evicted, and goes at the next wait
    }


def test_a_sweep_of_lengths_compiles_few_kernels():
    counts = compiled("compilations").values()
    assert all(0 < n <= most for n, most in zip(counts, (3, 6, 12), strict=True)), counts


@pytest.mark.slow
def test_main_loops_use_the_hardware():
    rows = compiled("report", "shipped")
    assert len(rows) == 18
    for row in rows:
        assert row["mask_ops"] == 0, row
        if row["type"] == "bfloat16":
            # At width 256, the dK/dV tiles that are quickest on an H100 reload one register.
            reloads = int((row["width"], row["kernel"]) == (256, "dkv"))
            assert (row["product"], row["loads"]) == ("wgmma", "TMA"), row
            assert row["loop_spills"] <= reloads, row
            assert row["spilled"] == 0 or row["kernel"] != "forward", row


@pytest.mark.slow
def test_widths_40_and_72_load_whole_vectors():
    assert {(x["loads"], x["loop_spills"]) for x in compiled("report", "widths")} == {
        ("async 16 B", 0)
    }
