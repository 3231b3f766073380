"""Tables and a plot from saved results.

`python -m bench.tables bench/results/cpu.json docs/benchmarks.md` rewrites the page's tables, each
between `<!-- suite -->` and `<!-- /suite -->`.
"""

import json
import re
import statistics
import sys
from pathlib import Path
from typing import Any

from tabulate import tabulate

OURS = ("ours", "function", "fuse", "triton")


def tables(saved: dict[str, Any]) -> dict[str, str]:
    suites: dict[str, list[Any]] = {}
    for row in saved["rows"]:
        suites.setdefault(row["labels"]["suite"], []).append(row)
    return {suite: _table(rows, saved["ceiling"]) for suite, rows in suites.items()}


def speedup(row: dict[str, Any], over: str | None = None, way: str = "ours") -> float | None:
    """Ours against one peer, or against the fastest that computes the same thing."""
    times = {name: peer["ms"] for name, peer in row["peers"].items() if "ms" in peer}
    rivals = [over] if over else [x for x in times if x not in OURS and not x.startswith("causal")]
    best = min((times[name] for name in rivals if name in times), default=None)
    return best / times[way] if best and way in times else None


def _varying(rows: list[Any]) -> list[str]:
    return [key for key in rows[0]["labels"] if len({row["labels"][key] for row in rows}) > 1]


def _label(row: dict[str, Any], key: str) -> str:
    value = row["labels"][key]
    return ("training" if value else "inference") if key == "train" else str(value)


def _cell(peer: dict[str, Any] | None) -> str:
    if not peer:
        return ""
    if "failed" in peer:
        return next(
            (x for x in ("out of memory", "wrong result") if x in peer["failed"]), "cannot run"
        )
    ms, (low, high) = peer["ms"], peer["quartiles"]
    digits = 0 if ms >= 100 else 1 if ms >= 10 else 2
    return f"{ms:,.{digits}f} ±{(high - low) / 2 / ms:.0%} ({peer['peak'] / 2**20:,.0f})"


def _table(rows: list[Any], ceiling: dict[str, float]) -> str:
    keys = _varying(rows) or ["work"]
    names = list(dict.fromkeys(name for row in rows for name in row["peers"]))
    lines = []
    for row in rows:
        ours, ratios = row["peers"].get("ours", {}), [speedup(row, "inductor"), speedup(row)]
        ratios.append(speedup(row, "eager", "fuse"))
        share = ours.get("tflops", 0) / ceiling[row["labels"]["dtype"]]
        lines.append(
            [
                *(_label(row, key) for key in keys),
                *(_cell(row["peers"].get(name)) for name in names),
                ours.get("kernel"),
                *(ratio and f"{ratio:.2f}x" for ratio in ratios),
                f"{share:.0%}" if share else None,
            ]
        )
    headers = ["pass" if key == "train" else key for key in keys]
    headers += [*names, "kernel", "vs Inductor", "vs best", "fuse vs eager", "of limit"]
    columns = zip(headers, zip(*lines, strict=True), strict=True)
    filled = {header: cells for header, cells in columns if any(cells)}
    table = tabulate(filled, "keys", "github", disable_numparse=True)
    means = [
        f"{statistics.geometric_mean(gains):.2f}x {name}"
        for peer, name in (("inductor", "Inductor"), (None, "the best peer"))
        if (gains := [gain for row in rows if (gain := speedup(row, peer))])
    ]
    footer = f"\n\nGeometric mean: {', '.join(means)}." if means else ""
    return re.sub(r"-{4,}", "---", re.sub(" +", " ", table)) + footer


def plot(saved: dict[str, Any], path: Path) -> None:
    """The first suite's times, as multiples of ours."""
    from matplotlib.figure import Figure

    rows = [
        row
        for row in saved["rows"]
        if row["labels"]["suite"] == saved["rows"][0]["labels"]["suite"]
    ]
    names = list(dict.fromkeys(name for row in rows for name in row["peers"]))
    figure = Figure(figsize=(8, 1.5 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name in names:
        points = [(ratio, n) for n, row in enumerate(rows) if (ratio := speedup(row, name))]
        if points and name != "ours":
            axes.scatter(*zip(*points, strict=True), label=name)
    axes.axvline(1, color="black", label="attn_rewrite")
    keys = _varying(rows) or ["work"]
    axes.set_yticks(range(len(rows)), [", ".join(_label(row, key) for key in keys) for row in rows])
    axes.set(
        xscale="log",
        xlabel="time, as a multiple of attn_rewrite's",
        title=saved["machine"]["device"],
    )
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=90)


def fill(page: str, saved: dict[str, Any]) -> str:
    for suite, table in tables(saved).items():
        before, start, rest = page.partition(f"<!-- {suite} -->")
        if start:
            page = f"{before}{start}\n{table}\n{rest[rest.index(f'<!-- /{suite} -->') :]}"
    return page


if __name__ == "__main__":
    results, page = map(Path, sys.argv[1:])
    saved = json.loads(results.read_text())
    page.write_text(fill(page.read_text(encoding="utf-8"), saved), encoding="utf-8")
    plot(saved, results.with_suffix(".png"))
