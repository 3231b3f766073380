"""What a kernel is. Each one is listed in `registry`."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from attn_rewrite.kernels.problem import Gradients, Problem

Tuning = tuple[int, ...]


class Speed(IntEnum):
    """How a kernel compares with the others on one problem. `auto` takes the highest."""

    UNSUITED = 0
    PLAIN = 1  # a loop over PyTorch's operators
    OUTMATCHED = 2  # generated for the spec, on hardware that it cannot use to the full
    LIBRARY = 3  # PyTorch's fused kernel
    COMPILED = 4  # generated for the spec
    VENDOR = 5  # PyTorch's fused kernel, on hardware that only it can use to the full


class Kernel(NamedTuple):
    """`obstacle`, `speed` and `workspace` read shapes and types, so fake tensors will do."""

    name: str
    obstacle: Callable[[Problem], str | None]  # why it cannot run a problem, or None if it can
    speed: Callable[[Problem], Speed]
    # The output and the statistics. The problem is never empty.
    forward: Callable[[Problem], tuple[Tensor, Tensor]]
    # Takes forward's results, the output's gradient, and the numbers of the operands that need one.
    backward: Callable[[Problem, Tensor, Tensor, Tensor, Sequence[int]], Gradients]
    # The bytes that forward holds besides its results, or backward, given its last two arguments
    workspace: Callable[[Problem, Tensor | None, Sequence[int]], int]
    # Whether it visits a problem's pairs one by one, and not in blocks. None if it never does.
    is_sparse: Callable[[Problem], bool] | None = None
    # Differentiable PyTorch code to run in place of `forward`. It returns None to leave a problem.
    composite: Callable[[Problem], Tensor | None] | None = None
    # Runs ahead of the op, in the graph. It may append operands, which layers can then share.
    prepare: Callable[[Problem], Problem] = lambda problem: problem
    # For tuning, given whether it trains: for each knob, settings to add to `Attention.tuning`
    knobs: Callable[[Problem, bool], Sequence[Sequence[Tuning]]] = lambda problem, trains: ()
