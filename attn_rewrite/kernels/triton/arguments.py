"""What the host hands a kernel. Tuples are flattened, so they cost nothing on the device.

A kernel is compiled for what is `Known` of its integers and for nothing else about them, so a new
length or batch size compiles nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from attn_rewrite.kernels.triton.program import Program

Pointer = Any  # a tensor on the host, its address in a kernel
VECTOR = 16  # bytes in the widest load


class Known(int):
    """An integer of which the compiler is told that it is 1, or else a multiple of `unit`."""

    unit: int


def known(number: int, unit: int = 1) -> int:
    """`number`, marked if it is 1 or a multiple of a larger `unit`."""
    if number != 1 and (unit == 1 or number % unit):
        return number
    marked = Known(number)
    marked.unit = unit
    return marked


# Triton 3.6 loses the constants of nested tuples, unless a constant follows them.
SEAL = known(1)


class View(NamedTuple):
    """A batch of matrices. Along batch axis n, `groups[n]` consecutive positions share one."""

    pointer: Pointer
    strides: tuple[int, ...]
    groups: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor, batch: Sequence[int]) -> View:
        strides = _strides(tensor)
        if tensor.shape[-1] > 1:  # a lone column is never read in vectors
            unit = _unit(tensor, strides)
            strides = tuple(known(stride, unit) for stride in strides)
        groups = (whole // part for whole, part in zip(batch, tensor.shape[:-2], strict=True))
        return cls(tensor, strides, tuple(map(known, groups)))


class Operand(NamedTuple):
    pointer: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor, in_vectors: bool = False) -> Operand:
        """Reading `in_vectors` is faster where the operand allows it, but a kernel of its own."""
        shape, strides, unit = list(tensor.shape), _strides(tensor), 1
        if in_vectors and 1 in strides:
            inner = strides.index(1)  # a vector must not cross the end of a row
            unit = _unit(tensor, (*strides, shape[inner]))
            shape[inner] = known(shape[inner], unit)
        return cls(tensor, tuple(shape), tuple(known(stride, unit) for stride in strides))


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """With 0 along each axis of size 1, where PyTorch's are arbitrary."""
    return tuple(s if n > 1 else 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True))


def _unit(tensor: Tensor, numbers: Sequence[int]) -> int:
    """The elements in a vector if every number but 1 is a multiple of that, and otherwise 1."""
    unit = VECTOR // tensor.itemsize
    return unit if all(n == 1 or n % unit == 0 for n in numbers) else 1


class Call(NamedTuple):
    """The problem's extent, and all that generated functions read."""

    operands: tuple[Operand, ...]
    tables: tuple[Operand, ...]
    batch: tuple[int, ...]
    queries: int
    keys: int
    rows: int  # of the whole batch
    sizes: tuple[int, ...]
    cohort: int  # batch positions whose blocks are scheduled together
    seal: int = SEAL


class Reach(NamedTuple):
    """Where visible pairs lie, as offsets from an owned position to a walked one."""

    low: int
    high: int
    diagonal_count: int
    diagonals: tuple[int, ...]  # padded, so that few lengths of tuple occur


class Sharing(NamedTuple):
    """The batch positions that one program serves together, because they share K and V."""

    groups: tuple[int, ...]  # a shape
    group: tuple[int, ...]  # another, whose product with the first is the batch's
    members: int  # the positions in a group
    seal: int = SEAL


@dataclass(frozen=True)
class Plan:
    """Everything that is fixed when a kernel compiles. Kernels call it `P`."""

    program: Program
    owns_keys: bool
    own: int
    step: int
    stages: int
    warps: int
    registers: int | None
    width: int
    value_width: int
    padded_width: int
    padded_value_width: int
    panel: int  # the side of the squares that the block map lists
    precision: str  # of float32 products
    folds_scale: bool  # in full blocks, the scale and the maximum share one multiply-add
    has_full_blocks: bool  # there may be full blocks
    sparse: bool  # there are diagonals
    packed: bool  # a block's rows are the few queries of every member of a group
    uses_tma: bool  # the walked matrices come with tensor descriptors
