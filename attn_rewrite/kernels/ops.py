"""The registered ops, through which autograd, Inductor and CUDA graphs see every kernel.

`attention` is what a rewritten graph holds. Tracing for a compiler splits it into
`attention_forward` and `attention_backward`, which have no autograd code to pay for on each call.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.internals import ambient, operators, symbolics
from attn_rewrite.internals.library import define_composite_op, define_opaque_op
from attn_rewrite.kernels.bounds import check_bounds, wary_if_lifted
from attn_rewrite.kernels.derivatives import last_derivative
from attn_rewrite.kernels.kernel import Kernel
from attn_rewrite.kernels.problem import RESULTS, Problem
from attn_rewrite.kernels.registry import KERNELS, choose
from attn_rewrite.spec.attention import Attention

_QKV = RESULTS[1:]
_INPUTS = (
    "str kernel, str spec, Tensor q, Tensor k, Tensor v, Tensor? sink, "
    "Tensor[] operands, SymInt[] sizes, int[] layout"
)
_SAVED = "Tensor out, Tensor statistics, Tensor grad_out, int[] wanted"
_WITH_COMPOSITE = {name for name, kernel in KERNELS.items() if kernel.composite}


def attend(kernel: str, problem: Problem, order: Sequence[int] | None = None) -> Tensor:
    """Run `problem` differentiably, on the named kernel or the one that "auto" finds at each call.

    `order` lays the result's batch and query axes out in memory, by default as the queries' are.
    Each gradient is laid out as its input is, so that the views behind that input cost no copy.
    """
    p, traced = problem, type(problem.q) is not Tensor
    if not traced and kernel in _WITH_COMPOSITE and (out := _composite(kernel, p)) is not None:
        return out
    p = p if kernel == "auto" else KERNELS[kernel].prepare(p)
    strides = p.q.stride(), p.k.stride(), p.v.stride()
    q, k, v = map(_memory_order, map(_hints, strides) if traced else strides)
    inputs = p.q, p.k, p.v, p.sink, list(p.operands), list(p.sizes), [*(order or q), *q, *k, *v]
    call = ATTENTION if traced else _differentiable_op
    return call(kernel, p.spec.literal, *inputs)


def body_for(kernel: str) -> Callable[..., Tensor]:
    """What the op `attention` does for calls that name this kernel, without the dispatcher."""
    return _composite_or_op if kernel in _WITH_COMPOSITE else _differentiable_op


def read_call(args: Sequence[Any]) -> tuple[str, Problem, Tensor | None, Sequence[int]]:
    """The kernel, the problem, and `grad_out` and `wanted` if any, from an op's arguments."""
    grad_out, wanted = args[11:] or (None, ())
    kernel, spec, q, k, v, sink, operands, sizes, layout = args[:9]
    lists = operands or (), sizes or (), layout  # AOTInductor passes an empty one as None
    return kernel, Problem(Attention.parse(spec), q, k, v, sink, *lists), grad_out, wanted


def _hints(strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(symbolics.hint, strides))


@lru_cache(1024)
def _memory_order(strides: tuple[int, ...]) -> list[int]:
    return sorted(range(len(strides) - 1), key=lambda axis: -(strides[axis] or math.inf))


def _is_empty(problem: Problem) -> bool:
    return 0 in problem.q.shape[:-1] or 0 in problem.v.shape


def _beyond_qkv(problem: Problem, wanted: Sequence[int]) -> list[Tensor]:
    """The other inputs that get a gradient."""
    sink = [] if problem.sink is None else [problem.sink]
    return [*sink, *map(problem.operands.__getitem__, wanted)]


def _conformed(x: Tensor, dtype: torch.dtype, order: Sequence[int]) -> Tensor:
    """`x`, or a copy if a kernel has not made it as the fake op promises."""
    if x.dtype == dtype and _memory_is_in(tuple(order), x.shape, x.stride()):
        return x
    return torch.empty_permuted(x.shape, tuple(order), dtype=dtype, device=x.device).copy_(x)


@lru_cache(1024)
def _memory_is_in(order: tuple[int, ...], shape: Sequence[int], strides: Sequence[int]) -> bool:
    inside = (math.prod(shape[inner] for inner in order[n + 1 :]) for n in range(len(order)))
    pairs = zip(order, inside, strict=True)
    return all(shape[axis] == 1 or strides[axis] == size for axis, size in pairs)


def _settled(name: str, problem: Problem) -> tuple[Kernel, Problem]:
    """The kernel and the problem to run, given what the operands now hold."""
    wary = wary_if_lifted(problem) if problem.spec.lifts else problem
    if name != "auto" and wary is problem:
        return KERNELS[name], problem
    problem = replace(wary, operands=wary.operands[: wary.spec.operand_count])  # unprepared
    if name == "auto" or KERNELS[name].obstacle(problem):
        name = choose("auto", problem, in_op=True)
    return KERNELS[name], KERNELS[name].prepare(problem)


def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    name, problem, _, _ = read_call(args)
    if _is_empty(problem):
        return problem.new_output().zero_(), problem.new_statistics().zero_()
    with operators.no_autocast(), operators.no_autograd():
        check_bounds(problem)
        kernel, problem = _settled(name, problem)
        out, statistics = kernel.forward(problem)
        return _conformed(out, problem.v.dtype, problem.order("out")), statistics


def _backward(*args: Any) -> list[Tensor]:
    name, problem, _, wanted = read_call(args)
    if _is_empty(problem):
        return [x.zero_() for x in _fake_backward(*args)]
    with operators.no_autocast(), operators.no_autograd():
        kernel, problem = _settled(name, problem)
        d = kernel.backward(problem, *args[9:])
    qkv = [
        _conformed(d.q, problem.q.dtype, problem.order("q")),
        _conformed(d.k, problem.k.dtype, problem.order("k")),
        _conformed(d.v, problem.v.dtype, problem.order("v")),
    ]
    if d.sink is None and not wanted:
        return qkv
    rest = [*([] if d.sink is None else [d.sink]), *map(d.operands.__getitem__, wanted)]
    pairs = zip(rest, _beyond_qkv(problem, wanted), strict=True)
    return [*qkv, *[_conformed(grad, x.dtype, range(x.ndim)) for grad, x in pairs]]


def _fake_forward(*args: Any) -> tuple[Tensor, Tensor]:
    _, problem, _, _ = read_call(args)
    return problem.new_output(), problem.new_statistics()


def _fake_backward(*args: Any) -> list[Tensor]:
    _, problem, _, wanted = read_call(args)
    rest = [x.new_empty(x.shape) for x in _beyond_qkv(problem, wanted)]
    return [*map(problem.new_gradient, _QKV), *rest]


def _flops(*args: Any) -> int:
    """Those of eager's products: two in forward and four in backward, hidden pairs included."""
    _, problem, grad_out, _ = read_call(args)
    pairs = math.prod(problem.q.shape[:-1]) * problem.keys
    forward = 2 * pairs * (problem.q.shape[-1] + problem.v.shape[-1])
    return forward if grad_out is None else 2 * forward


def _composite(name: str, problem: Problem) -> Tensor | None:
    composite = KERNELS[name].composite
    return composite(problem) if composite and not _is_empty(problem) else None


def _composite_or_op(*args: Any) -> Tensor:
    """The kernel's composite, laid out as the op's result is, or the op if that leaves the call.

    A graph holds `attention` and not the composite, so this is decided where the call runs or is
    compiled, inside any `sdpa_kernel` context.
    """
    name, problem, _, _ = read_call(args)
    out = _composite(name, problem)
    if out is None:
        return _differentiable_op(*args)
    order = problem.order("out")
    return out.permute(order).contiguous().permute([*map(order.index, range(len(order)))])


def _differentiable_op(*args: Any) -> Tensor:
    """`attention_forward`, with `attention_backward` for its gradients."""
    kernel, spec, q, k, v, sink, operands, sizes, layout = args
    tensors = q, k, v, sink, *operands
    if torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in tensors]):
        return _Attention.apply((kernel, spec, sizes, layout), *tensors)
    return _FORWARD(*args)[0]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, *tensors: Any) -> Tensor:
        ctx.settings = kernel, spec, sizes, layout = settings
        out, statistics = _FORWARD(kernel, spec, *tensors[:4], tensors[4:], sizes, layout)
        present = [x for x in tensors if x is not None]
        if any(map(Tensor.is_inference, present)):
            tensors = tuple(x if x is None else ambient.saveable(x) for x in tensors)
        ctx.save_for_backward(out, statistics, *tensors)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_out is None:
            return (None,) * len(ctx.needs_input_grad)
        wanted = [n for n, needed in enumerate(ctx.needs_input_grad[5:]) if needed]
        saved = ctx.saved_tensors
        gradients = partial(_gradients, ctx.settings, wanted)
        dq, dk, dv, *rest = last_derivative(gradients, grad_out, *saved)
        dsink = None if saved[5] is None else rest.pop(0)
        by_number = dict(zip(wanted, rest, strict=True))
        return None, dq, dk, dv, dsink, *map(by_number.get, range(len(saved) - 6))


def _gradients(settings: Any, wanted: list[int], grad_out: Tensor, *saved: Any) -> Any:
    (kernel, spec, sizes, layout), (out, statistics, *tensors) = settings, saved
    inputs = kernel, spec, *tensors[:4], tensors[4:], sizes, layout
    return tuple(_BACKWARD(*inputs, out, statistics, grad_out, wanted))


ATTENTION = define_composite_op(
    f"attention({_INPUTS}) -> Tensor", lambda *args: body_for(args[0])(*args)
)
_FORWARD = define_opaque_op(
    f"attention_forward({_INPUTS}) -> (Tensor, Tensor)", _forward, _fake_forward, flops=_flops
)
_BACKWARD = define_opaque_op(
    f"attention_backward({_INPUTS}, {_SAVED}) -> Tensor[]", _backward, _fake_backward, flops=_flops
)
