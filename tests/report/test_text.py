import json
import math

import pytest

from attn_rewrite.report.data import Budget, Peaks, Setup, SiteReport
from attn_rewrite.report.report import Report
from attn_rewrite.report.units import format_bytes, parse_bytes


def site(module, **changes):
    fields = {"rewritten": True, "kernel": "tiled", "verified": True, "error": 1e-7} | changes
    return SiteReport(module, "/src/net.py", 12, [2, 8, 64, 64], "float32", **fields)


def test_identical_layers_fold_and_show_their_worst_error():
    sites = [site(f"layers.{n}.attn2", error=n * 1e-7) for n in range(6)]
    text = str(Report([*sites, site("layers.6.attn2", recognised=["causal"])]))
    assert "layers.*.attn2 (x6)" in text and "5.0e-07" in text
    assert "layers.6.attn2" in text and text.count("net.py:12") == 2


def test_the_widest_report_fits_100_columns():
    wide = site("block." * 40, kernel="triton-sparse", recognised=["gated weights"] * 9)
    wide.shape, wide.file, wide.original_bytes = [2**20] * 6, "x" * 200, 2**60
    wide.findings, wide.approximate, wide.weight_lost = ["y" * 300], True, 0.5
    setup = Setup("Net" * 90, ["x 2x64 int64"] * 30, "cpu", train=True)
    report = Report([wide], setup, Peaks(2**60, 1, False, 2**20), notes=["word " * 90])
    assert max(map(len, str(report).splitlines())) <= 100


def test_control_characters_do_not_pass():
    nasty = "a\x1b[2J\r\n\x07\x9b\u202eb"
    bad = site(nasty, rewritten=False, reason=nasty, findings=[nasty])
    bad.file = nasty
    text = str(Report([bad], Setup(nasty, [nasty], "cpu", False), notes=[nasty]))
    assert text.replace("\n", "").isprintable() and "\\x1b" in text


def test_every_peak_is_labelled():
    report = Report(
        memory=Peaks(2**30, 2**27, True, 512), lengths=[Peaks(2**36, 2**30, False, 4096)]
    )
    report.budget = Budget(24 * 2**30, 0, 1024, model_limit=1024)
    rows = [" ".join(line.split()) for line in str(report).splitlines()]
    assert "measured 512 1.0 GB 128 MB 8.0x" in rows
    assert "predicted 4,096 64.0 GB 1.0 GB 64.0x" in rows
    assert rows[-2:] == ["original none", "rewritten 1,024 (the model's own limit)"]


def test_weight_lost_is_shown_for_each_layer():
    sites = [site(f"h.{n}", approximate=True, weight_lost=n / 4) for n in (1, 2)]
    text = str(Report(sites, output_error=0.3))
    assert "25.0%" in text and "50.0%" in text and "moves by up to 30.0%" in text


def test_json_has_no_infinity():
    data = Report([site("a", error=math.inf)]).to_dict()
    assert json.loads(json.dumps(data, allow_nan=False))["sites"][0]["error"] is None


@pytest.mark.parametrize("text", ["1.5GB", "1.5 gib", "1.5g", "1536MB"])
def test_sizes(text):
    assert format_bytes(parse_bytes(text)) == "1.5 GB"


def test_long_names_keep_both_ends():
    names = [
        f"model.{side}.blocks.0.sublayers.mixer.self_attention.inner"
        for side in ("encoder", "decoder")
    ]
    text = str(Report([site(name) for name in names]))
    assert "model.encoder" in text and "model.decoder" in text and text.count("inner") == 2


def test_a_notebook_gets_tables_in_which_names_stay_text():
    nasty = "<script>x</script>"
    page = Report(
        [site(nasty, findings=[nasty])], memory=Peaks(2**30, 2**27, True, 512)
    )._repr_html_()
    assert page.count("<table>") == 2 and "<script>" not in page and "&lt;script&gt;" in page


def test_the_plot_draws_each_curve_to_its_end_and_labels_it():
    pytest.importorskip("matplotlib")
    curves = {"original": [(4096, 2**34)], "rewritten": [(4096, 2**30), (8192, 2**31)]}
    report = Report(
        memory=Peaks(2**30, 2**27, True, 512), budget=Budget(2**34, 4096, 8192, 8192, curves)
    )
    (axes,) = report.plot().axes
    assert [line.get_xdata()[-1] for line in axes.lines[:2]] == [4096, 8192]
    assert [text.get_text() for text in axes.texts] == ["4,096", "8,192, the model's limit"]
