"""Time attn_rewrite beside its peers, on the device at hand.

Rows are saved as they come, and a second run with the same output goes on from there.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from attn_rewrite.report.memory.measure import room
from bench import measure, tables
from bench.suites import SUITES, Row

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
    parser.add_argument(
        "--jobs", type=int, default=0, help="processes that first fill the compile caches"
    )
    parser.add_argument("--warm", type=int, help=argparse.SUPPRESS)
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
    todo = [(suite, row) for _, suite, row in sorted(ranked, key=lambda x: x[0])]
    if options.warm is not None:
        return _compile_only([row for _, row in todo[options.warm :: options.jobs]], device)

    deadline = time.monotonic() + 60 * options.minutes
    _warm_caches(options.jobs, 60 * options.minutes * 0.4)
    if device == "cpu":  # so that too large an allocation fails, and is not killed
        resource.setrlimit(
            resource.RLIMIT_DATA, (2 * room(torch.device(device)), resource.RLIM_INFINITY)
        )
    for suite, row in todo:
        if time.monotonic() > deadline:
            break
        torch.compiler.reset()
        torch.manual_seed(0)
        if row.labels["dtype"] not in saved["ceiling"]:
            saved["ceiling"][row.labels["dtype"]] = measure.ceiling(row.dtype, device)
        work = row.build(row.dtype, device)
        peers = measure.row(work, row.train, device, options.rounds, options.peers or row.peers)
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
    found = {"device": name, "threads": torch.get_num_threads(), "torch": torch.__version__}
    return found | ({"triton": importlib.metadata.version("triton")} if device == "cuda" else {})


def _warm_caches(jobs: int, seconds: float) -> None:
    """Compile in parallel, and finish before anything is timed."""
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    command = [sys.executable, "-m", "bench", *sys.argv[1:], "--warm"]
    workers = [subprocess.Popen([*command, str(n)], env=environment) for n in range(jobs)]
    deadline = time.monotonic() + min(seconds, 3600)
    for worker in workers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(max(0, deadline - time.monotonic()))
        worker.kill()
        worker.wait()


def _compile_only(rows: list[Row], device: str) -> None:
    for row in rows:
        torch.compiler.reset()
        with contextlib.suppress(Exception):  # the timed run records failures
            measure.row(
                row.build(row.dtype, device),
                row.train,
                device,
                2,
                ["inductor", "flex", "ours", "triton"],
            )


def _dumped(saved: dict[str, Any]) -> str:
    """JSON with a line for each row."""
    rows = ",\n".join(map(json.dumps, saved["rows"]))
    return json.dumps(saved | {"rows": []}).removesuffix("]}") + f"\n{rows}\n]}}\n"


if __name__ == "__main__":
    main()
