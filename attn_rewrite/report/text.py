"""The report for a terminal, 100 columns wide."""

import os
import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from tabulate import tabulate

from attn_rewrite.report.data import Budget, Peaks, ReportData, SiteReport
from attn_rewrite.report.units import format_bytes, format_seconds, format_shape

WIDTH = 100
Fold = Sequence[SiteReport]  # sites that differ only in a layer's number


class Table(NamedTuple):
    rows: Sequence[Sequence[str]]
    headers: Sequence[str]
    left: int  # so many columns are aligned left, and the rest right

    def __str__(self) -> str:
        align = ["left"] * self.left + ["right"] * (len(self.headers) - self.left)
        table = tabulate(self.rows, self.headers, disable_numparse=True, colalign=align)
        return "\n".join(line.rstrip() for line in table.splitlines())


def render(report: ReportData) -> str:
    return "\n\n".join(map(str, sections(report)))


def sections(report: ReportData) -> list[str | Table]:
    folds = _folded(report.sites)
    found = [
        _heading(report),
        _sites(folds),
        _summary(report),
        _bullets("Not rewritten", [_refusal(fold) for fold in folds if not fold[0].rewritten]),
        _bullets("Still quadratic", [_refusal(x) for x in folds if x[0].rewritten and x[0].code]),
        _bullets("Findings", [f"{_where(fold)}: {x}" for fold in folds for x in fold[0].findings]),
        _weight_lost(report.sites),
        _memory(report),
        _under_fuse(report),
        _budget(report.budget),
        _bullets("Notes", report.notes),
        report.usage and f"To use it\n  {report.usage}",
    ]
    return [part for part in found if part]


def printable(text: str) -> str:
    """Names come from the user's model, so they must not be able to steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _wrap(text: str, width: int = WIDTH, first: str = "", rest: str = "") -> str:
    return textwrap.fill(
        printable(text),
        width,
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
    )


def _bullets(title: str, items: Sequence[str]) -> str:
    return (
        "\n".join([title, *(_wrap(x, first="  - ", rest="    ") for x in items)]) if items else ""
    )


def _heading(report: ReportData) -> str:
    if not (setup := report.setup):
        return ""
    title = f"{setup.model}: {'training' if setup.train else 'inference'} on {setup.device}"
    return "\n".join([_wrap(title), _wrap(f"Input: {', '.join(setup.inputs) or 'none'}")])


def _folded(sites: Sequence[SiteReport]) -> list[Fold]:
    folds: dict[str, list[SiteReport]] = {}
    for site in sites:
        place = re.sub(r"\d+", "*", site.module), site.file, site.line, site.shape, site.dtype
        outcome = site.recognised, site.kernel, site.verified, site.reason, site.findings
        folds.setdefault(repr((place, outcome, site.approximate)), []).append(site)
    return list(folds.values())


def _name(fold: Fold) -> str:
    """`layers.*.attn (x12)`: a star for each number that varies."""
    columns = zip(*(re.split(r"(\d+)", site.module) for site in fold), strict=False)
    name = "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns) or "(top level)"
    return f"{name} (x{len(fold)})" if len(fold) > 1 else name


def _place(site: SiteReport) -> str:
    return f"{os.path.basename(site.file)}:{site.line}" if site.file else ""


def _tail(text: str, width: int) -> str:
    text = printable(text)
    return text if len(text) <= width else f"...{text[3 - width :]}"


def _broken(name: str, width: int) -> str:
    """Over several lines, at its dots, so that both ends show."""
    lines = textwrap.wrap(printable(name).replace(".", ". "), width)
    lines = [line.replace(". ", ".") for line in lines]
    return "\n".join(lines if len(lines) <= 4 else [*lines[:2], "...", lines[-1]])


def _verdict(fold: Fold) -> str:
    site, errors = fold[0], [site.error for site in fold if site.error is not None]
    if site.verified is None:
        return "no" if site.rewritten else "-"
    return f"{'yes' if site.verified else 'FAILED'}\n{max(errors, default=0):.1e}"


def _sites(folds: Sequence[Fold]) -> Table | None:
    def row(fold: Fold, name_width: int, words_width: int) -> list[str]:
        site = fold[0]
        words = [*site.recognised, *["approximate"] * site.approximate]
        return [
            f"{_broken(_name(fold), name_width)}\n{_tail(_place(site), name_width)}",
            f"{_wrap(format_shape(site.shape), 22)}\n{site.dtype}",
            _wrap(", ".join(words) or ("plain" if site.rewritten else "-"), words_width),
            (site.kernel or "-").replace("-", "-\n"),
            _verdict(fold),
            f"{format_bytes(site.original_bytes)}\n-> {format_bytes(site.rewritten_bytes)}",
        ]

    if not folds:
        return None
    headers = ["site", "scores", "recognised", "kernel", "verified", "allocates"]
    for name_width in range(44, 10, -2):
        rows = [row(fold, name_width, max(12, name_width - 12)) for fold in folds]
        table = Table(rows, headers, left=5)
        if max(map(len, str(table).splitlines())) <= WIDTH:
            break
    return table


def _summary(report: ReportData) -> str:
    sites = report.sites
    if not sites:
        return "No attention that stores its scores was found in the captured graphs."
    rewritten = sum(site.rewritten for site in sites)
    verified = sum(site.verified is True for site in sites)
    text = f"{rewritten} of {len(sites)} site{'s' * (len(sites) > 1)} rewritten"
    if rewritten:
        text += f", {verified} verified"
    if verified and report.verified_length:
        text += f" at length {report.verified_length:,}"
    if rows := [site.sampled_rows for site in sites if site.sampled_rows]:
        text += f" on {min(rows):,} sampled query rows"
    if report.output_error == 0:
        text += ".\nThe model's output is identical"
    elif report.output_error is not None:
        verb = "moves" if any(site.approximate for site in sites) else "differs"
        amount = f"{report.output_error:{'.1%' if report.output_error >= 0.001 else '.1e'}}"
        text += f".\nThe model's output {verb} by up to {amount} of its largest value"
    return "\n".join(map(_wrap, f"{text}.".splitlines()))


def _where(fold: Fold) -> str:
    return (
        " at ".join(filter(None, [fold[0].module and _name(fold), _place(fold[0])])) or "the model"
    )


def _refusal(fold: Fold) -> str:
    return f"{_where(fold)}: {fold[0].reason} [{fold[0].code}]"


def _weight_lost(sites: Sequence[SiteReport]) -> Table | None:
    rows = [
        [_tail(_name([site]), 60), f"{site.weight_lost:.1%}"]
        for site in sites
        if site.approximate and site.weight_lost is not None
    ]
    return Table(rows, ["approximated site", "attention weight lost"], left=1) if rows else None


def _memory(report: ReportData) -> Table | None:
    def row(peaks: Peaks) -> list[str]:
        before, after = peaks.original_bytes, peaks.rewritten_bytes
        slow, fast = peaks.original_seconds, peaks.rewritten_seconds
        return [
            "measured" if peaks.measured else "predicted",
            _tail(format_shape(peaks.shape), 24) if peaks.shape else f"{peaks.length or 0:,}",
            format_bytes(before),
            format_bytes(after),
            f"{before / max(after, 1):,.1f}x",
            f"{format_seconds(slow)} -> {format_seconds(fast)}" if slow and fast else "",
        ]

    by_length = {peaks.length or 0: peaks for peaks in (*report.lengths, report.memory) if peaks}
    rows = [row(by_length[length]) for length in sorted(by_length)]
    headers = ["peak memory", "input", "original", "rewritten", "saving", "time"]
    count = len(headers) - (not any(cells[-1] for cells in rows))
    return Table([cells[:count] for cells in rows], headers[:count], left=1) if rows else None


def _under_fuse(report: ReportData) -> str:
    size = report.fuse_bytes
    return f"Under attn_rewrite.fuse the peak is {format_bytes(size)}, measured." if size else ""


def _budget(budget: Budget | None) -> str:
    if budget is None:
        return ""

    def spelled(length: int) -> str:
        suffix = " (the model's own limit)" * (length == budget.model_limit)
        return f"{length:,}{suffix}" if length else "none"

    return (
        f"Longest input that fits in {format_bytes(budget.bytes)}, predicted\n"
        f"  original   {spelled(budget.original_length)}\n"
        f"  rewritten  {spelled(budget.rewritten_length)}"
    )
