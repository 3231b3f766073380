"""PyTorch's own attention, which is one call to a mode, written out so that it can be recorded.

Each function takes the running call and PyTorch's arguments. It returns the steps to run in their
place, or None to leave the call as it is.
"""

import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from attn_rewrite.deferred.memory import compute
from attn_rewrite.deferred.tensor import Deferred
from attn_rewrite.graph.normalise import unfuse
from attn_rewrite.internals import operators, trees
from attn_rewrite.kernels.storage import distinct
from attn_rewrite.recording.pairings import distances
from attn_rewrite.recording.places import Cause
from attn_rewrite.recording.running import Call
from attn_rewrite.recording.starting import is_worth_recording
from attn_rewrite.report import describe, made
from attn_rewrite.shapes.pairwise import Kind, Pairing

Steps = Callable[..., Any] | None

# Its own body, with the check for modes taken out
_multi_head_attention = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


def _scaled_dot_product(call: Call, *args: Any, **kwargs: Any) -> Steps:
    """Only PyTorch's math kernel stores the scores."""
    pairing = distances(*args[:2]) if len(args) >= 3 else None
    if pairing is None or not _is_worthwhile(call, F.scaled_dot_product_attention, pairing):
        return None
    call.note_useful(F.scaled_dot_product_attention)  # a setting may choose another kernel
    dtype, device = args[0].dtype, args[0].device.type
    autocast = torch.is_autocast_enabled(device) and dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if autocast else dtype
    if not autocast and any(x.dtype != dtype for x in args[:3]):
        return None  # which is an error

    def example(x: Tensor) -> Tensor:
        if type(x) is Tensor and not autocast:
            return x
        return unfuse.repeated_row(x, dtype).requires_grad_(x.requires_grad)

    example_args, example_kwargs = trees.tree_map_only(Tensor, example, (args, kwargs))
    if operators.sdpa_backend(*example_args, **example_kwargs) != SDPBackend.MATH.value:
        _note_made_mask(call, args[3] if args[3:] else kwargs.get("attn_mask"), pairing)
        return None
    unfuse.check_spelling("scaled_dot_product_attention")
    return partial(unfuse.math_attention, dtype=dtype, autocast=autocast)


def _note_made_mask(call: Call, mask: Tensor | None, pairing: Pairing) -> None:
    """Report a pairwise mask that the model has made for PyTorch's fused kernel."""
    if mask is None or mask.shape[-2:] != (pairing.queries, pairing.keys):
        return
    if isinstance(mask, Deferred) and not mask.memory.is_computed:
        compute(mask.memory)  # as the kernel is about to
    is_repeated = 0 in mask.stride()[-2:]
    if is_repeated and mask.dtype == torch.bool:
        reason = describe.EXPANDED_MASK
    elif not is_repeated and (maker := made.maker_of_mask(mask)):
        reason = describe.made_mask(distinct(mask).nbytes, maker)
    else:
        return
    call.run.note_unfused(call.place(), mask.shape, mask.dtype, Cause("stays-quadratic", reason))


def _encoder_layer(call: Call, x: Tensor, width: int, heads: int, *_: Any) -> Steps:
    if x.is_nested and not x.is_cpu:
        return None  # a GPU has a fused kernel for these
    if not _is_long(call, x, heads):
        return None
    return _nested_encoder_layer if x.is_nested else unfuse.encoder_layer


def _nested_encoder_layer(x: Tensor, *args: Any) -> Tensor:
    lengths = operators.nested_sizes(x)[:, :1]
    padded = x.to_padded_tensor(0.0)
    is_real = torch.arange(padded.shape[1], device=x.device) < lengths
    out = unfuse.encoder_layer(padded, *args[:-2], ~is_real, 1)
    return operators.nested_from_mask(out, is_real, mask_check=False)


def _native_self_attention(
    call: Call, x: Tensor, k: Tensor, v: Tensor, width: int, heads: int, *_: Any
) -> Steps:
    is_plain = x is k is v and not x.is_nested
    return _self_attention if is_plain and _is_long(call, x, heads) else None


def _self_attention(
    x: Tensor, k: Tensor, v: Tensor, width: int, heads: int, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    *projections, mask, needs_weights, averages, mask_type = rest
    out, weights = unfuse.self_attention(x, heads, projections, mask, mask_type)
    if not needs_weights:
        return out, None
    return out, weights.mean(1) if averages else weights


def _is_long(call: Call, x: Tensor, heads: int) -> bool:
    """Whether self-attention on `x`, which is [batch, length, width], is worth recording."""
    length = int(operators.nested_sizes(x)[:, 0].max()) if x.is_nested else x.shape[1]
    entries = x.size(0) * heads * length * length
    pairing = Pairing(Kind.PRODUCT, length, length, entries, x.size(2) // heads)
    if not _is_worthwhile(call, operators.encoder_layer, pairing):
        return False
    unfuse.check_spelling("transformer_encoder_layer_fwd")
    return True


def _is_worthwhile(call: Call, function: Any, pairing: Pairing) -> bool:
    if call.findings is not None:
        call.findings.has_softmax = True
    return is_worth_recording(call, function, pairing)


COMPOSITES: dict[Any, Callable[..., Steps]] = {
    F.multi_head_attention_forward: lambda *_, **__: _multi_head_attention,
    F.scaled_dot_product_attention: _scaled_dot_product,
    operators.encoder_layer: _encoder_layer,
    operators.native_self_attention: _native_self_attention,
}
