"""PyTorch's own fused kernels, for the specs that they compute exactly."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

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
    bias: Expr | None  # a function of the key, or of age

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
        bias, scaled = sorted(visible.args, key=lambda term: term.live)
    elif visible.op == "sub":
        scaled, bias = visible.args[0], call("neg", visible.args[1])
    scale, causal = scale_of(scaled), visibility.by_age is not TRUE
    bias = call("where", visibility.by_key, bias, -math.inf)
    if scale is None or not 0 < scale < math.inf or bias.live:
        return None
    if QUERY_AXIS in bias.axes and (causal or not bias.shift_invariant):
        return None
    return _Form(scale, causal, None if bias.constant == 0 else bias)


def obstacle(problem: Problem) -> str | None:
    spec, q, k, v = problem.spec, problem.q, problem.k, problem.v
    form = _form(spec)
    if spec.weight.op != "weight":
        return "it has no exact fused form of dropout or other steps after softmax"
    if form is None or problem.sink is not None:
        return "it fuses only a constant scale, a causal mask, and a bias by key or by distance"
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
    if form.causal and not internals.known(problem.queries == problem.keys):
        return "its causal GPU kernels need as many queries as keys"
    if internals.known(math.prod(problem.batch[:-1]) > 65535):
        return "the batch is too large for its GPU kernels"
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
    """On the CPU. The statistics are the logsumexp, twice, or zeros where `tiled` took over."""
    q, k, v = _four_axes(problem)
    turn, arguments = _call(problem)
    out, logsumexp = internals.cpu_flash(turn(q), k, v, **arguments)
    # PyTorch answers an empty row, and sometimes a NaN one, with zeros and a logsumexp of 0.
    low, high = logsumexp.abs().aminmax()
    if not 0 < low.item() <= high.item() < -STARVED:
        return tiled.forward(problem)
    statistics = problem.new_statistics().copy_(logsumexp.reshape(problem.q.shape[:-1]))
    return turn(out).contiguous().view(problem.q.shape), statistics


def backward(
    problem: Problem, out: Tensor, statistics: Tensor, grad_out: Tensor, wanted: Sequence[int]
) -> Gradients:
    q, k, v = _four_axes(problem)
    logsumexp = statistics[0].view(q.shape[:-1])
    # One float32 logsumexp is too coarse for float64, and for large scores.
    if wanted or q.dtype == torch.float64 or not 0 < logsumexp.abs().max().item() < 100:
        return tiled.backward(problem, out, statistics, grad_out, wanted)
    turn, arguments = _call(problem)
    grad_out, out = turn(grad_out.reshape(q.shape)), turn(out.view(q.shape))
    dq, dk, dv = internals.cpu_flash_backward(grad_out, turn(q), k, v, out, logsumexp, **arguments)
    dk, dv = (d.reshape(*problem.batch[:-1], *d.shape[1:]) for d in (dk, dv))
    dq = turn(dq).reshape(problem.q.shape)
    return Gradients(dq, summed(dk, problem.k), summed(dv, problem.v), None, {})


def _four_axes(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """[batch, heads, length, width] with unit stride along the width. Heads may stay grouped."""
    q, k, v = problem.q, problem.k, problem.v
    if q.dim() != 4 or not internals.known(q.shape[0] == k.shape[0]) or k.shape[:2] != v.shape[:2]:
        heads = k.shape[-3] if internals.known(k.shape[-3] == v.shape[-3]) else q.shape[-3]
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
        last_row = Tile(tuple(map(range, problem.batch)), rows, keys)
        mask = Evaluator(problem, [form.bias]).at(last_row)(form.bias).expand(last_row.shape)
        dtype = torch.promote_types(problem.q.dtype, torch.float32)
        mask = mask.reshape(-1, last_row.shape[-3], len(keys)).to(dtype).contiguous()
        mask = mask.unfold(-1, problem.keys, 1)
    arguments = {"dropout_p": 0.0, "is_causal": form.causal, "attn_mask": mask, "scale": form.scale}
    return (lambda x: x.flip(-2) if form.by_age else x), arguments
