"""The memory that an op takes and gives back before it returns.

A fake tensor shows only an op's results, so each kernel says what else it takes.
"""

from collections.abc import Sequence
from typing import Any

import torch

from attn_rewrite.internals import dispatch, operators
from attn_rewrite.kernels.chunked import ops as chunked
from attn_rewrite.kernels.ops import read_call
from attn_rewrite.kernels.problem import size_of
from attn_rewrite.kernels.registry import KERNELS, choose


def workspace(func: Any, args: Sequence[Any], target: str) -> int:
    """In bytes, on a device of the kind `target`."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if name in operators.NATIVE_ATTENTION:
        return _native(args, target, whole_layer=name == operators.NATIVE_ATTENTION[1])
    if name == "_softmax_backward_data" and target == "cuda":
        return size_of(args[0])  # it stores the gradient times the weights
    if getattr(func, "namespace", "") != "attn_rewrite":
        return 0
    if name.startswith("chunked"):
        return chunked.workspace(args, torch.device(target))
    if not name.startswith("attention"):
        return 0
    kernel, problem, grad_out, wanted = read_call(args)
    if not problem.q.numel() or not problem.k.numel():
        return 0
    if problem.q.device.type != target or kernel == "auto":
        with dispatch.FakeTensorMode():  # so the device need not exist
            problem = problem.like_on(target)
        kernel = choose("auto", problem, in_op=True)
    return KERNELS[kernel].workspace(problem, grad_out, wanted)


def _native(args: Sequence[Any], target: str, whole_layer: bool) -> int:
    """The inference fast paths of nn.MultiheadAttention and nn.TransformerEncoderLayer."""
    x, heads = args[0], args[2 if whole_layer else 4]
    mask_position = 18 if whole_layer else 9
    masked = len(args) > mask_position and args[mask_position] is not None
    scores = x.shape[0] * heads * x.shape[1] ** 2 * x.element_size()
    if target == "cuda" and whole_layer and not masked:
        scores = 0  # handed to a fused kernel
    attention = 2 * size_of(x) + scores * (1 + masked)
    hidden = size_of(x) // x.shape[-1] * len(args[14]) if whole_layer else 0
    return max(attention, 2 * size_of(x) + hidden)
