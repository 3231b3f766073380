"""PyTorch's own fused kernels, for the specs that they compute exactly."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from attn_rewrite.internals import ambient, operators, switches, symbolics
from attn_rewrite.kernels.cpu import kernel as cpu
from attn_rewrite.kernels.kernel import Kernel, Speed
from attn_rewrite.kernels.problem import Gradients, Problem, size_of, spread, summed
from attn_rewrite.kernels.schedule.evaluate import Evaluator
from attn_rewrite.kernels.tiled import kernel as tiled
from attn_rewrite.kernels.triton import kernel as triton
from attn_rewrite.kernels.triton import tiles
from attn_rewrite.spec.algebra import assuming, call, const
from attn_rewrite.spec.attention import Attention, scale_of
from attn_rewrite.spec.expr import AGE, QUERY_AXIS, TRUE, Expr
from attn_rewrite.spec.visibility import SCORE_LIMIT, STARVED, at_most

_CAUSAL = call("le", 0, AGE), call("lt", -1, AGE)


class _Form(NamedTuple):
    scale: float
    causal: bool
    bias: Expr | None  # a function of the key, or of age
    fill_is_deep: bool  # so that no visible score can sink to it

    @property
    def by_age(self) -> bool:
        return self.bias is not None and QUERY_AXIS in self.bias.axes


@lru_cache(1024)
def _form(spec: Attention) -> _Form | None:
    """The score as `scale * s + bias`, perhaps causal, on every row that is not starved."""
    visibility = spec.visibility
    if visibility.by_pair is not TRUE or visibility.by_age not in (TRUE, *_CAUSAL):
        return None
    visible = assuming(visibility.interior, visibility.by_key)
    scaled, bias = visible, const(0, visible.dtype)
    if visible.op == "add":
        bias, scaled = sorted(visible.args, key=lambda term: term.depends_on_scores)
    elif visible.op == "sub":
        scaled, bias = visible.args[0], call("neg", visible.args[1])
    scale, causal = scale_of(scaled), visibility.by_age is not TRUE
    bias = call("where", visibility.by_key, bias, -math.inf)
    if scale is None or not 0 < scale < math.inf or bias.depends_on_scores:
        return None
    if QUERY_AXIS in bias.axes and (causal or not bias.shift_invariant):
        return None
    below_every_score = at_most(spec.score, -2 * SCORE_LIMIT * max(scale, 1), wary=True)
    is_deep = call("not", below_every_score) is visibility.by_age
    return _Form(scale, causal, None if bias.constant == 0 else bias, is_deep)


def obstacle(problem: Problem) -> str | None:
    spec, q, k, v = problem.spec, problem.q, problem.k, problem.v
    form = _form(spec)
    if spec.weight.op != "weight":
        return "it has no exact fused form of dropout or other steps after softmax"
    if form is None or problem.sink is not None:
        return "it fuses only a constant scale, a causal mask, and a bias by key or by distance"
    if q.dtype != v.dtype or not symbolics.known(k.shape[-1] == v.shape[-1]):
        return "values must have the keys' dtype and width"
    if q.device.type == "cpu":
        return None
    if q.device.type != "cuda" or q.dtype == torch.float64:
        return f"it has no fused kernel for {q.dtype} on {q.device.type}"
    if not (symbolics.known(q.shape[-1] % 8 == 0) and symbolics.known(q.shape[-1] <= 256)):
        return "the head width must be a multiple of 8, up to 256"
    # Only the CPU can look for starved rows without a stall, so here there must be none.
    if form.bias is not None or not form.fill_is_deep:
        return "on a GPU it is not exact for rows whose keys are all masked"
    if form.causal and not symbolics.known(problem.queries == problem.keys):
        return "its causal GPU kernels need as many queries as keys"
    if symbolics.known(math.prod(problem.batch[:-1]) > 65535):
        return "the batch is too large for its GPU kernels"
    return backend_obstacle(problem)


def backend_obstacle(problem: Problem) -> str | None:
    """Why PyTorch's public call would not run a fused kernel now, or None if it would."""
    if _backend(problem) in (SDPBackend.MATH.value, SDPBackend.ERROR.value):
        return "PyTorch has no fused kernel for it on this card, or `sdpa_kernel` allows none"
    return None


def speed(problem: Problem) -> Speed:
    """cuDNN leads where PyTorch prefers it, but it plans anew for each length."""
    q, lengths = problem.q, (problem.queries, problem.keys)
    if _would_only_warn(q):
        return Speed.UNSUITED
    decodes = type(q) is Tensor and problem.queries < 128  # called by name, with a growing cache
    fixed = all(isinstance(n, int) for n in lengths) and not decodes
    if not (q.is_cuda and q.itemsize == 2 and fixed):
        return Speed.LIBRARY
    is_cudnn = _form(problem.spec) and _backend(problem) == SDPBackend.CUDNN_ATTENTION.value
    return Speed.VENDOR if is_cudnn else Speed.LIBRARY


def _would_only_warn(q: Tensor) -> bool:
    """Whether `warn_only` lets PyTorch's backward warn and vary, where eager's does neither."""
    return switches.is_warn_only() and switches.is_deterministic() and q.is_cuda


def on_gpu(problem: Problem) -> Tensor | None:
    return through_public_call(problem) if problem.q.is_cuda else None


def through_public_call(problem: Problem) -> Tensor | None:
    """PyTorch's call, which picks the vendor's kernel and has its own backward.

    None if PyTorch's switches now rule it out. They may have changed since this kernel was chosen.
    """
    if backend_obstacle(problem) or _would_only_warn(problem.q):
        return None
    form = _form(problem.spec)
    assert form is not None
    q, k, v = _four_axes(problem)
    if _is_grouped(q, k) and q.dtype == torch.float32:  # only half precision takes groups
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    with operators.no_autocast():
        out = F.scaled_dot_product_attention(
            q, k, v, is_causal=form.causal, scale=form.scale, enable_gqa=_is_grouped(q, k)
        )
    return out.reshape(*problem.q.shape[:-1], -1)


def _is_grouped(q: Tensor, k: Tensor) -> bool:
    """A plain bool, even where the sizes are symbols."""
    return not symbolics.known(k.shape[-3] == q.shape[-3])


def _backend(problem: Problem) -> int | None:
    """The kernel that PyTorch would pick under its switches now. None if the card is not here."""
    q, k, form = problem.q, problem.k, _form(problem.spec)
    grouped = _is_grouped(q, k) and q.itemsize == 2
    sizes = map(symbolics.hint, (problem.queries, problem.keys, q.shape[-1]))
    if type(q) is not Tensor:  # the answer is about to be built into a graph
        switches.guard_on_sdpa_switches()
    causal = bool(form and form.causal)
    return _asked(switches.sdpa_switches(), q.device, q.dtype, *sizes, causal, grouped)


@lru_cache(1024)
def _asked(
    _switches: Hashable,  # PyTorch reads them itself; here they key the cache
    device: torch.device,
    dtype: torch.dtype,
    queries: int,
    keys: int,
    width: int,
    causal: bool,
    grouped: bool,
) -> int | None:
    """PyTorch answers only for real tensors. One row, repeated, is enough of each."""
    if not tiles.is_present(device):
        return None
    with ambient.neutral(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of why each kernel is unfit, where all are
        row = torch.empty(width, dtype=dtype, device=device, requires_grad=True)
        q, k = row.expand(1, 2, queries, width), row.expand(1, 2 - grouped, keys, width)
        try:
            return operators.sdpa_backend(q, k, k, is_causal=causal, enable_gqa=grouped)
        except RuntimeError:
            return SDPBackend.ERROR.value


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """PyTorch's CPU kernel. A GPU comes here only with what `through_public_call` left."""
    if not (problem.q.is_cpu and switches.is_flash_enabled()):
        return _exact(problem).forward(problem)
    q, k, v = _four_axes(problem)
    turn, arguments = _call(problem)
    out, logsumexp = operators.cpu_flash(turn(q), k, v, **arguments)
    # PyTorch answers an empty row, and sometimes a NaN one, with zeros and a logsumexp of 0.
    low, high = logsumexp.abs().aminmax()
    if not 0 < low.item() <= high.item() < -STARVED:
        return _exact(problem).forward(problem)
    logsumexp = turn(logsumexp[..., None]).reshape(problem.q.shape[:-1]).float()
    statistics = torch.stack([logsumexp, torch.ones_like(logsumexp)])
    return turn(out).reshape(problem.q.shape), statistics


def backward(
    problem: Problem, out: Tensor, statistics: Tensor, grad_out: Tensor, wanted: Sequence[int]
) -> Gradients:
    """It follows forward, whatever `sdpa_kernel` allows by now."""
    shift, total = statistics.unbind()
    if not (problem.q.is_cpu and (total == 1).all()):  # forward handed the call on
        return _exact(problem).backward(problem, out, statistics, grad_out, wanted)
    q, k, v = _four_axes(problem)
    logsumexp = shift.view(q.shape[:-1])
    # One float32 logsumexp is too coarse for float64, and for large scores.
    coarse = q.dtype == torch.float64 or not logsumexp.abs().max().item() < 100
    if wanted or coarse or not k.sum(dtype=torch.float32).isfinite():  # a mask may erase a NaN key
        kernel = tiled.KERNEL if coarse else _exact(problem)  # tiled reads no statistics
        return kernel.backward(problem, out, statistics, grad_out, wanted)
    turn, arguments = _call(problem)
    grad_out, out = turn(grad_out.reshape(q.shape)), turn(out.reshape(q.shape))
    logsumexp = turn(logsumexp[..., None])[..., 0]
    dq, dk, dv = operators.cpu_flash_backward(grad_out, turn(q), k, v, out, logsumexp, **arguments)
    dk, dv = (d.reshape(*problem.batch[:-1], *d.shape[1:]) for d in (dk, dv))
    dq = turn(dq).reshape(problem.q.shape)
    return Gradients(dq, summed(dk, problem.k), summed(dv, problem.v), None, {})


def workspace(problem: Problem, grad_out: Tensor | None, wanted: Sequence[int]) -> int:
    """On the CPU, PyTorch's kernel puts the heads last, and the op copies what should differ."""
    q, k, v = problem.q, problem.k, problem.v
    rows = 256 if problem.queries >= 768 else 64 if problem.queries >= 192 else 32
    score_bytes = 6 if q.element_size() == 2 else q.element_size()  # halves have a float32 twin
    blocks = score_bytes * rows * min(problem.keys, 512) * torch.get_num_threads()
    copied = q.shape[-3] > 1 and problem.order("out" if grad_out is None else "q") != (0, 2, 1, 3)
    if grad_out is None:
        return 4 * q.shape[:-1].numel() + max(blocks, copied * size_of(q))
    return max(2 * blocks, copied * size_of(q, k, v))


def _exact(problem: Problem) -> Kernel:
    """The kernel for when PyTorch's is switched off, or would not answer as eager does."""
    generated = cpu.KERNEL if problem.q.is_cpu else triton.KERNEL
    return tiled.KERNEL if generated.obstacle(problem) else generated


def _four_axes(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """[batch, heads, length, width] with unit stride along the width. Heads may stay grouped."""
    q, k, v = problem.q, problem.k, problem.v
    if q.dim() != 4 or not symbolics.known(q.shape[0] == k.shape[0]) or k.shape[:2] != v.shape[:2]:
        heads = k.shape[-3] if symbolics.known(k.shape[-3] == v.shape[-3]) else q.shape[-3]
        k, v = (spread(x, (*problem.batch[:-1], heads)) for x in (k, v))
        q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (q, k, v))
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    return q, k, v


def _call(problem: Problem) -> tuple[Callable[[Tensor], Tensor], dict[str, Any]]:
    """What to do to tensors of query rows, on the way in and out, and the other arguments.

    With the rows reversed, a bias by age is an overlapping view of one vector: it is never stored.
    """
    form, mask = _form(problem.spec), None
    assert form is not None
    if form.bias is not None:
        rows = range(problem.queries - 1, problem.queries)
        keys = range(problem.keys + form.by_age * (problem.queries - 1))
        mask = Evaluator.over(problem, rows, keys)(form.bias).expand(*problem.batch, 1, len(keys))
        dtype = torch.promote_types(problem.q.dtype, torch.float32)
        mask = mask.reshape(-1, problem.batch[-1], len(keys)).to(dtype).contiguous()
        mask = mask.unfold(-1, problem.keys, 1)
    arguments = {"dropout_p": 0.0, "is_causal": form.causal, "attn_mask": mask, "scale": form.scale}
    return (lambda x: x.flip(-2) if form.by_age else x), arguments


KERNEL = Kernel("sdpa", obstacle, speed, forward, backward, workspace, composite=on_gpu)
