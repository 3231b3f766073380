"""The Triton kernel as the registry knows it. Triton is imported only when it runs."""

import math
import os
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from attn_rewrite.kernels.kernel import Kernel, Speed
from attn_rewrite.kernels.problem import Gradients, Problem, size_of
from attn_rewrite.kernels.schedule.band import band_of
from attn_rewrite.kernels.triton import division, prepass, tiles
from attn_rewrite.spec.expr import dtype_name

MAX_WIDTH = 256


def obstacle(problem: Problem) -> str | None:
    """Why the kernels cannot run `problem`, or None if they can."""
    for tensor in problem.q, problem.v:
        if tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            return f"the Triton kernel does not take {dtype_name(tensor.dtype)}"
        if tensor.shape[-1] > MAX_WIDTH:
            return f"the Triton kernel takes head widths up to {MAX_WIDTH}, not {tensor.shape[-1]}"
    if any(operand.device != problem.q.device for operand in problem.operands):
        return "the Triton kernel needs masks and biases on the queries' device"
    return device_obstacle(problem.q.device)


def speed(problem: Problem) -> Speed:
    return Speed.COMPILED if problem.q.is_cuda else Speed.UNSUITED


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    from attn_rewrite.kernels.triton import flash

    return flash.forward(problem)


def backward(
    problem: Problem, out: Tensor, statistics: Tensor, grad_out: Tensor, wanted: Sequence[int]
) -> Gradients:
    from attn_rewrite.kernels.triton import flash

    return flash.backward(problem, out, statistics, grad_out, wanted)


def checksum(words: Tensor, mixers: tuple[int, int]) -> Tensor:
    from attn_rewrite.kernels.triton import checksum

    return checksum.checksum(words, mixers)


def dropout(x: Tensor, p: float, seed: Tensor) -> Tensor:
    from attn_rewrite.kernels.triton import dropout

    return dropout.dropout(x, p, seed)


def workspace(problem: Problem, grad_out: Tensor | None, wanted: Sequence[int]) -> int:
    if grad_out is None:
        return 0
    row_terms = 4 * 4 * problem.q.shape[:-1].numel()
    # Sums are kept in float32: of each operand's gradient, and of dK and dV for each group.
    sums = sum(x.numel() for n in wanted if (x := problem.operands[n]).dtype != torch.float32)
    groups = division.backward_sharing(problem, tiles.card_of(problem.q.device)).groups
    for x in (x for x in (problem.k, problem.v) if x.shape[:-2] != groups):
        sums += math.prod((*groups, *x.shape[-2:])) + x.numel() * (x.dtype != torch.float32)
    return row_terms + 4 * sums + (size_of(grad_out) if grad_out.stride(-1) != 1 else 0)


def is_sparse(problem: Problem) -> bool:
    return bool(
        band_of(problem.spec, problem.queries, problem.keys, tuple(problem.sizes)).diagonals
    )


@cache
def _installed() -> bool:
    return find_spec("triton") is not None


def device_obstacle(device: torch.device) -> str | None:
    if not _installed() and (device.type == "cpu" or torch.cuda.is_available()):
        return "Triton is not installed"
    if device.type == "cpu":
        interpreted = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on")
        return None if interpreted else "Triton runs CPU tensors only under TRITON_INTERPRET=1"
    if device.type != "cuda" or torch.version.hip:
        return "the Triton kernel needs an NVIDIA GPU"
    if tiles.is_present(device):  # an absent card is taken to be capable
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            return f"the Triton kernel needs sm_80 or newer, and this card is sm_{major}{minor}"
    return None


KERNEL = Kernel(
    "triton",
    obstacle,
    speed,
    forward,
    backward,
    workspace,
    is_sparse,
    prepare=prepass.with_block_map,
    knobs=tiles.knobs,
)
