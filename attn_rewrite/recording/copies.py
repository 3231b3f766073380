"""A recording owns what it will read, so that no later write can reach it, however it is made."""

import math
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.deferred.recipe import Form, Step
from attn_rewrite.graph.nodes import LONG
from attn_rewrite.internals import operators
from attn_rewrite.kernels.keeping import snapshot
from attn_rewrite.kernels.storage import distinct

_shared: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


def owned(x: Tensor) -> Tensor:
    """A copy. Of a large mask, one serves every layer for as long as the mask is unchanged."""
    if type(x) is not Tensor and not isinstance(x, torch.nn.Parameter):
        return x.clone()
    if x.dim() < 2 or min(x.shape[-2:]) < 2 * LONG:
        return snapshot(x)
    learns = x.requires_grad and torch.is_grad_enabled()
    key = Form.of(x), torch.is_inference_mode_enabled(), learns and (id(x), operators.version(x))
    copy = _shared.get(key)
    stale = copy is None or (learns and not _is_from(copy, x))
    if copy is None or stale or not _equal(distinct(copy), distinct(x)):
        copy = _shared[key] = snapshot(x)
        copy.source = weakref.ref(x), learns and x.grad_fn  # type: ignore[attr-defined]
    return copy


def _is_from(copy: Any, x: Tensor) -> bool:
    """Whether the copy's gradient would reach `x` as autograd now knows it."""
    source, history = copy.source
    return source() is x and history is x.grad_fn


def as_positions(x: Tensor) -> Step | None:
    """A step that makes `x`, if it counts 0, 1, 2... The pass then knows a distance for one."""
    counts = type(x) is Tensor and x.dtype in (torch.int32, torch.int64) and x.is_contiguous()
    if not (counts and x.dim() and 1 < x.numel() == max(x.shape)):
        return None
    arguments = tuple(x.shape), x.dtype, x.device
    return Step(Form.of(x), _positions, arguments) if _equal(x, _positions(*arguments)) else None


def _positions(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(math.prod(shape), dtype=dtype, device=device).view(shape)


def _equal(a: Tensor, b: Tensor) -> bool:
    """False while a CUDA graph is being captured, as its replays may hold other values."""
    unknown = a.is_meta or (a.is_cuda and torch.cuda.is_current_stream_capturing())
    return not unknown and torch.equal(a, b)
