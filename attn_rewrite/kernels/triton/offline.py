"""Compiling the kernels for a card that this machine lacks, with a real launch's arguments.

For the tests and the compiler report. The process must not be running Triton's interpreter.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.errors import OutOfResources

from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.triton import flash, tiles
from attn_rewrite.kernels.triton.launch import Launcher


class Target(NamedTuple):
    capability: int
    processors: int
    shared_memory: int  # bytes that one program may use


TARGETS = {
    "sm_80": Target(80, 108, 166_912),  # A100
    "sm_86": Target(86, 72, 101_376),  # A10
    "sm_90": Target(90, 132, 232_448),  # H100
}


class _Driver:
    """As much of a driver as compiling takes."""

    def __init__(self, family: str) -> None:
        self.family = family

    def get_current_device(self) -> str:
        return self.family  # Triton keeps one cache for each

    def get_current_stream(self, device: str) -> None:
        return None

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", TARGETS[self.family].capability, 32)


def compile_only(kernel: Any, family: str, *args: object, **options: object) -> Any:
    """What launching `kernel` on a card of this family would compile."""
    with mock.patch.object(driver, "_active", _Driver(family)):
        return kernel.run(*args, grid=None, warmup=True, **options)


def compile_problem(problem: Problem, family: str, wanted: Sequence[int] | None = ()) -> list[Any]:
    """Every kernel that forward and backward would try, in order. Meta tensors will do.

    That includes any that the card would refuse for lack of shared memory, each followed by its
    smaller replacement. `wanted=None` leaves out backward.
    """
    target, compiled = TARGETS[family], []

    def run(kernel: Any, grid: object, *args: object, **options: object) -> None:
        compiled.append(compile_only(kernel, family, *args, **options))
        if (shared := compiled[-1].metadata.shared) > target.shared_memory:
            raise OutOfResources(shared, target.shared_memory, "shared memory")

    card = tiles.Card(family, target.processors)
    with (
        mock.patch.object(Launcher, "run", staticmethod(run)),
        mock.patch.object(tiles, "card_of", lambda _: card),
    ):
        out, statistics = flash.forward(problem)
        if wanted is not None:
            flash.backward(problem, out, statistics, torch.empty_like(out), wanted)
    return compiled
