"""Time the kernels, and the tiles next to the shipped ones, as `mode="max-autotune"` does.

    python -m bench.tune --minutes 8 --output tiles.json

Each result is saved as it comes, and a second run goes on where the first stopped.
"""

import argparse
import itertools
import json
import time
from pathlib import Path

import torch
from tabulate import tabulate

from attn_rewrite.kernels import tuning
from bench.variants import problem_of

# The commonest first
SHAPES = [("bfloat16", 64), ("bfloat16", 128), ("float32", 64), ("float32", 128), ("bfloat16", 256)]
VARIANTS = ("causal", "padding", "stored mask", "logsparse")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=8, help="start no search after this")
    parser.add_argument("--output", type=Path, default=Path("tiles.json"))
    parser.add_argument("--length", type=int, default=4096 if device == "cuda" else 64)
    parser.add_argument("--limit", type=int, help="stop after this many searches")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    name = torch.cuda.get_device_name() if device == "cuda" else device
    saved = json.loads(options.output.read_text()) if options.output.exists() else {}
    results = saved.setdefault(f"{name}, torch {torch.__version__}, length {options.length}", {})

    work = {
        f"{x} {dtype} {width}": (x, dtype, width)
        for x, (dtype, width) in itertools.product(VARIANTS, SHAPES)
    }
    for label in [x for x in work if x not in results][: options.limit]:
        if time.monotonic() > deadline:
            break
        variant, dtype, width = work[label]
        problem = problem_of(
            variant, getattr(torch, dtype), width, options.length, device, fill=torch.randn
        )
        times = tuning.timed(problem, trains=True)
        results[label] = [[*choice, 1e3 * seconds] for choice, seconds in times.items()]
        options.output.write_text(json.dumps(saved))
    rows = [[label, *found[0], len(found)] for label, found in results.items()]
    print(tabulate(rows, ["work", "fastest", "role and tiles", "ms", "tried"], floatfmt=".3f"))


if __name__ == "__main__":
    main()
