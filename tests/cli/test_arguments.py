import subprocess
import sys

import pytest

from attn_rewrite.cli.arguments import InputSpec, input_spec, parser


@pytest.mark.parametrize("text", ["8x512x512", "8,512,512", "[8, 512, 512]", "(8, 512, 512)"])
def test_shapes_read_alike(text):
    assert input_spec(text) == InputSpec(shape=(8, 512, 512))


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("mask=8x512:bool", InputSpec("mask", (8, 512), "bool")),
        ("[2, 9]:long", InputSpec(None, (2, 9), "int64")),
        ("lengths=[8]", InputSpec("lengths", (8,))),
        ("causal=True", InputSpec("causal", value=True)),
        ("window=8", InputSpec("window", value=8)),
        ("scale=0.5", InputSpec("scale", value=0.5)),
        ("scale=1e-3", InputSpec("scale", value=0.001)),
        ("2x8kx64", InputSpec(None, (2, 8192, 64))),
        ("2x1,024x64", InputSpec(None, (2, 1024, 64))),
        ("2x3xNxN", InputSpec(None, (2, 3, 1024, 1024), marked=(2, 3))),
    ],
)
def test_names_dtypes_and_literals(text, spec):
    assert input_spec(text) == spec


@pytest.mark.parametrize(
    ("text", "lengths"),
    [
        ("1,024", [1024]),
        ("512,1,024,16,384", [512, 1024, 16384]),
        ("5,472, 141,312", [5472, 141312]),
        ("64,128,256", [64, 128, 256]),
        ("[512, 8k]", [512, 8192]),
    ],
)
def test_lengths_as_people_and_reports_write_them(text, lengths):
    assert parser().parse_args(["inspect", "model.py", "--lengths", text]).lengths == lengths


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--input", "8xbig"], "not a shape"),
        (["--input", "8x0x4"], "not a shape"),
        (["--input", "8x4:text"], "bfloat16"),
        (["--budget", "24"], "24GB"),
        (["--lengths", "1,-2"], "512,2048"),
        (["--device", "gpu"], "cuda"),
        (["--logsparse-window", "4"], "--approximate"),
    ],
)
def test_a_bad_flag_gets_one_line(cli, arguments, cause):
    result = cli("model.py", *arguments)
    assert (result.code, result.out) == (2, "")
    assert cause in result.err and result.err.count("\n") == 1


def test_help_warns_of_execution_and_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "attn_rewrite.cli", "inspect", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "executed" in result.stdout
    assert "argparse" in imported and "torch" not in imported
