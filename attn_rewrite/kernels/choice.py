"""Which kernel runs a problem."""

import torch

from attn_rewrite import internals
from attn_rewrite.kernels import sdpa
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.triton import support

KERNELS = ("auto", "triton", "sdpa", "tiled")


class KernelUnavailableError(ValueError):
    """A kernel that was asked for by name cannot run this attention."""


def choose(requested: str, problem: Problem, *, sparse: bool = False) -> str:
    """The op's name for the kernel. Reads shapes and types, never values.

    `sparse` says that the visible keys are scattered. Triton's kernel sees that for itself;
    `tiled` gives way to its twin, which gathers them.
    """
    if requested not in KERNELS:
        raise ValueError(f"kernel must be one of {', '.join(KERNELS)}, not {requested!r}")
    kernel = _fastest(problem) if requested == "auto" else requested
    if kernel == "tiled":
        return "sparse" if sparse else "tiled"
    if why := (support if kernel == "triton" else sdpa).obstacle(problem):
        raise KernelUnavailableError(f"kernel={kernel!r} cannot run this attention: {why}")
    return kernel


def _fastest(problem: Problem) -> str:
    exact_in_sdpa = sdpa.obstacle(problem) is None
    if problem.q.is_cuda and support.obstacle(problem) is None:
        return "sdpa" if exact_in_sdpa and _vendor_wins(problem) else "triton"
    return "sdpa" if exact_in_sdpa else "tiled"


def _vendor_wins(problem: Problem) -> bool:
    """cuDNN leads on plain and causal half precision from Hopper on, decoding apart."""
    q = problem.q
    if q.dtype == torch.float32 or internals.known(problem.queries < 128):
        return False
    return torch.cuda.is_available() and torch.cuda.get_device_capability(q.device) >= (9, 0)
