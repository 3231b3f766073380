"""The rows of each suite, most valuable first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch

from bench import models
from bench.work import KINDS, Work, attention


@dataclass(frozen=True)
class Row:
    work: str
    length: int
    train: bool
    dtype: torch.dtype
    shape: str  # what else identifies it
    build: Callable[[torch.dtype, str], Work]
    peers: tuple[str, ...] = ()  # all, by default

    @property
    def labels(self) -> dict[str, Any]:
        dtype = str(self.dtype).removeprefix("torch.")
        return {
            "work": self.work,
            "length": self.length,
            "train": self.train,
            "dtype": dtype,
            "shape": self.shape,
        }


def _attention(
    kind: str,
    length: int,
    train: bool,
    dtype: torch.dtype,
    batch: int = 2,
    heads: int = 8,
    width: int = 64,
    peers: tuple[str, ...] = (),
) -> Row:
    build = partial(attention, kind, batch, heads, length, width)
    return Row(kind, length, train, dtype, f"batch {batch}, {heads} heads of {width}", build, peers)


def kernels(preset: str) -> Iterator[Row]:
    half, single = torch.bfloat16, torch.float32
    settings = {
        "tiny": [(64, 64, single)],
        "cpu": [(2048, 64, single)],
        "gpu": [
            (4096, 64, half),
            (4096, 128, half),
            (4096, 64, single),
            *product((2048, 16384, 8192, 512), (64, 128), [half]),
            (4096, 128, single),
        ],
    }[preset]
    for (length, width, dtype), train, kind in product(settings, (False, True), KINDS):
        if kind != ("decoding" if train else "dropout"):
            yield _attention(
                kind, length, train, dtype, heads=16 if preset == "gpu" else 8, width=width
            )


def short(preset: str) -> Iterator[Row]:
    """Where the cost of calling a kernel shows."""
    for train in (False, True):
        for kind in ("plain", "causal", "padding", "alibi", "softcap"):
            yield _attention(kind, 16 if preset == "tiny" else 128, train, _dtype(preset))
        yield from _models(preset, 16 if preset == "tiny" else 128, train, ["gpt2"])


def logsparse(preset: str) -> Iterator[Row]:
    lengths = {"tiny": [128], "cpu": [2048, 8192], "gpu": [8192, 32768, 2048]}[preset]
    for train, length in product((False, True), lengths):
        peers = (
            ("sdpa", "causal sdpa", "ours", *["inductor"] * (not train)) if preset == "cpu" else ()
        )
        yield _attention("logsparse", length, train, _dtype(preset), heads=4, peers=peers)


def article(preset: str) -> Iterator[Row]:
    """StandardAttention with d_model 512 and 8 heads, in float32 inference."""
    batch = 8 if preset == "gpu" else 2
    for length in [64] if preset == "tiny" else [512, 1024, 2048, 4096, 8192]:
        build = partial(models.standard, batch, length)
        yield Row("standard", length, False, torch.float32, f"batch {batch}", build)


def whole_models(preset: str) -> Iterator[Row]:
    length = {"tiny": 32, "cpu": 1024, "gpu": 4096}[preset]
    for train in (False, True):
        yield from _models(preset, length, train, ["gpt2", "bert", "t5"])


def _models(preset: str, length: int, train: bool, kinds: list[str]) -> Iterator[Row]:
    layers = {"tiny": 1, "cpu": 2, "gpu": 6}[preset]
    for kind in kinds:
        build = partial(models.transformer, kind, layers, 2, length)
        yield Row(kind, length, train, _dtype(preset), f"batch 2, {layers} layers", build)


def _dtype(preset: str) -> torch.dtype:
    return torch.bfloat16 if preset == "gpu" else torch.float32


SUITES = {
    "kernels": kernels,
    "logsparse": logsparse,
    "article": article,
    "short": short,
    "models": whole_models,
}
