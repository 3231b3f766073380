"""What PyTorch's FLOP counter would find in a region's original steps."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from attn_rewrite.internals import ambient, dispatch
from attn_rewrite.kernels.chunked import run
from attn_rewrite.kernels.chunked.plan import plan_for
from attn_rewrite.kernels.chunked.program import Program, Step


@lru_cache(256)
def count(program: Program, sizes: tuple[int, ...], wanted: tuple[int, ...] | None) -> int:
    """The FLOPs of forward, or of the gradients of the inputs that `wanted` numbers.

    The steps run whole, on fake tensors, so what the blocks compute twice counts once.
    """
    from torch.utils.flop_counter import FlopCounterMode  # it imports Triton

    with dispatch.real_tensors(), ambient.differentiating():
        plan = plan_for(program.without_dropout, sizes, math.inf)
        with dispatch.FakeTensorMode(), FlopCounterMode(display=False) as counter:
            inputs = [_stand_in(step) for step in plan.steps if step.kind == "input"]
            leaves = [inputs[n].requires_grad_() for n in wanted or ()]
            out, _ = run.evaluate(plan, plan.typical(), inputs)
            forward = counter.get_total_flops()
            if wanted is None:
                return forward
            if out.requires_grad:
                torch.autograd.grad(out, leaves, torch.empty_like(out), allow_unused=True)
            return counter.get_total_flops() - forward


def _stand_in(step: Step) -> Tensor:
    """A tensor like the input `step`. One with no dimensions has a value, which a step may read."""
    dtype = getattr(torch, step.dtype)
    if step.shape:
        return torch.empty(step.shape, dtype=dtype, device="cpu")
    return torch.tensor(1, dtype=dtype, device="cpu")
