"""The registered ops. As with `attention`, tracing for a compiler splits `chunked` in two."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.internals import ambient, operators, symbolics
from attn_rewrite.internals.library import define_composite_op, define_opaque_op
from attn_rewrite.kernels.chunked import flops, run
from attn_rewrite.kernels.chunked.plan import Plan, default_budget, plan_for
from attn_rewrite.kernels.chunked.program import Program, device_of
from attn_rewrite.kernels.derivatives import last_derivative
from attn_rewrite.kernels.problem import size_of
from attn_rewrite.spec.expr import widened

# A budget of 0 stands for the default, which is chosen where the op runs.
_INPUTS = "str program, Tensor[] inputs, SymInt[] sizes, int budget"


def chunked(
    program: Program, inputs: Sequence[Tensor], sizes: Sequence[int], budget: int = 0
) -> Tensor:
    """Run `program` in blocks, differentiably."""
    # What the original detaches gets no gradient, which an optimiser tells from a zero one.
    inputs = [x if n in program.differentiable else x.detach() for n, x in enumerate(inputs)]
    return _CHUNKED(program.literal, inputs, list(sizes), budget)


def whole(program: Program, sizes: Sequence[int], *inputs: Tensor) -> Tensor:
    """Run `program` as eager would have, autograd included."""
    plan = plan_for(program, tuple(sizes), math.inf)
    return run.evaluate(plan, plan.typical(), inputs)[0]


def workspace(args: Sequence[Any], device: torch.device) -> int:
    """The bytes that a call with these arguments holds besides its results, at most."""
    literal, inputs, sizes, budget, *backward = args
    plan = _plan(literal, device, sizes, budget)
    if not backward:
        return plan.held()
    narrow = [inputs[n] for n in backward[1] if widened(inputs[n].dtype) != inputs[n].dtype]
    return plan.footprint + plan.held() + 2 * size_of(*narrow)


def _plan(literal: str, device: torch.device, sizes: Sequence[int], budget: int) -> Plan:
    program, sizes = Program.parse(literal), tuple(sizes or ())  # None from AOTInductor
    return plan_for(program, sizes, budget or default_budget(program, sizes, device))


def _forward(literal: str, inputs: list[Tensor], sizes: list[int], budget: int) -> Tensor:
    out = _fake_forward(literal, inputs, sizes, budget)
    with operators.no_autocast(), torch.no_grad():
        return run.forward(_plan(literal, device_of(inputs), sizes, budget), inputs, out)


def _backward(*args: Any) -> list[Tensor]:
    literal, inputs, sizes, budget, grad, wanted = args
    with operators.no_autocast(), torch.no_grad():
        return run.backward(_plan(literal, device_of(inputs), sizes, budget), inputs, grad, wanted)


def _fake_forward(literal: str, inputs: list[Tensor], sizes: list[int], budget: int) -> Tensor:
    shape, strides, dtype = Program.parse(literal).result_layout(sizes)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device_of(inputs))


def _fake_backward(*args: Any) -> list[Tensor]:
    _, inputs, *_, wanted = args
    return [inputs[n].new_empty(inputs[n].shape) for n in wanted]


def _flops(*args: Any) -> int:
    literal, _, sizes, _, *backward = args
    wanted = tuple(backward[1]) if backward else None
    return flops.count(Program.parse(literal), tuple(map(symbolics.hint, sizes)), wanted)


def _chunked(literal: str, inputs: list[Tensor], sizes: list[int], budget: int) -> Tensor:
    return _Chunked.apply((literal, sizes, budget), *inputs)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, *inputs: Tensor) -> Tensor:
        ctx.settings = literal, sizes, budget = settings
        ctx.save_for_backward(*map(ambient.saveable, inputs))
        ctx.set_materialize_grads(False)
        return _FORWARD(literal, inputs, sizes, budget)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = [n for n, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        found = {}
        if grad is not None:
            gradients = partial(_gradients, ctx.settings, wanted)
            found = dict(
                zip(wanted, last_derivative(gradients, grad, *ctx.saved_tensors), strict=True)
            )
        return None, *map(found.get, range(len(ctx.needs_input_grad) - 1))


def _gradients(settings: Any, wanted: list[int], grad: Tensor, *inputs: Tensor) -> list[Tensor]:
    literal, sizes, budget = settings
    return _BACKWARD(literal, inputs, sizes, budget, grad, wanted)


_CHUNKED = define_composite_op(f"chunked({_INPUTS}) -> Tensor", _chunked)
_FORWARD = define_opaque_op(
    f"chunked_forward({_INPUTS}) -> Tensor", _forward, _fake_forward, flops=_flops
)
_BACKWARD = define_opaque_op(
    f"chunked_backward({_INPUTS}, Tensor grad, int[] wanted) -> Tensor[]",
    _backward,
    _fake_backward,
    flops=_flops,
)
