"""PyTorch's own fused kernels, for the specs that they compute exactly."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_rewrite import internals
from attn_rewrite.kernels.problem import Gradients, Problem, spread, summed
from attn_rewrite.kernels.tiled import kernel as tiled
from attn_rewrite.kernels.tiled.evaluate import Evaluator
from attn_rewrite.kernels.tiled.tile import Tile
from attn_rewrite.spec.algebra import assuming, call, const
from attn_rewrite.spec.attention import Attention, scale_of
from attn_rewrite.spec.expr import AGE, QUERY_AXIS, TRUE, Expr
from attn_rewrite.spec.visibility import SCORE_LIMIT, STARVED, at_most

_CAUSAL = call("le", 0, AGE), call("lt", -1, AGE)


class _Form(NamedTuple):
    scale: float
    causal: bool
    bias: Expr | None  # per key


@lru_cache(1024)
def _form(spec: Attention) -> _Form | None:
    """The score as `scale * s + bias`, perhaps causal, on every row that is not starved."""
    visibility = spec.visibility
    if visibility.by_pair is not TRUE or visibility.by_age not in (TRUE, *_CAUSAL):
        return None
    visible = assuming(visibility.interior, visibility.by_key)
    scaled, bias = visible, const(0, visible.dtype)
    if visible.op == "add":
        bias, scaled = sorted(visible.args, key=lambda term: term.live)
    scale = scale_of(scaled)
    if scale is None or not 0 < scale < math.inf or bias.live or QUERY_AXIS in bias.axes:
        return None
    bias = call("where", visibility.by_key, bias, -math.inf)
    return _Form(scale, visibility.by_age is not TRUE, None if bias.constant == 0 else bias)


def obstacle(problem: Problem) -> str | None:
    spec, q, k, v = problem.spec, problem.q, problem.k, problem.v
    form = _form(spec)
    if spec.weight.op != "weight":
        return "it has no exact fused form of dropout or other steps after softmax"
    if form is None or problem.sink is not None:
        return "it fuses only a positive constant scale, a causal mask and a mask on keys"
    if q.dtype != v.dtype or not internals.known(k.shape[-1] == v.shape[-1]):
        return "values must have the keys' dtype and width"
    if q.device.type == "cpu":
        return None
    if q.device.type != "cuda" or q.dtype == torch.float64:
        return f"it has no fused kernel for {q.dtype} on {q.device.type}"
    if not (internals.known(q.shape[-1] % 8 == 0) and internals.known(q.shape[-1] <= 256)):
        return "the head width must be a multiple of 8, up to 256"
    # Only the CPU can look for starved rows without a stall, so here there must be none.
    fill_is_deep = call("not", at_most(spec.score, -2 * SCORE_LIMIT)) is spec.visibility.by_age
    if form.bias is not None or not fill_is_deep:
        return "on a GPU it is not exact for rows whose keys are all masked"
    return None


def on_gpu(problem: Problem) -> Tensor:
    """The public call, which picks the vendor's kernel and has its own backward."""
    form = _form(problem.spec)
    assert form is not None
    q, k, v = _four_axes(problem)
    grouped = not internals.known(k.shape[1] == q.shape[1])
    if grouped and q.dtype == torch.float32:  # only the half-precision kernels take groups
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    with torch.autocast(q.device.type, enabled=False):
        out = F.scaled_dot_product_attention(
            q, k, v, is_causal=form.causal, scale=form.scale, enable_gqa=k.shape[1] != q.shape[1]
        )
    return out.reshape(*problem.q.shape[:-1], -1)


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """On the CPU. The statistics are the logsumexp and 1, or zeros where `tiled` took over."""
    out, logsumexp = internals.cpu_flash(*_four_axes(problem), **_arguments(problem))
    # PyTorch answers an empty row, and sometimes a NaN one, with zeros and a logsumexp of 0.
    if not logsumexp.abs().min() > 0 or not logsumexp.abs().max() < -STARVED:
        return tiled.forward(problem)
    statistics = problem.new_statistics().fill_(1)
    statistics[0] = logsumexp.reshape(statistics.shape[1:])
    return out.reshape(*problem.q.shape[:-1], -1).contiguous(), statistics


def backward(
    problem: Problem, out: Tensor, statistics: Tensor, grad_out: Tensor, wanted: Sequence[int]
) -> Gradients:
    q, k, v = _four_axes(problem)
    logsumexp, fused = statistics.view(2, *q.shape[:-1])
    # One float32 logsumexp is too coarse for float64, and for large scores.
    if wanted or not fused.all() or q.dtype == torch.float64 or logsumexp.abs().max() > 100:
        return tiled.backward(problem, out, statistics, grad_out, wanted)
    dq, dk, dv = internals.cpu_flash_backward(
        grad_out.reshape(q.shape), q, k, v, out.view(q.shape), logsumexp, **_arguments(problem)
    )
    dk, dv = (d.reshape(*problem.batch[:-1], *d.shape[1:]) for d in (dk, dv))
    return Gradients(
        dq.reshape(problem.q.shape), summed(dk, problem.k), summed(dv, problem.v), None, {}
    )


def _four_axes(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """[batch, heads, length, width] with unit stride along the width. Heads may stay grouped."""
    q, k, v = problem.q, problem.k, problem.v
    heads = k.shape[-3] if internals.known(k.shape[-3] == v.shape[-3]) else q.shape[-3]
    k, v = (spread(x, (*problem.batch[:-1], heads)) for x in (k, v))
    q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (q, k, v))
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    return q, k, v


def _arguments(problem: Problem) -> dict[str, object]:
    form, mask = _form(problem.spec), None
    assert form is not None
    if form.bias is not None:
        whole = Tile(tuple(map(range, problem.batch)), range(1), range(problem.keys))
        mask = Evaluator(problem, [form.bias]).at(whole)(form.bias).expand(whole.shape)
        dtype = torch.promote_types(problem.q.dtype, torch.float32)
        mask = mask.reshape(-1, *whole.shape[-3:]).to(dtype).contiguous()
    return {"dropout_p": 0.0, "is_causal": form.causal, "attn_mask": mask, "scale": form.scale}
