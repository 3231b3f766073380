"""Search for the Triton kernels' best tiles on this machine's GPU.

    python -m bench.tune --minutes 8 --output tiles.json

Each result is saved as it comes, and a second run goes on where the first stopped. The search
takes the commonest shapes first, and within a shape the tiles nearest to the shipped ones.
With `--rehearse` it runs tiny problems in Triton's interpreter, whose times mean nothing.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from tabulate import tabulate
from torch import Tensor

from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.triton import tiles
from attn_rewrite.kernels.triton.tiles import ROLES, Role, Tiles
from attn_rewrite.spec.algebra import call, cast, const
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.dropout import dropout
from attn_rewrite.spec.expr import AGE, KEY, QUERY, Expr, axis, load, score, weight
from attn_rewrite.spec.logsparse import logsparse

BATCH, HEADS = 4, 16


class Variant(NamedTuple):
    score: Expr
    weight: Expr = weight()
    operands: Callable[[int], list[Tensor]] = lambda length: []
    wanted: tuple[int, ...] = ()


def _variants() -> dict[str, Variant]:
    batch, head, scaled = axis(-4), axis(-3), call("mul", score(), 0.125)
    causal = call("le", 0, AGE)

    def hide(visible: Expr, scores: Expr = scaled, fill: float = -math.inf) -> Expr:
        return call("where", visible, scores, fill)

    kept = call("and", causal, load(0, torch.bool, batch, KEY))
    alibi = call("mul", load(0, torch.float32, head), cast(AGE, torch.float32))
    softcap = call("mul", call("tanh", call("div", scaled, 50.0)), 50.0)
    row = call("add", call("mul", call("add", call("mul", batch, HEADS), head), 1 << 16), QUERY)
    element = cast(row, torch.int64), cast(KEY, torch.int64)
    return {
        "causal": Variant(hide(causal)),
        "padding": Variant(
            hide(kept, fill=-1e9), operands=lambda n: [torch.ones(BATCH, n, dtype=torch.bool)]
        ),
        "stored mask": Variant(
            hide(load(0, torch.bool, QUERY, KEY)),
            operands=lambda n: [torch.ones(n, n, dtype=torch.bool).tril()],
        ),
        "alibi": Variant(
            hide(causal, call("sub", scaled, alibi)), operands=lambda n: [torch.rand(HEADS)]
        ),
        "learned bias": Variant(
            call("add", scaled, load(0, torch.bfloat16, head, QUERY, KEY)),
            operands=lambda n: [torch.randn(HEADS, n, n, dtype=torch.bfloat16)],
            wanted=(0,),
        ),
        "relative table": Variant(
            hide(causal, call("add", scaled, load(0, torch.float32, head, call("abs", AGE)))),
            operands=lambda n: [torch.randn(HEADS, n)],
            wanted=(0,),
        ),
        "softcap": Variant(hide(causal, softcap)),
        "dropout": Variant(
            hide(causal),
            dropout(weight(), 0.1, load(0, torch.int64), *element),
            lambda n: [torch.randint(2**62, ())],
        ),
        "logsparse": Variant(
            hide(call("and", causal, logsparse(AGE, const(4096, torch.int32), 12)))
        ),
    }


VARIANTS = _variants()


def problem_of(variant: str, dtype: torch.dtype, width: int, length: int, device: str) -> Problem:
    chosen = VARIANTS[variant]
    batch = (1, 1) if device == "cpu" else (BATCH, HEADS)
    with torch.device(device):
        q, k, v = (torch.randn(*batch, length, width, dtype=dtype) for _ in "qkv")
        operands = chosen.operands(length)
    return Problem(Attention(chosen.score, chosen.weight), q, k, v, None, operands)


def label(chosen: Tiles) -> str:
    return ",".join(str(n) for n in chosen if n is not None)


def shipped_tiles(family: str, role: Role, dtype: torch.dtype, width: int) -> Tiles:
    """Those of a long causal problem."""
    card, lean = tiles.Card(family, 1), family == "sm_90" and dtype.itemsize == 2
    return tiles.choose(card, role, dtype.itemsize, width, 4096, sparse=False, lean=lean)


class Trial(NamedTuple):
    dtype: str
    width: int
    role: Role
    tiles: Tiles

    @property
    def shape(self) -> str:
        return f"{self.dtype} {self.width} {self.role}"

    @property
    def name(self) -> str:
        return f"{self.shape} {label(self.tiles)}"

    def problem(self, length: int, device: str) -> Problem:
        return problem_of("causal", getattr(torch, self.dtype), self.width, length, device)


def trials(family: str) -> list[Trial]:
    """Most valuable first. Each shape starts with its shipped tiles."""
    shapes = [("bfloat16", 64), ("bfloat16", 128), ("float32", 64), ("float32", 128)]
    shapes += [("bfloat16", 256), ("float32", 256)]
    sides = (16, 32, 64, 128)
    candidates = [Tiles(*x) for x in itertools.product(sides, sides, (2, 3, 4), (4, 8))]
    candidates += [x._replace(registers=128) for x in candidates if x.warps == 8]
    ranked = []
    for (rank, (dtype, width)), role in itertools.product(enumerate(shapes), ROLES):
        shipped = shipped_tiles(family, role, getattr(torch, dtype), width)
        for tried in candidates:
            accumulated = tried.own * (width * (2 if role == "dkv" else 1) + tried.step)
            registers = accumulated / (32 * tried.warps)
            if tried == shipped or 16 <= registers <= 0.75 * (tried.registers or 256):
                ratios = (a / b for a, b in zip(tried[:4], shipped[:4], strict=True))
                distance = sum(abs(math.log2(ratio)) for ratio in ratios)
                distance += tried.registers != shipped.registers
                ranked.append((distance + rank // 2 * 1.5, Trial(dtype, width, role, tried)))
    return [trial for _, trial in sorted(ranked, key=lambda pair: pair[0])]


@contextmanager
def only(trial: Trial) -> Iterator[None]:
    """Give one role the trial's tiles, with no smaller ones to fall back on."""
    choose = tiles.choose

    def chosen(card: tiles.Card, role: Role, *rest: Any, **flags: bool) -> Tiles:
        return trial.tiles if role == trial.role else choose(card, role, *rest, **flags)

    with (
        mock.patch.object(tiles, "choose", chosen),
        mock.patch.object(Tiles, "smaller", lambda _: None),
    ):
        yield


def precompile(job: tuple[Trial, str, int]) -> Trial:
    """Fill Triton's disk cache, in a process that does not touch the GPU."""
    from attn_rewrite.kernels.triton import offline

    trial, target, length = job
    if target in offline.TARGETS:
        try:
            with only(trial):
                wanted = None if trial.role == "forward" else ()
                offline.compile_problem(trial.problem(length, "meta"), target, wanted)
        except Exception:  # `measure` meets the same error, and records it
            pass
    return trial


def measure(trial: Trial, length: int, device: str) -> dict[str, Any]:
    """The time of the pass that the trial changes, once its result matches the shipped tiles'."""
    import triton.testing

    from attn_rewrite.kernels.triton import flash

    problem = trial.problem(length, device)
    out, statistics = flash.forward(problem)
    grad = torch.randn_like(out)

    def work() -> tuple[Tensor, ...]:
        if trial.role == "forward":
            return flash.forward(problem)[:1]
        gradients = flash.backward(problem, out, statistics, grad, ())
        return gradients.q, gradients.k, gradients.v

    try:
        expected = work()
        with only(trial):
            begun = time.perf_counter()
            for got, want in zip(work(), expected, strict=True):
                tolerance = max(1e-5, 2 * torch.finfo(got.dtype).eps) * want.abs().max().item()
                torch.testing.assert_close(got, want, rtol=0, atol=tolerance)
            if device == "cpu":
                return {"ms": 1e3 * (time.perf_counter() - begun)}
            return {"ms": triton.testing.do_bench(work, warmup=20, rep=100, return_mode="median")}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:200]}


def summary(order: list[Trial], results: dict[str, dict[str, Any]]) -> str:
    timed: dict[str, list[tuple[float, str]]] = {}
    for trial in order:
        if "ms" in results.get(trial.name, {}):
            timed.setdefault(trial.shape, []).append(
                (results[trial.name]["ms"], label(trial.tiles))
            )
    rows = [(shape, len(t), *t[0][::-1], *min(t)[::-1]) for shape, t in timed.items()]
    return tabulate(rows, ["shape", "timed", "first", "ms", "best", "ms"], floatfmt=".3f")


def main() -> None:
    parser = argparse.ArgumentParser(description="Search for the Triton kernels' best tiles.")
    parser.add_argument("--minutes", type=float, default=8, help="stop within this time")
    parser.add_argument("--output", type=Path, default=Path("tiles.json"))
    parser.add_argument("--length", type=int, help="default 4096, or 40 in a rehearsal")
    parser.add_argument("--jobs", type=int, default=max(1, (os.cpu_count() or 1) - 2))
    parser.add_argument("--limit", type=int, help="stop after this many trials")
    parser.add_argument("--rehearse", action="store_true", help="in the interpreter, with no GPU")
    options = parser.parse_args()
    deadline = time.monotonic() + 0.95 * 60 * options.minutes
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("there is no GPU here; --rehearse runs without one")
    device = "cpu" if options.rehearse else "cuda"
    length = options.length or (40 if options.rehearse else 4096)
    name = "interpreter" if options.rehearse else torch.cuda.get_device_name()
    target = "sm_90" if options.rehearse else "sm_{}{}".format(*torch.cuda.get_device_capability())

    saved = json.loads(options.output.read_text()) if options.output.exists() else {}
    results = saved.setdefault(f"{name}, torch {torch.__version__}, length {length}", {})
    order = trials(tiles.card_of(torch.device(device)).family)
    jobs = [(trial, target, length) for trial in order if trial.name not in results]

    os.environ["TRITON_INTERPRET"] = "0"  # the workers compile even in a rehearsal
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        os.environ["TRITON_INTERPRET"] = str(int(options.rehearse))
        ready = pool.imap_unordered(precompile, jobs[: options.limit])
        while (left := deadline - time.monotonic()) > 0:
            try:
                trial = ready.next(left)
            except (StopIteration, multiprocessing.TimeoutError):
                break
            results[trial.name] = measure(trial, length, device)
            print(trial.name, results[trial.name], flush=True)
            partial = options.output.with_suffix(".partial")
            partial.write_text(json.dumps(saved, indent=1))
            partial.replace(options.output)
    print(f"\n{len(results)} of {len(order)} trials done\n\n{summary(order, results)}")


if __name__ == "__main__":
    main()
