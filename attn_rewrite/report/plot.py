"""Peak memory against length, as a picture. Needs matplotlib."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from attn_rewrite.report.data import ReportData
from attn_rewrite.report.text import printable
from attn_rewrite.report.units import format_bytes

_ORIGINAL, _REWRITTEN, _NEUTRAL = "#d55e00", "#0072b2", "#555555"


def figure(report: ReportData) -> Figure:
    known = {peaks.length: peaks for peaks in (*report.lengths, report.memory) if peaks}
    lengths = sorted(filter(None, known))
    if not lengths:
        raise ValueError("this report has no peaks by length to plot; `inspect` gives them")
    points = [known[length] for length in lengths]
    result = Figure(figsize=(7.5, 4.5), dpi=150, layout="constrained")
    axes = result.subplots()
    for name, colour in ("original", _ORIGINAL), ("rewritten", _REWRITTEN):
        sizes = [getattr(peaks, f"{name}_bytes") for peaks in points]
        faces = [colour if peaks.measured else "white" for peaks in points]
        further = dict(report.budget.curves.get(name, ())) if report.budget else {}
        curve = sorted((further | dict(zip(lengths, sizes, strict=True))).items())
        axes.plot([n for n, _ in curve], [size for _, size in curve], color=colour, label=name)
        if report.budget and (end := getattr(report.budget, f"{name}_length")) in further:
            label = f"{end:,}" + ", the model's limit" * (end == report.budget.model_limit)
            axes.scatter([end], [further[end]], color=colour, marker="D", zorder=3)
            offset: dict[str, Any] = {
                "xytext": (-4, 6),
                "textcoords": "offset points",
                "ha": "right",
            }
            axes.annotate(label, (end, further[end]), color=colour, **offset)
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
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths], rotation=45, ha="right")
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(lambda size, _: format_bytes(int(size)))
    axes.set(xlabel="length", ylabel="peak memory")
    axes.grid(alpha=0.25)
    if setup := report.setup:
        title = f"{setup.model}: {'training' if setup.train else 'inference'} on {setup.device}"
        axes.set_title(printable(title), parse_math=False)
    return result
