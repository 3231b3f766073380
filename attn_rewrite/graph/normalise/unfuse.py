"""PyTorch's own calls that store the score matrix, written out so that the matcher can see it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn.attention import SDPBackend

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import Effects
from attn_rewrite.graph.splice import substitute
from attn_rewrite.internals import ambient, dispatch, operators, symbolics


def unfuse_quadratic_calls(graph: Graph, mode: dispatch.FakeTensorMode) -> None:
    needs_grad = Effects(graph).needs_grad
    for node in list(graph.nodes):
        if not all(nodes.is_plain(x) for x in node.all_input_nodes if nodes.is_tensor(x)):
            continue
        op = nodes.name(node)
        if op == "transformer_encoder_layer_fwd":
            written_out: Any = encoder_layer
        elif op == "scaled_dot_product_attention" and _takes_math_path(node, needs_grad):
            autocast = bool(nodes.modes(node).autocast)
            written_out = partial(math_attention, dtype=nodes.dtype(node), autocast=autocast)
        else:
            continue
        check_spelling(op)
        substitute(node, written_out, mode)


def check_spelling(op: str) -> None:
    if not _agrees(op):
        raise RuntimeError(f"our spelling of {op} does not compute what PyTorch's does")


@cache
def _agrees(op: str) -> bool:
    """Verification starts from our spelling, so that is tried against this release of PyTorch."""
    ours: Any = partial(math_attention, dtype=torch.float32, autocast=False)
    with ambient.neutral(), ambient.Modes(grad=False).entered(), torch.random.fork_rng([]):
        if op == "scaled_dot_product_attention":
            theirs, calls = F.scaled_dot_product_attention, _attention_calls()
        else:
            ours, theirs, calls = encoder_layer, operators.encoder_layer, _layer_calls()
        results = ((ours(*args, **named), theirs(*args, **named)) for args, named in calls)
        return all(torch.allclose(a, b, 1e-3, 1e-3) for a, b in results)


def _attention_calls() -> Iterator[tuple[Any, dict[str, Any]]]:
    q, k, v = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, 3)
    visible = torch.ones(5, 7, dtype=torch.bool).tril(-1)  # the first row is empty
    masks: list[dict[str, Any]] = [{"attn_mask": x} for x in (visible, torch.randn(4, 1, 7))]
    masks.append({"is_causal": True})
    for mask, scale in itertools.product(masks, (None, 0.3)):
        yield (q, k, v), {**mask, "scale": scale, "enable_gqa": True}


def _layer_calls() -> Iterator[tuple[Any, dict[str, Any]]]:
    def linear(rows: int) -> tuple[Tensor, Tensor]:
        return torch.randn(rows, 8) / 3, torch.randn(rows)

    padding, causal = torch.arange(5) > torch.tensor([[4], [2]]), torch.ones(5, 5).triu(1) > 0
    masks = (None, None), (padding, 1), (causal, 0), (causal.expand(2, 2, 5, 5).contiguous(), 2)
    for flags, mask in itertools.product(((False, True), (True, False)), masks):
        attention = torch.randn(2, 5, 8), 8, 2, *linear(24), *linear(8)
        yield (*attention, *flags, 1e-5, *torch.randn(4, 8), *linear(8), *linear(8), *mask), {}


def _takes_math_path(node: Node, needs_grad: set[Node]) -> bool:
    """Ask PyTorch, which answers only for real tensors."""

    def example(x: Node) -> Any:
        fake = nodes.value(x)
        if not isinstance(fake, Tensor):
            return 1.0  # a symbolic scale
        return repeated_row(fake, nodes.dtype(node)).requires_grad_(x in needs_grad)

    with dispatch.real_tensors(), torch.set_grad_enabled(nodes.modes(node).grad):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), example)
        return operators.sdpa_backend(*args, **kwargs) == SDPBackend.MATH.value


def repeated_row(x: Tensor, float_type: torch.dtype) -> Tensor:
    """A real tensor of little memory, for which PyTorch chooses the same kernel as for `x`."""
    shape, dtype = nodes.example_sizes(x.shape), float_type if x.is_floating_point() else x.dtype
    step = 1 if not shape or symbolics.hint(x.stride(-1)) == 1 else 2
    row = torch.empty(step * math.prod(shape[-1:]), dtype=dtype, device=x.device)[::step]
    return row.expand(shape) if shape else row[0]


def math_attention(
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


def self_attention(
    x: Tensor, heads: int, projections: Sequence[Tensor], mask: Tensor | None, mask_type: int | None
) -> tuple[Tensor, Tensor]:
    """nn.MultiheadAttention's inference path, and its weights. A nonzero in `mask` hides a key."""
    w_qkv, b_qkv, w_out, b_out = projections
    q, k, v = F.linear(x, w_qkv, b_qkv).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    scores = q @ k.mT * (w_out.shape[-1] // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == 1 else mask  # type 1 is [batch, keys]
        scores = scores.masked_fill(hidden != 0, -math.inf)
    weights = scores.softmax(-1)
    return F.linear((weights @ v).transpose(1, 2).flatten(2), w_out, b_out), weights


def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """nn.TransformerEncoderLayer's inference path."""
    projections, (gelu, norm_first, eps, *rest_) = rest[:4], rest[4:]
    gain_1, shift_1, gain_2, shift_2, w_up, b_up, w_down, b_down, *masking = rest_
    mask, mask_type = (*masking, None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return self_attention(x, heads, projections, mask, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if gelu else F.relu)(F.linear(x, w_up, b_up)), w_down, b_down)

    for block, gain, shift in ((attend, gain_1, shift_1), (feed_forward, gain_2, shift_2)):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gain, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], gain, shift, eps)
    return x
