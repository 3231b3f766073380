"""The kernels compile for real cards. The interpreter accepts much that the compiler does not."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
from attn_rewrite.kernels.triton.offline import TARGETS

FEATURES = {
    "sm_90": [
        *("left_padding_half", "stored_causal", "decoding_stored_with_sink", "logsparse_composed"),
        *("logsparse_stored", "t5_buckets", "gates", "learned_scale_and_key_bias", "nan_to_zero"),
        *("float64_bias", "grouped_apart", "odd_widths", "one_pair", "float32_scores_half_values"),
    ],
    "sm_80": ["logsparse_composed", "stored_additive", "decoding_starved", "relative_table"],
    "sm_86": ["logsparse_both_ways", "softcap", "channels_first", "width_256"],
}


def python(*arguments, **variables):
    environment = {**os.environ, "TRITON_INTERPRET": "0", **variables}
    root = Path(__file__).parents[2]
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def compiled(*arguments, **variables):
    """Each kernel's name, shared memory and cache key."""
    return json.loads(python("-m", "tests.kernels.compilation", *arguments, **variables))


@pytest.mark.parametrize("family", TARGETS)
def test_shipped_tiles_fit(family):
    kernels = compiled("shipped", family)
    assert len(kernels) >= 18
    assert max(shared for _, shared, _ in kernels) <= TARGETS[family].shared_memory


@pytest.mark.parametrize("family", FEATURES)
def test_features(family):
    assert compiled("cases", family, 16, *FEATURES[family])


def test_core_features():
    """A quick sample of the above, for other versions of Triton."""
    names = ["left_padding_half", "decoding_stored_with_sink", "logsparse_composed", "t5_buckets"]
    kernels = {name for name, _, _ in compiled("cases", "sm_90", 16, *names)}
    assert kernels >= {"combine", "classify_blocks", "list_blocks", "tabulate", "key_gradients"}


def test_every_operation():
    assert compiled("every_operation", "sm_90")


def test_a_second_process_finds_the_same_kernels_and_no_others(tmp_path):
    def keys(*names, seed):
        variables = {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed}
        return [key for _, _, key in compiled("cases", "sm_80", 1, *names, **variables)]

    first = keys("float16", seed="1")
    second = keys("negative_scale", "float16", seed="2")
    assert second[3:] == first
    assert set(second[:3]).isdisjoint(first)


def test_a_new_length_of_the_same_alignment_compiles_nothing():
    names = ("cases", "sm_80")
    assert compiled(*names, 16, "float16") == compiled(*names, 48, "float16")


def test_compiler_report():
    lines = [line for line in python("-m", "bench.compiler_report").splitlines() if "|" in line]
    names, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    assert len(rows) == 18
    for row in (dict(zip(names, row, strict=True)) for row in rows):
        assert row["mask_ops"] == "0", row
        if row["type"] == "bfloat16":
            assert (row["product"], row["loads"], row["loop_spills"]) == ("wgmma", "TMA", "0"), row
            assert row["spilled"] == "0" or row["kernel"] != "forward", row


def test_tile_search_rehearses_and_resumes(tmp_path):
    output = tmp_path / "tiles.json"
    for done in 1, 2:
        python("-m", "bench.tune", "--rehearse", "--limit", 1, "--jobs", 1, "--output", output)
        (results,) = json.loads(output.read_text()).values()
        assert len(results) == done
        assert all("ms" in result for result in results.values())
