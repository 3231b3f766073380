"""The memory that an attention op takes and gives back before it returns.

A fake tensor shows only an op's results, so each kernel's temporaries are written down here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_rewrite import internals
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.tiled.plan import DENSE_ROWS, DEVICE_TILE, Plan
from attn_rewrite.kernels.triton.support import MAX_WIDTH
from attn_rewrite.spec.attention import Attention

# How many tiles the tiled kernel holds at once, as measured: without dropout, and with it
_FORWARD_TILES, _BACKWARD_TILES = (3.8, 4.8), (5.9, 8.6)


def workspace(func: Any, args: Sequence[Any], target: str) -> int:
    """In bytes, on a device of the kind `target`."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if name in internals.NATIVE_ATTENTION:
        return _native(args, target, whole_layer=name == internals.NATIVE_ATTENTION[1])
    if getattr(func, "namespace", "") != "attn_rewrite":
        return 0
    kernel, problem = args[0], Problem(Attention.parse(args[1]), *args[2:8])
    grad_out = args[10] if name == "attention_backward" else None
    if not problem.q.numel() or not problem.k.numel():
        return 0
    if target == "cuda" and not problem.q.is_cuda:
        wide = max(problem.q.shape[-1], problem.v.shape[-1]) > MAX_WIDTH
        kernel = "tiled" if wide or problem.q.dtype == torch.float64 else "triton"
    if kernel == "triton":
        return _triton(problem, grad_out)
    if kernel == "sdpa":
        return _cpu_flash(problem, grad_out)
    return _tiled(problem, target, backward=grad_out is not None)


def _size(*tensors: Tensor) -> int:
    return sum(x.numel() * x.element_size() for x in tensors)


def _rows(problem: Problem) -> int:
    return problem.q.shape[:-1].numel()


def _triton(problem: Problem, grad_out: Tensor | None) -> int:
    if grad_out is None:
        return 0
    return 4 * 4 * _rows(problem) + (_size(grad_out) if grad_out.stride(-1) != 1 else 0)


def _cpu_flash(problem: Problem, grad_out: Tensor | None) -> int:
    """PyTorch's kernel puts the heads last, and the op copies its results to be contiguous."""
    q, k, v = problem.q, problem.k, problem.v
    rows = 256 if problem.queries >= 768 else 64 if problem.queries >= 192 else 32
    score_bytes = 6 if q.element_size() == 2 else q.element_size()  # halves have a float32 twin
    blocks = score_bytes * rows * min(problem.keys, 512) * torch.get_num_threads()
    if grad_out is None:
        return 4 * _rows(problem) + max(blocks, 0 if q.is_contiguous() else _size(q))
    return max(2 * blocks, _size(q, k, v) if q.shape[-3] > 1 else 0)


def _tiled(problem: Problem, target: str, backward: bool) -> int:
    q, k, v = problem.q, problem.k, problem.v
    width = max(4, q.element_size())
    budget = Plan(problem, backward=backward).budget if target == "cpu" else DEVICE_TILE
    tile = min(max(budget, DENSE_ROWS // 8 * problem.keys), _rows(problem) * problem.keys)
    tiles = (_BACKWARD_TILES if backward else _FORWARD_TILES)[problem.spec.weight.op != "weight"]
    widened = 0
    if q.element_size() < width:  # half precision works on float32 copies and sums
        widened = k.numel() + v.numel() + (q.numel() if backward else 0)
    return width * (int(tiles * tile) + widened)


def _native(args: Sequence[Any], target: str, whole_layer: bool) -> int:
    """The inference fast paths of nn.MultiheadAttention and nn.TransformerEncoderLayer."""
    x, heads = args[0], args[2 if whole_layer else 4]
    mask_position = 18 if whole_layer else 9
    masked = len(args) > mask_position and args[mask_position] is not None
    scores = x.shape[0] * heads * x.shape[1] ** 2 * x.element_size()
    if target == "cuda" and whole_layer and not masked:
        scores = 0  # handed to a fused kernel
    attention = 2 * _size(x) + scores * (1 + masked)
    hidden = _size(x) // x.shape[-1] * len(args[14]) if whole_layer else 0
    return max(attention, 2 * _size(x) + hidden)
