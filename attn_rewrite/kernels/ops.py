"""The registered op, through which autograd, Inductor and CUDA graphs see every kernel."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_rewrite import internals
from attn_rewrite.kernels import sdpa
from attn_rewrite.kernels.problem import Gradients, Problem
from attn_rewrite.kernels.tiled import kernel as tiled
from attn_rewrite.spec.attention import Attention

_INPUTS = (
    "str kernel, str spec, Tensor q, Tensor k, Tensor v, Tensor? sink, "
    "Tensor[] operands, SymInt[] sizes"
)
_SAVED = "Tensor out, Tensor statistics, Tensor grad_out, int[] wanted"
torch.library.define("attn_rewrite::attention", f"({_INPUTS}) -> (Tensor, Tensor)")
torch.library.define("attn_rewrite::attention_backward", f"({_INPUTS}, {_SAVED}) -> Tensor[]")


class Kernel(NamedTuple):
    forward: Callable[[Problem], tuple[Tensor, Tensor]]
    backward: Callable[[Problem, Tensor, Tensor, Tensor, Sequence[int]], Gradients]


@cache
def implementation(kernel: str) -> Kernel:
    if kernel == "triton":
        from attn_rewrite.kernels.triton import flash

        return Kernel(flash.forward, flash.backward)
    return {
        "sdpa": Kernel(sdpa.forward, sdpa.backward),
        "tiled": Kernel(tiled.forward, tiled.backward),
        "sparse": Kernel(partial(tiled.forward, gather=True), partial(tiled.backward, gather=True)),
    }[kernel]


def attend(kernel: str, problem: Problem) -> Tensor:
    """Run `problem` on the named kernel, differentiably."""
    if kernel == "sdpa" and problem.q.is_cuda and not _is_empty(problem):
        return sdpa.on_gpu(problem)
    p = problem
    return torch.ops.attn_rewrite.attention(
        kernel, p.spec.literal, p.q, p.k, p.v, p.sink, list(p.operands), list(p.sizes)
    )[0]


def _is_empty(problem: Problem) -> bool:
    return 0 in problem.q.shape[:-1] or 0 in problem.v.shape


def _differentiable(problem: Problem, wanted: Sequence[int]) -> list[Tensor]:
    sink = [] if problem.sink is None else [problem.sink]
    return [problem.q, problem.k, problem.v, *sink, *(problem.operands[n] for n in wanted)]


@torch.library.impl("attn_rewrite::attention", "default")
def _forward(kernel: str, spec: str, *inputs: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(Attention.parse(spec), *inputs)
    if _is_empty(problem):
        return problem.new_output().zero_(), problem.new_statistics().zero_()
    with internals.no_autocast(), torch.no_grad():
        return implementation(kernel).forward(problem)


@torch.library.impl("attn_rewrite::attention_backward", "default")
def _backward(kernel: str, spec: str, *arguments: Any) -> list[Tensor]:
    *inputs, out, statistics, grad_out, wanted = arguments
    problem = Problem(Attention.parse(spec), *inputs)
    sources = _differentiable(problem, wanted)
    if _is_empty(problem):
        return [x.new_zeros(x.shape) for x in sources]
    with internals.no_autocast(), torch.no_grad():
        d = implementation(kernel).backward(problem, out, statistics, grad_out, wanted)
    grads = [d.q, d.k, d.v, *([] if d.sink is None else [d.sink]), *(d.operands[n] for n in wanted)]
    return [grad.to(x.dtype).contiguous() for grad, x in zip(grads, sources, strict=True)]


@torch.library.register_fake("attn_rewrite::attention")
def _fake_forward(kernel: str, spec: str, *inputs: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(Attention.parse(spec), *inputs)
    return problem.new_output(), problem.new_statistics()


@torch.library.register_fake("attn_rewrite::attention_backward")
def _fake_backward(kernel: str, spec: str, *arguments: Any) -> list[Tensor]:
    *inputs, _, _, _, wanted = arguments
    return [
        x.new_empty(x.shape)
        for x in _differentiable(Problem(Attention.parse(spec), *inputs), wanted)
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.kernel, ctx.spec, q, k, v, sink, operands, ctx.sizes = inputs
    ctx.wanted = [n for n, operand in enumerate(operands) if operand.requires_grad]
    ctx.save_for_backward(q, k, v, sink, *output, *operands)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Any, ...]:
    q, k, v, sink, out, statistics, *operands = ctx.saved_tensors
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    dq, dk, dv, *rest = torch.ops.attn_rewrite.attention_backward(
        ctx.kernel,
        ctx.spec,
        q,
        k,
        v,
        sink,
        operands,
        ctx.sizes,
        out,
        statistics,
        grad_out,
        ctx.wanted,
    )
    dsink = None if sink is None else rest.pop(0)
    by_number = dict(zip(ctx.wanted, rest, strict=True))
    # The gradients mirror the inputs' structure, in which an empty list counts as one of tensors.
    return (
        None,
        None,
        dq,
        dk,
        dv,
        dsink,
        [*map(by_number.get, range(len(operands)))],
        None if ctx.sizes else [],
    )


def _refuse(ctx: Any, *grads: Any) -> None:
    raise NotImplementedError("fused attention has no second derivative")


torch.library.register_autograd("attn_rewrite::attention", _differentiate, setup_context=_save)
torch.library.register_autograd("attn_rewrite::attention_backward", _refuse)
