"""PyTorch's own calls that store the score matrix, written out so that the matcher can see it."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn.attention import SDPBackend

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import Effects
from attn_rewrite.graph.splice import substitute
from attn_rewrite.internals import dispatch, operators, symbolics


def unfuse_quadratic_calls(graph: Graph, mode: dispatch.FakeTensorMode) -> None:
    needs_grad = Effects(graph).needs_grad
    for node in list(graph.nodes):
        if not all(nodes.is_plain(x) for x in node.all_input_nodes if nodes.is_tensor(x)):
            continue
        if nodes.name(node) == "transformer_encoder_layer_fwd":
            substitute(node, _encoder_layer, mode)
        elif nodes.name(node) == "scaled_dot_product_attention" and _takes_math_path(
            node, needs_grad
        ):
            autocast = bool(nodes.modes(node).autocast)
            substitute(
                node, partial(_math_attention, dtype=nodes.dtype(node), autocast=autocast), mode
            )


def _takes_math_path(node: Node, needs_grad: set[Node]) -> bool:
    """Ask PyTorch, which answers only for real tensors. One row, repeated, is enough of each."""

    def example(x: Node) -> Any:
        fake = nodes.value(x)
        if not isinstance(fake, Tensor):
            return 1.0  # a symbolic scale
        shape, dtype = nodes.example_shape(x), nodes.dtype(node if fake.is_floating_point() else x)
        step = 1 if not shape or symbolics.hint(fake.stride(-1)) == 1 else 2
        row = torch.empty(step * math.prod(shape[-1:]), dtype=dtype, device=fake.device)[::step]
        return (row.expand(shape) if shape else row[0]).requires_grad_(x in needs_grad)

    with dispatch.real_tensors(), torch.set_grad_enabled(nodes.modes(node).grad):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), example)
        return operators.sdpa_backend(*args, **kwargs) == SDPBackend.MATH.value


def _math_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    dtype: torch.dtype,
    autocast: bool,
) -> Tensor:
    q, k, v, mask = q.to(dtype), k.to(dtype), v.to(dtype), attn_mask
    if autocast and mask is not None and mask.is_floating_point():
        mask = mask.to(dtype)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    wide = torch.promote_types(dtype, torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        scores = q.to(wide) @ k.to(wide).mT
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        scores = scores + (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
    return torch.dropout(operators.safe_softmax(scores, -1), dropout_p, True).to(dtype) @ v


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """nn.TransformerEncoderLayer's inference path. It hides a key wherever the mask is nonzero."""
    w_qkv, b_qkv, w_out, b_out, gelu, norm_first, eps, *rest_ = rest
    gain_1, shift_1, gain_2, shift_2, w_up, b_up, w_down, b_down, *masking = rest_
    mask, mask_type = (*masking, None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        q, k, v = F.linear(x, w_qkv, b_qkv).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT * (width // heads) ** -0.5
        if mask is not None:
            hidden = mask[:, None, None] if mask_type == 1 else mask  # type 1 is [batch, keys]
            scores = scores.masked_fill(hidden != 0, -math.inf)
        return F.linear((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), w_out, b_out)

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if gelu else F.relu)(F.linear(x, w_up, b_up)), w_down, b_down)

    for block, gain, shift in ((attend, gain_1, shift_1), (feed_forward, gain_2, shift_2)):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gain, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], gain, shift, eps)
    return x
