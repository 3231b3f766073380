"""The CPU kernel as the registry knows it. llvmlite is imported only when it is needed."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from attn_rewrite.internals import locks, symbolics
from attn_rewrite.kernels.kernel import Kernel, Speed
from attn_rewrite.kernels.problem import Gradients, Problem
from attn_rewrite.spec.expr import dtype_name

_FLOATS = {torch.float32, torch.bfloat16, torch.float16}
_OPERANDS = _FLOATS | {torch.float64, torch.bool, torch.uint8}
_OPERANDS |= {torch.int8, torch.int16, torch.int32, torch.int64}
_MATRIX_UNITS = {torch.bfloat16: "amx-bf16", torch.float16: "amx-fp16"}
WIDEST = 1024  # beyond this, a block of queries outgrows the cache
_importing = locks.fork_safe_lock()  # a child would wait for ever for a half-imported module


def obstacle(problem: Problem) -> str | None:
    for x in problem.q, problem.v:
        if x.dtype not in _FLOATS:
            return f"it does not take {dtype_name(x.dtype)}"
    for x in problem.q, problem.k, problem.v, *problem.operands:
        if not x.is_cpu:
            return f"it takes CPU tensors, and one is on {x.device}"
        if x.dtype not in _OPERANDS:
            return f"it does not read {dtype_name(x.dtype)}"
    return host_obstacle()


def speed(problem: Problem) -> Speed:
    """PyTorch's kernel can use a matrix unit, Intel's or Apple's, given enough queries."""
    if not problem.q.is_cpu or host_obstacle():
        return Speed.UNSUITED
    if symbolics.known(problem.q.shape[-1] + problem.v.shape[-1] > 2 * WIDEST):
        return Speed.UNSUITED
    host, dtype = _module("target").host(), problem.q.dtype
    apple = sys.platform == "darwin" and host.is_arm and dtype == torch.float32
    if (apple or _MATRIX_UNITS.get(dtype) in host.features) and not symbolics.known(
        problem.queries < 32
    ):
        return Speed.OUTMATCHED
    return Speed.COMPILED


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    return _module("launch").forward(problem)


def backward(
    problem: Problem, out: Tensor, statistics: Tensor, grad_out: Tensor, wanted: Sequence[int]
) -> Gradients:
    return _module("launch").backward(problem, out, statistics, grad_out, wanted)


def dropout(x: Tensor, p: float, seed: Tensor) -> Tensor:
    return _module("dropout").dropout(x, p, seed)


def workspace(problem: Problem, grad_out: Tensor | None, wanted: Sequence[int]) -> int:
    return _module("launch").workspace(problem, grad_out, wanted)


def is_sparse(problem: Problem) -> bool:
    return _module("launch").plan_for(problem, None).is_sparse


@cache
def _module(name: str) -> ModuleType:
    with _importing:
        return import_module(f"{__package__}.{name}")


@cache
def host_obstacle() -> str | None:
    try:
        host = _module("target").host()
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be loaded: {error}"
    return None if host.is_supported else "it needs AVX2 or NEON, on Linux or macOS"


KERNEL = Kernel("cpu", obstacle, speed, forward, backward, workspace, is_sparse)
