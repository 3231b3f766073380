# mypy: allow-untyped-defs
"""Finding, reading, multiplying and writing blocks of rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_rewrite.kernels.triton.arguments import Pointer
from attn_rewrite.kernels.triton.pointwise import INTERPRETED, narrowed

LOG2E = tl.constexpr(1.4426950408889634)


class Matrix(NamedTuple):
    pointer: Pointer
    row_stride: int
    column_stride: int


class Described(NamedTuple):
    """A matrix that Hopper's tensor memory accelerator fetches, and pads with zeros."""

    descriptor: Any
    at: tuple[int, ...]


@triton.jit
def unravel(flat, shape):
    """The position with row-major number `flat`."""
    at = ()
    for n in tl.static_range(len(shape) - 1, 0, -1):
        at = (flat % shape[n],) + at  # noqa: RUF005
        flat //= shape[n]
    return (flat,) + at  # noqa: RUF005


@triton.jit
def member_of(which, member, sharing, call):
    """The batch position of a member of the group at `which`, and its row-major number."""
    within = unravel(member, sharing.group)
    at = ()
    flat = tl.full((), 0, tl.int64)
    for n in tl.static_range(len(which)):
        at = at + (which[n] * sharing.group[n] + within[n],)  # noqa: RUF005
        flat = flat * call.batch[n] + at[n]
    return at, flat


@triton.jit
def select(view, at):
    """The matrix at a batch position. Where `at` holds columns, each row has its own matrix."""
    pointer = view.pointer
    for n in tl.static_range(len(at)):
        pointer = pointer + tl.cast(at[n] // view.groups[n], tl.int64) * view.strides[n]
    return Matrix(pointer, view.strides[len(at)], view.strides[len(at) + 1])


@triton.jit
def select_walked(view, descriptor, at):
    """The matrix at a batch position, for `read_step`. `descriptor` may be None."""
    if descriptor is None:
        return select(view, at)
    else:
        index = ()
        for n in tl.static_range(len(at)):
            index = index + (at[n] // view.groups[n],)  # noqa: RUF005
        return Described(descriptor, index)


@triton.jit
def _addresses(matrix, start, row, COLUMNS: tl.constexpr, P: tl.constexpr):
    # Only the first term changes along a walk, and it is a scalar.
    row = row.to(P.program.offset_type)[:, None]
    column = tl.arange(0, COLUMNS).to(P.program.offset_type)[None, :]
    first = matrix.pointer + tl.cast(start, tl.int64) * matrix.row_stride
    return first + (row * matrix.row_stride + column * matrix.column_stride)


@triton.jit
def read(matrix, start, row, valid, VALUES: tl.constexpr, P: tl.constexpr):
    """The rows `start + row`, padded with zeros. `valid` is like `row`, or None for all of them.

    `VALUES` picks the width: that of V and the output, or that of Q and K.
    """
    WIDTH: tl.constexpr = P.value_width if VALUES else P.width
    COLUMNS: tl.constexpr = P.padded_value_width if VALUES else P.padded_width
    addresses = _addresses(matrix, start, row, COLUMNS, P)
    if WIDTH < COLUMNS:
        inside = (tl.arange(0, COLUMNS) < WIDTH)[None, :]
        return tl.load(addresses, inside if valid is None else inside & valid[:, None], 0.0)
    elif valid is None:
        return tl.load(addresses)
    else:
        return tl.load(addresses, valid[:, None], 0.0)


@triton.jit
def read_own(matrix, start, valid, VALUES: tl.constexpr, P: tl.constexpr):
    """As many consecutive rows as a program owns."""
    return read(matrix, start, tl.arange(0, P.own), valid, VALUES, P)


@triton.jit
def read_step(matrix, start, length, FULL: tl.constexpr, VALUES: tl.constexpr, P: tl.constexpr):
    """One block of the walked axis, which has `length` rows. A `FULL` block needs no mask."""
    if P.uses_tma:
        block = matrix.descriptor.load(matrix.at + (start, 0))  # noqa: RUF005
        return tl.reshape(block, (P.step, P.padded_value_width if VALUES else P.padded_width))
    else:
        row = tl.arange(0, P.step)
        return read(matrix, start, row, None if FULL else start + row < length, VALUES, P)


@triton.jit
def write(matrix, start, row, valid, block, WIDTH: tl.constexpr, P: tl.constexpr):
    addresses = _addresses(matrix, start, row, block.shape[1], P)
    inside = valid[:, None] & (tl.arange(0, block.shape[1]) < WIDTH)[None, :]
    tl.store(addresses, narrowed(block, matrix.pointer.dtype.element_ty), inside)


@triton.jit
def read_column(view, at, position, valid):
    """One number for each position, from a batch of one-column matrices."""
    column = select(view, at)
    addresses = column.pointer + position.to(tl.int64)[:, None] * column.row_stride
    return tl.reshape(tl.load(addresses, valid[:, None], 0.0), position.shape).to(tl.float32)


@triton.jit
def dot(a, b, into, P: tl.constexpr):
    """`into + a @ b` in float32, with `a` rounded to the type of `b`. `into` may be None."""
    if a.dtype != b.dtype:
        a = narrowed(a, b.dtype)
    a, b = as_factor(a, P), as_factor(b, P)
    if INTERPRETED:  # its bfloat16 products are wrong, and its float16 ones slow
        precision: tl.constexpr = "tf32" if P.precision == "tf32" else "ieee"
        return tl.dot(a.to(tl.float32), b.to(tl.float32), into, input_precision=precision)
    else:
        return tl.dot(a, b, into, input_precision=P.precision)


@triton.jit
def as_factor(x, P: tl.constexpr):
    """`x` as a product will see it. Tensor cores cut float32 down to TF32, and cuBLAS rounds it."""
    if x.dtype == tl.float32 and P.precision == "tf32":
        nearest = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        return tl.where(x == x, nearest.to(tl.float32, bitcast=True), x)
    else:
        return x


@triton.jit
def row_dots(a, b):
    """[rows, 1]: each row of `a` times the same row of `b`."""
    return tl.sum(a.to(tl.float32) * b.to(tl.float32), 1, keep_dims=True)


@triton.jit
def any_of(flags):
    return tl.max(flags.to(tl.int32)) != 0
