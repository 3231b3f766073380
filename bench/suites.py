"""The rows of each suite, most valuable first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch

from bench import models, no_softmax, research, vendors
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
            heads = 16 if preset == "gpu" else 8
            fitting = ("cudnn", "flash", "flex", "ours", "triton") if length > 8192 else ()
            yield _attention(kind, length, train, dtype, heads=heads, width=width, peers=fitting)


# A name, the kind, then batch, heads, queries, keys and width
_REAL_SHAPES = [
    ("Swin", "plain", 128, 3, 49, 49, 32),
    ("CLIP text", "causal", 32, 8, 77, 77, 64),
    ("ViT-B", "plain", 8, 12, 197, 197, 64),
    ("ViT-H", "plain", 4, 16, 257, 257, 80),
    ("BERT", "padding", 4, 12, 384, 384, 64),
    ("Whisper", "plain", 1, 6, 1500, 1500, 64),
    ("UNet", "plain", 1, 8, 1024, 1024, 40),
    ("UNet cross", "plain", 2, 8, 4096, 77, 40),
    ("Perceiver", "plain", 1, 1, 256, 12544, 96),
    ("one head", "plain", 1, 1, 2304, 2304, 256),
    ("Llama", "grouped", 1, 16, 1000, 1000, 128),
    ("Gemma", "causal", 1, 4, 777, 777, 256),
    ("Llama decoding", "decoding", 1, 32, 1, 4001, 128),
    ("GPT-2 decoding", "plain", 8, 12, 1, 613, 64),
    ("GPT-2 decoding, alone", "plain", 1, 12, 1, 1024, 64),
]


def shapes(preset: str) -> Iterator[Row]:
    """Sizes and layouts from real models."""
    chosen = _REAL_SHAPES[:1] if preset == "tiny" else _REAL_SHAPES
    for train, (name, kind, batch, heads, queries, keys, width) in product((False, True), chosen):
        if not (train and queries == 1):
            sizes = batch, heads, keys, width
            build = partial(attention, kind, *sizes, queries=queries, projected=True)
            shape = f"{batch}x{heads}x{queries}x{keys}x{width}"
            peers = ("sdpa", "function", "ours") if preset == "cpu" else ()
            yield Row(name, keys, train, _dtype(preset), shape, build, peers)


def chip_makers(preset: str) -> Iterator[Row]:
    def build(kind: str, dtype: torch.dtype, device: str) -> Work:
        work = attention(kind, 2, 8, 2048, 64, dtype, device)
        work.ports |= vendors.ports(kind == "causal", work.args[0])
        return work

    dtypes = [torch.float32, torch.bfloat16] if preset == "cpu" else []
    for dtype, kind in product(dtypes, ["plain", "causal"]):
        peers = "sdpa", "zentorch", "openvino", "ours"
        yield Row(kind, 2048, False, dtype, "batch 2, 8 heads of 64", partial(build, kind), peers)


def short(preset: str) -> Iterator[Row]:
    """Where the cost of calling a kernel shows."""
    for train in (False, True):
        for kind in ("plain", "causal", "padding", "alibi", "softcap"):
            yield _attention(kind, 16 if preset == "tiny" else 128, train, _dtype(preset))
        yield from _models(preset, 16 if preset == "tiny" else 128, train, ["gpt2"])


def logsparse(preset: str) -> Iterator[Row]:
    lengths = {"tiny": [128], "cpu": [2048, 8192], "gpu": [8192, 32768, 2048]}[preset]
    for train, length in product((False, True), lengths):
        peers = "sdpa", "causal sdpa", "function", "ours", *["inductor"] * (not train)
        only = peers if preset == "cpu" else ()
        only = ("flex", "causal cudnn", "function", "ours") if preset == "gpu" else only
        heads = 16 if preset == "gpu" else 4
        yield _attention("logsparse", length, train, _dtype(preset), heads=heads, peers=only)


def article(preset: str) -> Iterator[Row]:
    """StandardAttention with d_model 512 and 8 heads, in float32 inference."""
    batch = 8 if preset == "gpu" else 2
    for length in [64] if preset == "tiny" else [512, 1024, 2048, 4096, 8192]:
        build = partial(models.standard, batch, length)
        yield Row("standard", length, False, torch.float32, f"batch {batch}", build)


def whole_models(preset: str) -> Iterator[Row]:
    lengths = {"tiny": [32], "cpu": [2048, 512], "gpu": [4096, 512]}[preset]
    for length, train in product(lengths, (True, False)):
        yield from _models(preset, length, train, ["gpt2", "bert", "t5"])


def unusual(preset: str) -> Iterator[Row]:
    """What runs in blocks, and weights that are read on every call."""
    length, peers = 32 if preset == "tiny" else 2048, ("eager", "inductor", "ours", "fuse")
    for train in (True, False):
        build = partial(models.conformer, 2, length)
        yield Row("conformer", length, train, _dtype(preset), "", build, peers)
        for name in research.SPELLINGS:
            build = partial(research.work, name, length)
            yield Row(name, length, train, _dtype(preset), "", build, peers)


# By preset: the batch, the length or an image's side, and the depth
_NO_SOFTMAX_SIZES = {
    "resnet": {"tiny": (1, 32, 18), "cpu": (4, 224, 50), "gpu": (64, 224, 50)},
    "unet": {"tiny": (1, 16, 1), "cpu": (1, 256, 4), "gpu": (8, 512, 4)},
    "linear attention": {"tiny": (1, 128, 1), "cpu": (2, 1024, 2), "gpu": (8, 4096, 12)},
    "gmlp": {"tiny": (1, 16, 1), "cpu": (2, 512, 4), "gpu": (32, 512, 18)},
    "mamba": {"tiny": (1, 4, 1), "cpu": (1, 128, 2), "gpu": (4, 256, 4)},
}


def without_dynamo(preset: str) -> Iterator[Row]:
    """GPT-2 at full depth, then models in which `fuse` has nothing to gain."""
    layers, peers = 1 if preset == "tiny" else 12, ("eager", "fuse")
    for length in [32] if preset == "tiny" else [1024, 32]:
        build = partial(models.transformer, "gpt2", layers, 1, length)
        yield Row("gpt2", length, False, _dtype(preset), "", build, peers)
    yield Row(
        "decoding", 16, False, _dtype(preset), "", partial(models.decoding, layers, 16), peers
    )
    for train, (name, sizes) in product((False, True), _NO_SOFTMAX_SIZES.items()):
        batch, length, depth = sizes[preset]
        build = partial(no_softmax.work, name, batch, length, depth)
        yield Row(
            name, length, train, _dtype(preset), f"batch {batch}, depth {depth}", build, peers
        )


def _models(preset: str, length: int, train: bool, kinds: list[str]) -> Iterator[Row]:
    layers = 1 if preset == "tiny" else 2
    for kind in kinds:
        batch = 8192 // length if preset == "gpu" and length >= 512 else 2
        batch = 1 if preset == "cpu" and length > 1024 else batch
        build = partial(models.transformer, kind, layers, batch, length)
        shape, peers = (
            f"batch {batch}, {layers} layers",
            ("eager", "sdpa", "inductor", "ours", "fuse"),
        )
        yield Row(kind, length, train, _dtype(preset), shape, build, peers)


def _dtype(preset: str) -> torch.dtype:
    return torch.bfloat16 if preset == "gpu" else torch.float32


SUITES = {
    "kernels": kernels,
    "logsparse": logsparse,
    "article": article,
    "shapes": shapes,
    "vendors": chip_makers,
    "short": short,
    "models": whole_models,
    "research": unusual,
    "fuse": without_dynamo,
}
