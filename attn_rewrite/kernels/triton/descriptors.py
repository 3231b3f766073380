"""Tensor descriptors, with which Hopper fetches a block in one instruction and no registers."""

from collections.abc import Sequence

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attn_rewrite.kernels.triton.tiles import padded

# The host encodes descriptors at every launch, which a small problem does not repay.
MIN_OWNED, MIN_WALKED = 128, 1024
_ALIGNMENT = 16  # bytes


def worth_describing(walked: Sequence[Tensor], owned: int) -> bool:
    return owned >= MIN_OWNED and walked[0].shape[-2] >= MIN_WALKED and all(map(_fits, walked))


def _fits(tensor: Tensor) -> bool:
    """Whether the hardware can address `tensor`, in half precision."""
    return (
        tensor.itemsize == 2
        and tensor.ndim <= 5
        and tensor.stride(-1) == 1
        and tensor.data_ptr() % _ALIGNMENT == 0
        and all(n > 0 and n * tensor.itemsize % _ALIGNMENT == 0 for n in tensor.stride()[:-1])
    )


def describe(tensor: Tensor, rows: int) -> TensorDescriptor:
    """For blocks of `rows` rows of one matrix."""
    block = [*[1] * (tensor.ndim - 2), rows, padded(tensor.shape[-1])]
    return TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), block)
