"""Letting the machine choose: timing a few kernels and settings on a real problem."""

import contextlib
import hashlib
import json
import math
import os
import platform
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import NamedTuple

import torch

from attn_rewrite.internals import compilers
from attn_rewrite.internals.switches import is_deterministic
from attn_rewrite.kernels.kernel import Speed, Tuning
from attn_rewrite.kernels.ops import attend
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.registry import KERNELS

ROUNDS = 5
MOST_MEMOS = 4096


class Choice(NamedTuple):
    kernel: str
    tuning: Tuning = ()

    def applied(self, problem: Problem) -> Problem:
        return replace(problem, spec=replace(problem.spec, tuning=self.tuning))


def timed(problem: Problem, trains: bool, requested: str = "auto") -> dict[Choice, float]:
    """Seconds for each choice that ran, the fastest first.

    Each kernel is tried as shipped, and then with one knob after another turned. Under
    `torch.use_deterministic_algorithms` none is: another winner would round differently.
    """
    if is_deterministic():
        return {}
    times: dict[Choice, float] = {}
    for name, kernel in KERNELS.items():
        suited = requested == "auto" and kernel.speed(problem) > Speed.UNSUITED
        if (suited or name == requested) and kernel.obstacle(problem) is None:
            best = Choice(name)
            times[best] = seconds(best, problem, trains, min(times.values(), default=math.inf))
            for knob in kernel.knobs(problem, trains):
                tried = [Choice(name, best.tuning + setting) for setting in knob]
                times |= {x: seconds(x, problem, trains, times[best]) for x in tried}
                best = min([best, *tried], key=times.__getitem__)
    return {x: times[x] for x in sorted(times, key=times.__getitem__) if times[x] < math.inf}


def seconds(choice: Choice, problem: Problem, trains: bool, to_beat: float = math.inf) -> float:
    """Infinite if it cannot run. One that is far from `to_beat` is timed only once."""
    qkv = [x.detach().requires_grad_(trains) for x in (problem.q, problem.k, problem.v)]
    problem = replace(choice.applied(problem), q=qkv[0], k=qkv[1], v=qkv[2])

    def once() -> float:
        start = time.perf_counter()
        with torch.set_grad_enabled(trains):
            out = attend(choice.kernel, problem)
        if trains:
            torch.autograd.grad(out, qkv, out.detach())
        if out.is_cuda:
            torch.cuda.synchronize(out.device)
        return time.perf_counter() - start

    try:
        once()  # compiles
    except Exception:
        return math.inf
    first = once()
    return first if first > 2 * to_beat else min(first, *(once() for _ in range(ROUNDS - 1)))


class Memo:
    """The choice for one problem on one machine, on disk beside Inductor's caches."""

    def __init__(self, problem: Problem, trains: bool, requested: str) -> None:
        tensors = problem.q, problem.k, problem.v, *problem.operands
        layouts = [(x.shape, x.stride(), x.dtype) for x in tensors]
        facts = problem.spec.literal, layouts, trains, requested, _machine(problem.q.device)
        name = hashlib.sha256(repr(facts).encode()).hexdigest()
        self.path = Path(compilers.cache_directory(), "attn_rewrite", f"{name}.json")

    def recalled(self) -> Sequence[Choice]:
        """Empty if there is none, or if results must not depend on an earlier run's timing."""
        if is_deterministic():
            return []
        try:
            kernel, tuning = json.loads(self.path.read_text())
            return [Choice(KERNELS[kernel].name, tuple(map(int, tuning)))]
        except (OSError, ValueError, TypeError, KeyError):
            return []

    def keep(self, choice: Choice) -> None:
        """Save `choice`, and delete the memos that have gone unused for longest."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps(choice))
        partial.replace(self.path)
        with contextlib.suppress(FileNotFoundError):  # another process is deleting them too
            memos = sorted(self.path.parent.glob("*.json"), key=os.path.getmtime)
            for path in memos[:-MOST_MEMOS]:
                path.unlink()


def _machine(device: torch.device) -> tuple[object, ...]:
    installed = packages_distributions()
    names = (
        x for package in ("attn_rewrite", "triton", "llvmlite") for x in installed.get(package, ())
    )
    if device.type == "cuda":
        hardware: object = torch.cuda.get_device_name(device)
    else:
        hardware = (
            platform.machine(),
            torch.backends.cpu.get_cpu_capability(),
            torch.get_num_threads(),
        )
    return hardware, torch.__version__, *map(version, names)
