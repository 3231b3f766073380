"""The registered op, through which autograd, Inductor and CUDA graphs see every kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.internals import operators, symbolics
from attn_rewrite.kernels.problem import RESULTS, Problem
from attn_rewrite.kernels.registry import KERNELS
from attn_rewrite.spec.attention import Attention

_QKV = RESULTS[1:]
_INPUTS = (
    "str kernel, str spec, Tensor q, Tensor k, Tensor v, Tensor? sink, "
    "Tensor[] operands, SymInt[] sizes, int[] layout"
)
_SAVED = "Tensor out, Tensor statistics, Tensor grad_out, int[] wanted"
torch.library.define("attn_rewrite::attention", f"({_INPUTS}) -> (Tensor, Tensor)")
torch.library.define("attn_rewrite::attention_backward", f"({_INPUTS}, {_SAVED}) -> Tensor[]")


def attend(kernel: str, problem: Problem, order: Sequence[int] | None = None) -> Tensor:
    """Run `problem` on the named kernel, differentiably.

    `order` lays the result's batch and query axes out in memory, by default as the queries' are.
    Each gradient is laid out as its input is, so that the views behind that input cost no copy.
    """
    composite, p = KERNELS[kernel].composite, problem
    if composite and not _is_empty(p) and (out := composite(p)) is not None:
        return out
    q, k, v = map(_memory_order, (p.q, p.k, p.v))
    inputs = p.q, p.k, p.v, p.sink, list(p.operands), list(p.sizes), [*(order or q), *q, *k, *v]
    return torch.ops.attn_rewrite.attention(kernel, p.spec.literal, *inputs)[0]


def read_call(args: Sequence[Any]) -> tuple[str, Problem, Tensor | None, Sequence[int]]:
    """The kernel, the problem, and `grad_out` and `wanted` if any, from either op's arguments."""
    grad_out, wanted = args[11:] or (None, ())
    return args[0], Problem(Attention.parse(args[1]), *args[2:9]), grad_out, wanted


def _memory_order(x: Tensor) -> list[int]:
    strides = [symbolics.hint(stride) for stride in x.stride()[:-1]]
    return sorted(range(len(strides)), key=lambda axis: -(strides[axis] or math.inf))


def _conformed(x: Tensor, dtype: torch.dtype, order: Sequence[int]) -> Tensor:
    """`x`, or a copy if a kernel has not made it as the fake op promises."""
    if x.dtype == dtype and x.permute(tuple(order)).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, tuple(order), dtype=dtype, device=x.device).copy_(x)


def _is_empty(problem: Problem) -> bool:
    return 0 in problem.q.shape[:-1] or 0 in problem.v.shape


def _beyond_qkv(problem: Problem, wanted: Sequence[int]) -> list[Tensor]:
    """The other inputs that get a gradient."""
    sink = [] if problem.sink is None else [problem.sink]
    return [*sink, *(problem.operands[n] for n in wanted)]


@torch.library.impl("attn_rewrite::attention", "default")
def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    kernel, problem, _, _ = read_call(args)
    if _is_empty(problem):
        return problem.new_output().zero_(), problem.new_statistics().zero_()
    with operators.no_autocast(), torch.no_grad():
        out, statistics = KERNELS[kernel].forward(problem)
        return _conformed(out, problem.v.dtype, problem.order("out")), statistics


@torch.library.impl("attn_rewrite::attention_backward", "default")
def _backward(*args: Any) -> list[Tensor]:
    kernel, problem, _, wanted = read_call(args)
    if _is_empty(problem):
        return [x.zero_() for x in _fake_backward(*args)]
    with operators.no_autocast(), torch.no_grad():
        d = KERNELS[kernel].backward(problem, *args[9:])
    qkv = [_conformed(getattr(d, x), getattr(problem, x).dtype, problem.order(x)) for x in _QKV]
    rest = [*([] if d.sink is None else [d.sink]), *(d.operands[n] for n in wanted)]
    pairs = zip(rest, _beyond_qkv(problem, wanted), strict=True)
    return [*qkv, *(_conformed(grad, x.dtype, range(x.dim())) for grad, x in pairs)]


@torch.library.register_fake("attn_rewrite::attention")
def _fake_forward(*args: Any) -> tuple[Tensor, Tensor]:
    _, problem, _, _ = read_call(args)
    return problem.new_output(), problem.new_statistics()


@torch.library.register_fake("attn_rewrite::attention_backward")
def _fake_backward(*args: Any) -> list[Tensor]:
    _, problem, _, wanted = read_call(args)
    rest = [x.new_empty(x.shape) for x in _beyond_qkv(problem, wanted)]
    return [*map(problem.new_gradient, _QKV), *rest]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.kernel, ctx.spec, q, k, v, sink, operands, ctx.sizes, ctx.layout = inputs
    ctx.wanted = [n for n, operand in enumerate(operands) if operand.requires_grad]
    ctx.save_for_backward(q, k, v, sink, *output, *operands)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Any, ...]:
    q, k, v, sink, out, statistics, *operands = ctx.saved_tensors
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    inputs = ctx.kernel, ctx.spec, q, k, v, sink, operands, ctx.sizes, ctx.layout
    saved = out, statistics, grad_out, ctx.wanted
    dq, dk, dv, *rest = torch.ops.attn_rewrite.attention_backward(*inputs, *saved)
    dsink = None if sink is None else rest.pop(0)
    by_number = dict(zip(ctx.wanted, rest, strict=True))
    # The gradients mirror the inputs' structure, in which an empty list counts as one of tensors.
    doperands = [*map(by_number.get, range(len(operands)))]
    return None, None, dq, dk, dv, dsink, doperands, None if ctx.sizes else [], None


def _refuse(ctx: Any, *grads: Any) -> None:
    raise NotImplementedError("fused attention has no second derivative")


torch.library.register_autograd("attn_rewrite::attention", _differentiate, setup_context=_save)
torch.library.register_autograd("attn_rewrite::attention_backward", _refuse)
