"""Matrices in a thread's scratch: filling, transposing and multiplying them.

A product works on 32-bit *words*. A word is a float32, or, for the bfloat16 dot instruction, two
numbers that are neighbours along the axis that the product sums over.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from attn_rewrite.kernels.cpu import language as ll
from attn_rewrite.kernels.cpu.arguments import BLOCK, Variant
from attn_rewrite.kernels.cpu.language import F32, Array, Index, Value, loop
from attn_rewrite.kernels.cpu.scratch import Arena, staggered
from attn_rewrite.kernels.cpu.target import Target
from attn_rewrite.kernels.cpu.task import padded, prefetch

_AHEAD = 8  # rows


class Multiplier(NamedTuple):
    """The instruction that products use."""

    target: Target
    pack: int  # the numbers in a word

    @classmethod
    def of(cls, variant: Variant) -> "Multiplier":
        dtypes = {dtype for name, dtype, _ in variant.tensors if name in ("q", "v")}
        has_dot = dtypes == {torch.bfloat16} and variant.target.bfloat16_dot
        return cls(variant.target, 2 if has_dot else 1)

    def __repr__(self) -> str:
        return f"pack {self.pack}"

    def add_product(self, total: Value, a: Value, b: Value) -> Value:
        if self.pack == 1:
            return ll.fma(a, b, total)
        args = total.handle, _as_bfloats(a), _as_bfloats(b)
        return Value(ll.call(str(self.target.bfloat16_dot), args[0].type, *args), F32, total.lanes)


class Factor:
    """Up to BLOCK rows, for products that sum `across` each row, `down` the columns, or both."""

    def __init__(
        self, arena: Arena, by: Multiplier, width: int, across: bool = False, down: bool = False
    ) -> None:
        self.pack, self.lanes, self.width = by.pack, by.target.lanes, width
        self.forms = across, down
        self.words = padded(-(-width // by.pack))  # in a row
        if by.pack == 1:
            self.across = self.down = arena.take(BLOCK, staggered(self.words))
        else:
            self.across = arena.take(BLOCK * across, self.words)
            self.down = arena.take(BLOCK // 2 * down, padded(width))

    def unrounded(self, arena: Arena) -> Array:
        """Room for as many float32s, which may be this factor's own."""
        return self.down if self.pack == 1 else arena.take(BLOCK, padded(self.width))

    def store(self, row: Value, column: Index, two: Sequence[Value]) -> None:
        """Vectors of an even row and of the next."""
        if self.pack == 1:
            for n, x in enumerate(two):
                self.across[row + n, column].store(x)
            return
        lanes, (across, down) = two[0].lanes, self.forms
        a, b = (x if x.dtype == torch.bfloat16 else _rounded(x) for x in two)
        for n, x in enumerate((a, b) if across else ()):
            self.across[row + n].view(torch.bfloat16)[column].store(x)
        if down:
            words = ll.shuffle(a, b, [n // 2 + n % 2 * lanes for n in range(2 * lanes)])
            self.down[row // 2, column].store(words.view(F32))

    def fill(self, matrix: Array, count: Value) -> None:
        """With the first `count` rows of a tensor's matrix, then zeros to a multiple of 16."""
        for row in loop(0, (count + 15) & -16, 2):
            rows = [(matrix[ll.least(n, count - 1)], n < count) for n in (row, row + 1)]
            for n in row, row + 1:
                prefetch(matrix[n + _AHEAD], self.width)
            for column, size in ll.chunks(self.width, 4 * self.lanes):
                two = []
                for source, exists in rows:
                    x = ll.resized(source[column].load(size), size + -size % self.lanes)
                    two.append(ll.where(exists, x.to(F32) if self.pack == 1 else x, 0))
                self.store(row, column, two)

    def transpose_into(self, result: Array, rows: Value) -> None:
        """[words, BLOCK]"""
        transpose(self.across, result, rows, -(-self.width // self.pack), self.lanes)


def transposed(x: Array) -> Array:
    """A view, for the left of a product, which reads one word at a time."""
    return x.view(x.dtype, *x.strides[::-1])


@ll.subroutine
def transpose(source: Array, result: Array, rows: Index, columns: Index, lanes: int) -> None:
    """In whole squares of vectors, so both have room for a little more."""
    interleave = [[n // 2 + n % 2 * lanes + half for n in range(lanes)] for half in (0, lanes // 2)]
    for row in loop(0, rows, lanes):
        for column in loop(0, columns, lanes):
            corner = source[row].shifted(column).view(F32, *source.strides)
            square = [corner[n].load(lanes) for n in range(lanes)]
            for _ in range(lanes.bit_length() - 1):  # each riffle rotates the bits of an index
                pairs = zip(square[: lanes // 2], square[lanes // 2 :], strict=True)
                square = [ll.shuffle(a, b, order) for a, b in pairs for order in interleave]
            corner = result[column].shifted(row).view(F32, *result.strides)
            for n, x in enumerate(square):
                corner[n].store(x)


# By the number of registers: the rows of a tile and the vectors across it, widest first
_REGISTER_TILES = {32: ((4, 4), (8, 2), (8, 1)), 16: ((4, 2), (8, 1))}


@ll.subroutine
def product(
    by: Multiplier,
    c: Array,
    kept: Array | bool,
    a: Array,
    b: Array,
    rows: Index,
    columns: Index,
    depth: Index,
) -> None:
    """c = kept * c + a @ b, where `kept` may hold a factor for each column.

    Rows are rounded up to 8, columns to whole vectors, and the depth, in numbers, to whole words.
    """
    lanes, words = by.target.lanes, (depth + (by.pack - 1)) // by.pack
    vectors = (columns + (lanes - 1)) // lanes
    done: Index = 0
    for high, wide in _REGISTER_TILES[by.target.registers]:
        stop = done + (vectors - done) // wide * wide
        for vector in () if isinstance(stop, int) and stop == done else loop(done, stop, wide):
            column = vector * lanes
            factors = kept.shifted(column) if isinstance(kept, Array) else kept
            right = b.shifted(column).view(F32, b.strides[0], lanes)
            for row in loop(0, rows, high):
                tile = c[row].shifted(column).view(F32, c.strides[0], lanes)
                _in_registers(by, tile, factors, a.from_row(row), right, high, wide, words)
        done = stop


def _in_registers(
    by: Multiplier,
    c: Array,
    kept: Array | bool,
    a: Array,
    b: Array,
    high: int,
    wide: int,
    words: Index,
) -> None:
    """The columns of `b` and `c` are vectors. Each word of `a` is spread over the lanes."""
    lanes, places = by.target.lanes, ((row, n) for row in range(high) for n in range(wide))
    # `c` joins last. Like terms that are added to it one by one all round the same way.
    sums = {place: ll.Variable(ll.value(0.0, lanes=lanes)) for place in places}
    for step in loop(words):
        left, right = transposed(a)[step], b[step]
        vectors = [right[n].load(lanes) for n in range(wide)]
        for row in range(high):
            word = left[row].load().spread(lanes)
            for n, vector in enumerate(vectors):
                sums[row, n].set(by.add_product(sums[row, n].get(), word, vector))
    for (row, n), total in sums.items():
        x = total.get()
        if isinstance(kept, Array):
            x = ll.fma(c[row, n].load(lanes), kept[n * lanes].load(lanes), x)
        c[row, n].store(x + c[row, n].load(lanes) if kept is True else x)


class _BFloat(ir.Type):
    """LLVM has this type, and llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def _as_bfloats(x: Value) -> Any:
    return ll.builder().bitcast(x.handle, ir.VectorType(_BFLOAT, 2 * x.lanes))


def _rounded(x: Value) -> Value:
    """By the instruction that comes with the dot product."""
    narrow = ll.builder().fptrunc(x.handle, ir.VectorType(_BFLOAT, x.lanes))
    bits = ll.builder().bitcast(narrow, ll.type_of(torch.bfloat16, x.lanes))
    return Value(bits, torch.bfloat16, x.lanes)
