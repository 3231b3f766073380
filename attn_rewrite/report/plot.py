"""Peak memory against length, as a picture. Needs matplotlib."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from attn_rewrite.report.report import Report
from attn_rewrite.report.text import printable
from attn_rewrite.report.units import format_bytes

_ORIGINAL, _REWRITTEN, _NEUTRAL = "#d55e00", "#0072b2", "#555555"


def figure(report: Report) -> Figure:
    known = {peaks.length: peaks for peaks in (*report.lengths, report.memory) if peaks}
    lengths = sorted(filter(None, known))
    points = [known[length] for length in lengths]
    result = Figure(figsize=(7.5, 4.5), dpi=150, layout="constrained")
    axes = result.subplots()
    for name, colour in ("original", _ORIGINAL), ("rewritten", _REWRITTEN):
        sizes = [getattr(peaks, f"{name}_bytes") for peaks in points]
        faces = [colour if peaks.measured else "white" for peaks in points]
        axes.plot(lengths, sizes, color=colour, label=name)
        axes.scatter(lengths, sizes, facecolors=faces, edgecolors=colour, zorder=3)
    if budget := report.budget:
        label = f"budget, {format_bytes(budget.bytes)}"
        axes.axhline(budget.bytes, color=_NEUTRAL, linestyle="--", label=label)

    markers = [
        Line2D([], [], marker="o", linestyle="", color=_NEUTRAL, markerfacecolor=face, label=label)
        for label, face in (("measured", _NEUTRAL), ("predicted", "white"))
    ]
    axes.legend(handles=[*axes.get_legend_handles_labels()[0], *markers], frameon=False)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda length, _: f"{length:,.0f}")
    axes.yaxis.set_major_formatter(lambda size, _: format_bytes(int(size)))
    axes.set(xlabel="length", ylabel="peak memory")
    axes.grid(alpha=0.25)
    if setup := report.setup:
        title = f"{setup.model}: {'training' if setup.train else 'inference'} on {setup.device}"
        axes.set_title(printable(title), parse_math=False)
    return result


def save(report: Report, path: Path) -> None:
    figure(report).savefig(path)
