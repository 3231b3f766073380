"""Tensor descriptors, with which a card fetches a block in one instruction and no registers."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attn_rewrite.kernels.triton.arguments import VECTOR
from attn_rewrite.kernels.triton.tiles import padded

# The host encodes descriptors at every launch, which a small problem does not repay.
MIN_OWNED, MIN_WALKED = 128, 1024


def worth_describing(walked: Sequence[Tensor], owned: int) -> bool:
    return owned >= MIN_OWNED and walked[0].shape[-2] >= MIN_WALKED and all(map(_fits, walked))


def _fits(tensor: Tensor) -> bool:
    """Whether the hardware can address `tensor`, in half precision."""
    return (
        tensor.itemsize == 2
        and tensor.ndim <= 5
        and tensor.stride(-1) == 1
        and tensor.data_ptr() % VECTOR == 0
        and all(n > 0 and n * tensor.itemsize % VECTOR == 0 for n in tensor.stride()[:-1])
    )


def describer(like: Tensor, rows: int) -> Callable[[Tensor], TensorDescriptor]:
    """Describes tensors laid out as `like` is, in blocks of `rows` rows of one matrix."""
    block = [*[1] * (like.ndim - 2), rows, padded(like.shape[-1])]
    model = TensorDescriptor(like, list(like.shape), list(like.stride()), block)
    return partial(_with_base, vars(model) | {"base": None})


def _with_base(fields: dict[str, object], base: Tensor) -> TensorDescriptor:
    """Bypasses the constructor, whose checks of the layout cost as much as a launch."""
    descriptor = object.__new__(TensorDescriptor)
    vars(descriptor).update(fields, base=base)
    return descriptor
