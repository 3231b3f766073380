"""The kernels as differentiable functions, for code that calls attention by name."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from attn_rewrite.kernels import registry
from attn_rewrite.kernels.ops import attend
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.spec import expr
from attn_rewrite.spec.algebra import all_of, call, cast
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.dropout import dropout
from attn_rewrite.spec.expr import AGE, KEY, QUERY, Expr
from attn_rewrite.spec.logsparse import logsparse


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    kernel: str = "auto",
) -> Tensor:
    """`softmax(q @ k.mT * scale + bias) @ v` in linear memory.

    q is [..., queries, width], k is [..., keys, width] and v is [..., keys, value width]. Each
    batch size of k and v must divide the query's, which gives broadcasting and grouped heads.

    mask: boolean, True where a key is visible. A row with no visible key gives zeros.
    bias: added to the scores. Like `mask`, it broadcasts to [..., queries, keys].
    causal: hide later keys. The last query lines up with the last key, as a cache needs.
    window: hide keys more than this many tokens away.
    scale: 1 / sqrt(width) by default.
    softcap: squash the scaled scores to `softcap * tanh(scores / softcap)`, before the bias.
    kernel: "auto", "triton", "cpu", "sdpa" or "tiled".
    """
    return _attention(q, k, v, mask, bias, causal, window, None, scale, softcap, dropout_p, kernel)


def logsparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = True,
    window: int | None = None,
    restart: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    kernel: str = "auto",
) -> Tensor:
    """Attention to the nearest `window` tokens and every power-of-two distance, in O(n log n).

    window: log2 of the number of keys by default. Set it when decoding, where that number grows.
    restart: repeat the pattern every so many tokens.
    The other arguments are those of `flash_attention`.
    """
    if restart is not None and restart < 1:
        raise ValueError(f"restart must be positive, not {restart}")
    sparse = min(restart or 0, 2**30)
    return _attention(
        q, k, v, mask, bias, causal, window, sparse, scale, softcap, dropout_p, kernel
    )


@torch.compiler.allow_in_graph
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool,
    window: int | None,
    sparse: int | None,
    scale: float | None,
    softcap: float | None,
    dropout_p: float,
    kernel: str,
) -> Tensor:
    given = q, k, v, mask, bias
    # While tracing, sizes may be symbols, which no cache can hold.
    check = _check_tensors if type(q) is Tensor else _check_tensors.__wrapped__
    check(*[None if x is None else _Described(x.shape, x.dtype, x.device) for x in given])
    _check_settings(window, softcap, dropout_p)
    if any(x is not None and unpack_dual(x).tangent is not None for x in given):
        raise NotImplementedError("fused attention has no forward-mode derivative")
    unbatched = q.dim() == 2
    if unbatched:
        q, k, v = q[None], k[None], v[None]
    operands: list[Tensor] = []

    def load(x: Tensor | None) -> Expr | None:
        if x is None:
            return None
        axes = [axis for axis in range(-x.dim(), 0) if x.shape[axis] != 1]
        operands.append(x.reshape([x.shape[axis] for axis in axes]))
        return expr.load(len(operands) - 1, x.dtype, *map(expr.axis, axes))

    seed = torch.randint(2**62, (), device=q.device) if dropout_p else None
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
    shifted = bool(q.shape[-2] != k.shape[-2])
    pattern = shifted, causal, window is not None, sparse
    numbers = scale, softcap and float(softcap), float(dropout_p)
    spec = _spec(q.dtype, q.dim(), load(mask), load(bias), load(seed), *pattern, *numbers)
    sizes = [k.shape[-2] - q.shape[-2], min(window or 0, 2**30), k.shape[-2], *q.shape[:-1]]
    problem = Problem(spec, q, k, v, None, operands, sizes)
    chosen = registry.choose(kernel, problem)
    out = attend(chosen, problem)
    return out[0] if unbatched else out


@lru_cache(256)
def _spec(
    dtype: torch.dtype,
    dims: int,
    mask: Expr | None,
    bias: Expr | None,
    seed: Expr | None,
    shifted: bool,
    causal: bool,
    windowed: bool,
    sparse: int | None,  # None for dense attention, else the restart, or 0
    scale: float,
    softcap: float | None,
    dropout_p: float,
) -> Attention:
    """The sizes are: keys - queries, the window, keys, then q's shape without its width."""
    score = call("mul", expr.score(dtype), scale)
    if softcap:
        score = call("mul", call("tanh", call("div", score, softcap)), softcap)
    if bias is not None:
        score = call("add", score, cast(bias, score.dtype))

    age, window = call("add", AGE, expr.size(0)) if shifted else AGE, expr.size(1)
    visible = [] if mask is None else [mask]
    if causal:
        visible.append(call("le", 0, age))
    if sparse is not None:
        visible.append(logsparse(age, expr.size(2), window if windowed else None, sparse or None))
    elif windowed:
        visible.append(call("le", call("abs", age), window))
    score = call("where", all_of(*visible), score, -math.inf)

    weight = expr.weight(dtype)
    if seed is not None:
        row = cast(expr.axis(-dims), torch.int64)
        for n, axis in enumerate([*map(expr.axis, range(1 - dims, -2)), QUERY], start=4):
            row = call("mul", row, cast(expr.size(n), torch.int64))
            row = call("add", row, cast(axis, torch.int64))
        weight = dropout(weight, dropout_p, seed, row, cast(KEY, torch.int64))
    return Attention(score, weight, empty_rows_zero=True, scan=mask is not None)


class _Described(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


@lru_cache(256)
def _check_tensors(
    q: _Described, k: _Described, v: _Described, mask: _Described | None, bias: _Described | None
) -> None:
    def shapes() -> str:
        return f"q is {list(q.shape)}, k is {list(k.shape)} and v is {list(v.shape)}"

    if not 2 <= len(q.shape) == len(k.shape) == len(v.shape):
        raise ValueError(f"q, k and v must all be [..., length, width], but {shapes()}")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(f"k must have q's width and v's length, but {shapes()}")
    for x in (k, v):
        if any(a != b and (b == 0 or a % b) for a, b in zip(q.shape[:-2], x.shape, strict=False)):
            raise ValueError(f"each batch size of k and v must divide q's, but {shapes()}")
    if not (q.dtype == k.dtype == v.dtype and q.dtype.is_floating_point):
        raise TypeError(f"q, k and v must share a float dtype, not {q.dtype}, {k.dtype}, {v.dtype}")
    if mask is not None and mask.dtype != torch.bool:
        raise TypeError(f"mask must be boolean, not {mask.dtype}; pass an additive mask as bias")
    if bias is not None and not bias.dtype.is_floating_point:
        raise TypeError(f"bias must be floating point, not {bias.dtype}; pass a boolean as mask")
    scores = (*q.shape[:-1], k.shape[-2])
    given = {"q": q, "k": k, "v": v, "mask": mask, "bias": bias}
    for name, x in ((name, x) for name, x in given.items() if x is not None):
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device}, but q is on {q.device}")
        pairs = zip(x.shape[::-1], scores[::-1], strict=False)
        fits = name in "qkv" or (len(x.shape) <= len(scores) and all(a in (1, b) for a, b in pairs))
        if not fits:
            raise ValueError(
                f"{name} is {list(x.shape)}, which does not broadcast to {list(scores)}"
            )


def _check_settings(window: int | None, softcap: float | None, dropout_p: float) -> None:
    if window is not None and window < 0:
        raise ValueError(f"window must not be negative, not {window}")
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap must be positive, not {softcap}")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, not {dropout_p}")
