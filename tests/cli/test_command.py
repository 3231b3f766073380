import re
import sys
import textwrap
from pathlib import Path

import pytest

from attn_rewrite.inspection import study
from attn_rewrite.kernels.tiled import kernel as tiled
from tests.support import break_kernels

EXAMPLE = Path(__file__).parents[2] / "examples" / "standard_attention.py"
SMALL = "--input", "2x64x32"
MIXES_ROWS = """
import torch

def attention(q, k, v):
    return (q @ k.mT).softmax(-1).cumsum(-2) @ v
"""


def test_the_readme_command(cli, monkeypatch):
    monkeypatch.chdir(EXAMPLE.parents[1])
    (command,) = re.findall(r"^attn-rewrite inspect (.*)", Path("README.md").read_text(), re.M)
    result = cli(*command.split())
    assert (result.code, result.err) == (0, "")
    assert re.search(r"scale, padding, dropout +\S+ +yes", result.out)


def test_a_file_needs_no_flags(cli):
    result = cli(str(EXAMPLE))
    assert (result.code, result.err) == (0, "")
    assert "1 of 1 site rewritten, 1 verified" in result.out
    assert "inferred from the first layer" in result.out
    assert max(map(len, result.out.splitlines())) <= 100


def test_json_is_clean_whatever_the_model_prints(cli, write):
    write("""
        import argparse, os
        argparse.ArgumentParser().parse_args()
        print("from Python")
        os.write(1, b"from below Python")
        if __name__ == "__main__":
            Attention().cuda()
    """)
    result = cli("model.py", "--json")
    (site,), memory = result.json["sites"], result.json["memory"]
    assert site["rewritten"] is site["verified"] is memory["measured"] is True
    assert memory["original_bytes"] > 5 * memory["rewritten_bytes"]
    assert "from Python" in result.err and "from below Python" in result.err


def test_named_inputs_dtype_and_training(cli, write):
    write()
    flags = "--input", "mask=2x64", "--dtype", "bf16", "--train", "--json"
    report = cli("model.py", *SMALL, *flags).json
    assert report["setup"]["inputs"] == ["x 2x64x32 bfloat16", "mask 2x64 bool"]
    assert report["setup"]["train"] and report["sites"][0]["verified"]
    assert "padding" in report["sites"][0]["recognised"]
    assert not report["sites"][0]["findings"]


def test_get_inputs(cli, write):
    write("def get_inputs(): return [torch.randn(3, 40, 32)]")
    assert cli("model.py", "--json").json["sites"][0]["shape"] == [3, 2, 40, 40]


def test_a_mask_that_adds_an_axis_is_pointed_out(cli, write):
    write()
    result = cli("model.py", *SMALL, "--input", "2x64x64")
    assert "Findings" in result.out and "broadcasts the scores" in result.out


def test_a_fill_that_overflows_is_not_blamed_on_the_input(cli, write):
    write()
    result = cli("model.py", *SMALL, "--input", "mask=2x64", "--dtype", "fp16")
    assert result.code == 1 and "masked_fill" in result.err
    assert "overflows float16" in result.err or sys.version_info < (3, 11)  # no notes on errors


def test_a_size_beyond_any_machine_is_predicted_and_verified_shorter(cli, write):
    write()
    report = cli("model.py", "--input", "8x4194304x32", "--json").json
    assert report["memory"]["measured"] is False
    assert report["memory"]["original_bytes"] == pytest.approx(2 * 16 * 4 * 2**44, rel=0.01)
    assert report["sites"][0]["shape"] == [8, 2, 2**22, 2**22]
    assert report["sites"][0]["verified"] and report["verified_length"] == 512


def test_lengths_budget_and_plot(cli, write):
    pytest.importorskip("matplotlib")
    write()
    flags = "--lengths", "128,1048576", "--budget", "1GB", "--plot", "memory.png"
    report = cli("model.py", *SMALL, *flags, "--json").json
    assert [(x["length"], x["measured"]) for x in report["lengths"]] == [(128, 1), (2**20, 0)]
    assert 5600 < report["budget"]["original_length"] < 5793  # 2 copies of 2x2xNxN floats
    assert report["budget"]["rewritten_length"] > 100_000
    for side, curve in report["budget"]["curves"].items():
        assert curve[-1][0] == report["budget"][f"{side}_length"]
        assert 0.95 * 2**30 < curve[-1][1] <= 2**30
    assert Path("memory.png").read_bytes().startswith(b"\x89PNG")


def test_a_huge_batch_is_verified_on_a_small_one(cli, write, monkeypatch):
    write()
    shapes, measured = [], study.measured
    monkeypatch.setattr(
        study, "measured", lambda w, *x: shapes.append(w.first_shape) or measured(w, *x)
    )
    assert cli("model.py", "--input", "100000x100000x32", "--json").json["sites"][0]["verified"]
    assert shapes == [[8, 512, 32]] * 2


def test_marked_axes_are_the_ones_scaled(cli, write):
    write()
    report = cli("model.py", "--input", "NxNx32", "--lengths", "16,1k", "--predict", "--json").json
    assert [x["shape"] for x in report["lengths"]] == [[16, 16, 32], [1024, 1024, 32]]


def test_missing_arguments_get_a_stub_that_works_once_filled_in(cli, write):
    source = """
        class Net(Attention):
            def __init__(self, opt):
                super().__init__(opt.width)
    """
    write(source)
    result = cli("model.py")
    message, stub = result.err.split("\n", 1)
    assert (result.code, "opt=..." in message) == (2, False)
    stub = stub.replace("opt=...", "opt=type('Options', (), {'width': 32})")
    write(textwrap.dedent(source) + stub.replace("1024, ...", "40, 32"))
    assert cli("model.py", "--json").json["sites"][0]["shape"] == [2, 2, 40, 40]


def test_the_approximation_reports_what_it_costs(cli, write):
    write()
    narrow, wide = (
        cli(
            "model.py", *SMALL, "--approximate", "logsparse", "--logsparse-window", n, "--json"
        ).json
        for n in ("2", "40")
    )
    assert narrow["sites"][0]["approximate"] and narrow["sites"][0]["verified"]
    assert narrow["sites"][0]["weight_lost"] > 0.5 > wide["sites"][0]["weight_lost"]
    assert narrow["output_error"] > wide["output_error"] > 0.01


def test_an_unfused_site_fails_only_under_strict(cli, write):
    write(MIXES_ROWS, base="")
    inputs = ["--input", "2x2x32x8"] * 3
    lenient, strict = cli("model.py", *inputs), cli("model.py", *inputs, "--strict")
    assert (lenient.code, strict.code) == (0, 4)
    assert "[not-row-wise]" in strict.out and "Findings" not in strict.out


def test_a_mismatch_has_its_own_exit_code(cli, write, monkeypatch):
    break_kernels(monkeypatch, forward=lambda problem: [x * 2 for x in tiled.forward(problem)])
    write()
    result = cli("model.py", *SMALL)
    assert result.code == 3 and "FAILED" in result.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input", "2x64x31"], "it does take --input 2x1024x32"),
        (["--input", "y=2x64x32"], "the model takes x, mask"),
        ([*SMALL, "--plot", "absent/memory.png"], "--plot"),
        ([*SMALL, "--input", "2x64x64", "--kernel", "sdpa"], "kernel='sdpa' cannot run"),
    ],
)
def test_our_errors_are_one_line(cli, write, flags, message):
    write()
    result = cli("model.py", *flags)
    assert (result.code, result.out) == (2, "")
    assert message in result.err and result.err.count("\n") == 1


@pytest.mark.parametrize(
    "source",
    [
        "{}['\\x1b[2J']",
        "import not_installed_anywhere",
        "class Net(Attention):\n def forward(self, x): return self.typo(x)",
        "class Net(Attention):\n def forward(self, x): raise RuntimeError('\\x1b[2J')",
    ],
)
def test_the_models_errors_show_its_own_traceback(cli, write, source):
    write(source)
    result = cli("model.py", *SMALL)
    assert (result.code, result.out) == (1, "")
    assert 'model.py", line' in result.err
    assert "attn_rewrite" not in result.err and "\x1b" not in result.err


@pytest.mark.pretrained
def test_a_model_from_the_hub(cli):
    pytest.importorskip("transformers")
    target = "hf:distilbert/distilbert-base-uncased(n_layers=2)"
    report = cli(target, "--input", "1x64", "--input", "attention_mask=1x64", "--json").json
    assert [site["verified"] for site in report["sites"]] == [True, True]
