"""Time attn_rewrite beside its peers, on the device at hand.

Rows are saved as they come, and a second run with the same output goes on from there.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import math
import platform
import resource
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from attn_rewrite.report.memory.measure import room
from bench import measure, tables, workers
from bench.suites import SUITES

HEADLINE = 4  # the suites take turns of so many rows, so that a short run has some of each


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="suite", help=f"of {', '.join(SUITES)}; all by default"
    )
    parser.add_argument(
        "--preset", choices=["gpu", "cpu", "tiny"], default="gpu" if device == "cuda" else "cpu"
    )
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="WORK", help="such as causal or gpt2"
    )
    parser.add_argument("--peers", nargs="+", default=[], help="such as sdpa ours; all by default")
    parser.add_argument("--output", type=Path, default=Path("results.json"))
    parser.add_argument("--rounds", type=int, default=5, help="turns that each peer takes")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no row after this")
    parser.add_argument("--jobs", type=int, default=0, help="rows to compile at once")
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"no suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")

    saved = {"machine": _machine(device), "ceiling": {}, "rows": []}
    if options.output.exists():
        saved = json.loads(options.output.read_text())
        if saved["machine"] != _machine(device):
            parser.error(f"{options.output} is from another machine: {saved['machine']}")
    order = [{"suite": s, **row.labels} for s in SUITES for row in SUITES[s](options.preset)]
    done = [row["labels"] for row in saved["rows"]]
    ranked = [
        (n // HEADLINE, suite, row)
        for suite in options.suites or SUITES
        for n, row in enumerate(SUITES[suite](options.preset))
        if row.work in (options.only or [row.work]) and {"suite": suite, **row.labels} not in done
    ]
    todo = {
        replace(row, peers=tuple(options.peers) or row.peers): suite
        for _, suite, row in sorted(ranked, key=lambda x: x[0])
    }
    deadline = time.monotonic() + 60 * options.minutes
    if device == "cpu":  # so that too large an allocation fails, and is not killed
        resource.setrlimit(
            resource.RLIMIT_DATA, (2 * room(torch.device(device)), resource.RLIM_INFINITY)
        )
    for row, peers in workers.timed([*todo], device, options.rounds, options.jobs, deadline):
        suite = todo[row]
        if row.labels["dtype"] not in saved["ceiling"]:
            saved["ceiling"][row.labels["dtype"]] = measure.ceiling(row.dtype, device)
        saved["rows"].append({"labels": {"suite": suite, **row.labels}, "peers": peers})
        saved["rows"].sort(key=lambda x: order.index(x["labels"]) if x["labels"] in order else -1)
        options.output.write_text(_dumped(saved))
        print(
            suite,
            *row.labels.values(),
            {k: x.get("ms", x.get("failed")) for k, x in peers.items()},
            file=sys.stderr,
        )
    for suite, table in tables.tables(saved).items():
        print(f"\n{suite}\n\n{table}")
    if importlib.util.find_spec("matplotlib") and saved["rows"]:
        tables.plot(saved, options.output.with_suffix(".png"))


def _machine(device: str) -> dict[str, Any]:
    name = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines() if device == "cpu" else []
        name = next(line.split(": ")[1] for line in lines if line.startswith("model name"))
    if device == "cuda":
        triton = importlib.metadata.version("triton")
        return {"device": name, "torch": torch.__version__, "triton": triton}
    return {"device": name, "threads": torch.get_num_threads(), "torch": torch.__version__}


def _dumped(saved: dict[str, Any]) -> str:
    """JSON with a line for each row."""
    rows = ",\n".join(map(json.dumps, saved["rows"]))
    return json.dumps(saved | {"rows": []}).removesuffix("]}") + f"\n{rows}\n]}}\n"


if __name__ == "__main__":
    main()
