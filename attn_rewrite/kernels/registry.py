"""Every kernel, and which of them runs a problem."""

from attn_rewrite.kernels import sdpa
from attn_rewrite.kernels.cpu import kernel as cpu
from attn_rewrite.kernels.determinism import without_atomics_on_request
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.tiled import kernel as tiled
from attn_rewrite.kernels.triton import kernel as triton

_ALL = without_atomics_on_request(triton.KERNEL), cpu.KERNEL, sdpa.KERNEL, tiled.KERNEL
KERNELS = {kernel.name: kernel for kernel in _ALL}
CHOICES = ("auto", *KERNELS)


class KernelUnavailableError(ValueError):
    """A kernel that was asked for by name cannot run this attention."""


def choose(requested: str, problem: Problem, in_op: bool = False) -> str:
    """The name of the kernel to run. Reads shapes and types, never values.

    Inside the op it is too late for a GPU's composite, which needs autograd.
    """
    if requested not in CHOICES:
        raise ValueError(f"kernel must be one of {', '.join(CHOICES)}, not {requested!r}")
    if requested == "auto":
        usable = [x for x in KERNELS.values() if not (in_op and x.composite and problem.q.is_cuda)]
        fastest_first = sorted(usable, key=lambda kernel: -kernel.speed(problem))
        return next(kernel.name for kernel in fastest_first if kernel.obstacle(problem) is None)
    if why := KERNELS[requested].obstacle(problem):
        raise KernelUnavailableError(f"kernel={requested!r} cannot run this attention: {why}")
    return requested
