"""What is timed: attention as a model would write it, and the same ported by hand."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attn_rewrite

Function = Callable[..., Tensor]
WINDOW, SOFTCAP, DROPOUT, GROUP = 256, 30.0, 0.1, 4
KINDS = (
    *("causal", "plain", "padding", "window", "alibi", "softcap"),
    *("bias", "dropout", "grouped", "decoding", "logsparse"),
)


@dataclass
class Work:
    function: Function  # hand-written
    args: tuple[Tensor, ...]
    ports: dict[str, Function] = field(default_factory=dict)
    parameters: tuple[Tensor, ...] = ()
    flops: float | None = None  # of the two products, forward, over the visible pairs
    without_dropout: Function | None = None
    unchecked: tuple[str, ...] = ()  # ports that compute something else, for comparison
    fused: Function | None = None  # under `fuse`
    kernel: str | None = None  # that the backend chose


def _visible(kind: str, age: Tensor) -> Tensor | None:
    if kind == "window":
        return (age >= 0) & (age < WINDOW)
    if kind == "logsparse":
        return (age >= 0) & (age & (age - 1) == 0)
    return age >= 0 if kind in ("causal", "grouped") else None


def _ages(n: int, device: torch.device) -> Tensor:
    position = torch.arange(n, device=device)
    return position[:, None] - position


def attention(
    kind: str,
    batch: int,
    heads: int,
    length: int,
    width: int,
    dtype: torch.dtype,
    device: str,
    queries: int | None = None,
    projected: bool = False,  # heads lie side by side in memory, as a projection leaves them
) -> Work:
    random = partial(torch.randn, dtype=dtype, device=device, requires_grad=True)

    def split(heads: int, rows: int) -> Tensor:
        if not projected:
            return random(batch, heads, rows, width)
        return random(batch, rows, heads, width).transpose(1, 2).detach().requires_grad_()

    group = GROUP if kind in ("grouped", "decoding") else 1
    q = split(heads, 1 if kind == "decoding" else queries or length)
    k, v = (split(heads // group, length) for _ in "kv")
    # The first sequence is full, and the last is three quarters.
    lengths = torch.linspace(length, 0.75 * length, batch, device=device)
    real = torch.arange(length, device=device) < lengths[:, None]
    slopes = 2 ** -torch.linspace(8 / heads, 8, heads, device=device)
    bias = random(heads, length, length) if kind == "bias" else None

    def alibi() -> Tensor:
        return (-slopes[:, None, None] * _ages(length, q.device).abs()).to(dtype)

    def written(
        q: Tensor, k: Tensor, v: Tensor, p: float = DROPOUT * (kind == "dropout")
    ) -> Tensor:
        if group > 1:
            k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        scores = q @ k.mT / math.sqrt(width)
        if kind == "softcap":
            scores = SOFTCAP * torch.tanh(scores / SOFTCAP)
        elif kind == "padding":
            scores = scores.masked_fill(~real[:, None, None], -math.inf)
        elif kind in ("alibi", "bias"):
            scores = scores + (alibi() if bias is None else bias)
        elif kind in ("causal", "grouped", "window", "logsparse"):
            scores = scores.masked_fill(~_visible(kind, _ages(length, q.device)), -math.inf)
        return F.dropout(scores.softmax(-1), p) @ v

    work = Work(written, (q, k, v), parameters=() if bias is None else (bias,))
    by_age = _visible(kind, torch.arange(length))
    pairs = (
        q.shape[2] * length if by_age is None else int(torch.arange(length, 0, -1)[by_age].sum())
    )
    work.flops = 4 * batch * heads * pairs * width
    if kind == "dropout":
        work.without_dropout = partial(written, p=0.0)

    # A port builds its mask once, beforehand.
    causal = kind in ("causal", "grouped")
    mask = {"padding": real[:, None, None], "bias": bias}.get(kind)
    if kind in ("window", "logsparse", "alibi"):
        mask = alibi() if kind == "alibi" else _visible(kind, _ages(length, q.device))

    def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        four_axes = None if mask is None else mask[(None,) * (4 - mask.dim())]
        p = DROPOUT * (kind == "dropout")
        return F.scaled_dot_product_attention(q, k, v, four_axes, p, causal, enable_gqa=group > 1)

    work.ports["function"] = _public_function(kind, mask)
    if kind != "softcap":
        work.ports |= each_backend(sdpa, device)
    if kind == "logsparse":
        dense = each_backend(partial(F.scaled_dot_product_attention, is_causal=True), device)
        work.ports |= {f"causal {name}": port for name, port in dense.items()}
        work.unchecked = tuple(f"causal {name}" for name in dense)
    if kind != "dropout" and device == "cuda":
        work.ports["flex"] = _flex(kind, q, k, real, slopes, bias)
    return work


def _public_function(kind: str, mask: Tensor | None) -> Function:
    if kind == "logsparse":
        return partial(attn_rewrite.logsparse_attention, window=1)
    options: dict[str, Any] = {
        "padding": {"mask": mask},
        "window": {"window": WINDOW - 1},
        "alibi": {"bias": mask},
        "bias": {"bias": mask},
        "softcap": {"softcap": SOFTCAP},
        "dropout": {"dropout_p": DROPOUT},
    }.get(kind, {})
    causal = kind in ("causal", "grouped", "window")
    return partial(attn_rewrite.flash_attention, causal=causal, **options)


def each_backend(port: Function, device: str) -> dict[str, Function]:
    if device != "cuda":
        return {"sdpa": port}
    backends = {
        "cudnn": SDPBackend.CUDNN_ATTENTION,
        "flash": SDPBackend.FLASH_ATTENTION,
        "efficient": SDPBackend.EFFICIENT_ATTENTION,
    }

    def forced(backend: SDPBackend, *args: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return port(*args)

    return {name: partial(forced, backend) for name, backend in backends.items()}


def _flex(kind: str, q: Tensor, k: Tensor, real: Tensor, slopes: Tensor, bias: Any) -> Function:
    score_mod = {
        "alibi": lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
        "bias": lambda s, b, h, i, j: s + bias[h, i, j],
        "softcap": lambda s, b, h, i, j: SOFTCAP * torch.tanh(s / SOFTCAP),
    }.get(kind)
    block_mask, sizes = None, (q.shape[2], k.shape[2], q.device)
    if kind == "padding":
        block_mask = create_block_mask(lambda b, h, i, j: real[b, j], len(q), None, *sizes)
    elif _visible(kind, torch.zeros(1, dtype=torch.int64)) is not None:
        block_mask = create_block_mask(lambda b, h, i, j: _visible(kind, i - j), None, None, *sizes)
    options = {
        "score_mod": score_mod,
        "block_mask": block_mask,
        "enable_gqa": q.shape[1] != k.shape[1],
    }
    return partial(torch.compile(flex_attention, dynamic=False), **options)
