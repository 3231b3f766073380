"""What the host hands a kernel. Triton flattens tuples, and specialises on what they hold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from attn_rewrite.kernels.triton.program import Program

Pointer = Any  # a tensor on the host, its address in a kernel


class View(NamedTuple):
    """A batch of matrices. Along batch axis n, `groups[n]` consecutive positions share one."""

    pointer: Pointer
    strides: tuple[int, ...]
    groups: tuple[int, ...]


class Operand(NamedTuple):
    pointer: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Call(NamedTuple):
    """The problem's extent, and all that generated functions read."""

    batch: tuple[int, ...]
    queries: int
    keys: int
    rows: int  # of the whole batch
    operands: tuple[Operand, ...]
    tables: tuple[Operand, ...]
    sizes: tuple[int, ...]
    # Triton 3.6 loses the constants of nested tuples, unless a constant follows them. 1 is one.
    seal: int = 1


class Reach(NamedTuple):
    """Where visible pairs lie, as offsets from an owned position to a walked one.

    These change with every length, so each is sent `unspecialised`.
    """

    low: int
    high: int
    diagonal_count: int
    diagonals: tuple[int, ...]  # padded, so that few lengths of tuple occur


def unspecialised(number: int) -> int:
    """Never 1 nor a multiple of 16, for which Triton would compile anew. `>> 2` undoes it."""
    return 4 * number + 3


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
    precision: str  # of float32 products
    folds_scale: bool  # in full blocks, the scale and the maximum share one multiply-add
    has_full_blocks: bool  # there may be full blocks
    sparse: bool  # there are diagonals
    uses_tma: bool  # the walked matrices come with tensor descriptors
