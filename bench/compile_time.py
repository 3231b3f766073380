"""How long the first call takes: GPT-2 from cold and warm caches, and the pass as depth grows."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
from tabulate import tabulate

from attn_rewrite.options import Options
from attn_rewrite.rewriting import Rewriting
from bench import measure, models

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def first_call(backend: str, layers: int) -> float:
    work = models.transformer("gpt2", layers, 2, 256, torch.float32, DEVICE)
    uncompiled = {"eager": work.function, "fuse": work.fused}
    compiled = uncompiled.get(backend) or torch.compile(work.function, backend=backend)
    with torch.no_grad():
        return measure.seconds(lambda: compiled(*work.args), DEVICE)


def in_new_process(backend: str, layers: int, cache: str) -> float:
    command = [
        sys.executable,
        "-m",
        "bench.compile_time",
        "--layers",
        str(layers),
        "--one",
        backend,
    ]
    # Inductor keeps its precompiled headers under the temporary directory.
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
    return float(
        subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    )


def pass_alone(layers: int) -> list[float]:
    """Seconds in Dynamo and in the pass, verification included, on a narrow GPT-2."""
    work = models.transformer("gpt2", layers, 2, 64, torch.float32, DEVICE, n_embd=48)
    spent = []

    def timed(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        start = time.perf_counter()
        rewriting = Rewriting(graph, inputs, Options(strict=True))
        rewriting.try_on(inputs)
        rewriting.enforce()
        rewriting.result()
        spent.append(time.perf_counter() - start)
        return graph

    torch.compiler.reset()
    with torch.no_grad():
        total = measure.seconds(
            lambda: torch.compile(work.function, backend=timed)(*work.args), DEVICE
        )
    return [total - sum(spent), sum(spent)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return print(first_call(options.one, options.layers))
    rows = []
    for backend in ("eager", "fuse", "inductor", "attn_rewrite"):
        with tempfile.TemporaryDirectory() as cache:
            rows.append(
                [backend, *(in_new_process(backend, options.layers, cache) for _ in range(2))]
            )
    print(
        tabulate(rows, [f"{options.layers} layers", "cold, s", "warm, s"], "github", ".1f"),
        end="\n\n",
    )
    pass_alone(1)  # imports
    rows = [[layers, *pass_alone(layers)] for layers in (options.layers, 10 * options.layers)]
    print(tabulate(rows, ["layers", "Dynamo, s", "the pass, s"], "github", ".1f"))


if __name__ == "__main__":
    main()
