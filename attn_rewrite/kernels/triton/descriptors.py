"""Tensor descriptors, with which a card fetches a block in one instruction and no registers."""

from collections.abc import Sequence

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attn_rewrite.kernels.triton.arguments import VECTOR
from attn_rewrite.kernels.triton.tiles import padded

# The host encodes descriptors at every launch, which a small problem does not repay.
MIN_PAIRS = 2**27


def worth_describing(walked: Sequence[Tensor], pairs: int) -> bool:
    return pairs >= MIN_PAIRS and all(map(_fits, walked))


def _fits(tensor: Tensor) -> bool:
    """Whether the hardware can address `tensor`, in half precision."""
    return (
        tensor.itemsize == 2
        and tensor.ndim <= 5
        and tensor.stride(-1) == 1
        and tensor.data_ptr() % VECTOR == 0
        and all(n > 0 and n * tensor.itemsize % VECTOR == 0 for n in tensor.stride()[:-1])
    )


def described(x: Tensor, rows: int) -> TensorDescriptor:
    """In blocks of `rows` rows of one matrix."""
    return TensorDescriptor.from_tensor(x, [*[1] * (x.ndim - 2), rows, padded(x.shape[-1])])
