# mypy: allow-untyped-defs
"""A checksum of a large tensor, in one pass and with no temporary of its size."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = tl.constexpr(4096)


def checksum(words: Tensor, mixers: tuple[int, int]) -> Tensor:
    """The sum of each word times a scrambled odd number for its place, modulo 2**64."""
    sums = words.new_empty(triton.cdiv(len(words), _BLOCK.value), dtype=torch.int64)
    with torch.cuda.device(words.get_device()):
        _sum_blocks[(len(sums),)](words, sums, len(words), *mixers)
    return sums.sum()


@triton.jit
def _sum_blocks(words, sums, count, first, second):
    place = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    weight = (place + 1) * first
    weight = (weight ^ (weight >> 29)) * second
    word = tl.load(words + place, place < count, 0).to(tl.int64)
    tl.store(sums + tl.program_id(0), tl.sum(word * ((weight ^ (weight >> 29)) | 1)))
