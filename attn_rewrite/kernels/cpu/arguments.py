"""What is fixed when a kernel compiles, and what it is handed on each call."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_rewrite.kernels.cpu import language as ll
from attn_rewrite.kernels.cpu.language import Array, Value
from attn_rewrite.kernels.cpu.program import Program
from attn_rewrite.kernels.cpu.target import Target

BLOCK = 64  # queries, and keys


class Variant(NamedTuple):
    """No length or stride is part of it."""

    program: Program
    target: Target
    backward: bool
    by_rows: bool  # features lie along the lanes, and not queries
    width: int
    value_width: int
    batch_axes: int
    sizes: int
    tensors: tuple[tuple[str, torch.dtype, int], ...]  # the name, type and rank of each


class Division(NamedTuple):
    """How the work is cut into tasks. These are ints on the host, and values in a kernel.

    A *team* is a box of batch positions that share their keys and values. Along each batch axis,
    `parallel * serial * team` is the batch's size. A task runs `serial` teams in turn, over `span`
    of their units, and over every `splits`th block of keys. A *unit* is a block of queries: of one
    member of the team, or of all of them if features lie along the lanes.
    """

    splits: Any
    units: Any  # in a team
    span: Any
    slots: Any  # the units, or members, that a thread has in hand at once
    grain: Any  # the tasks that a thread takes at once
    youngest: Any  # no visible pair has an age outside these two
    oldest: Any
    parallel: Any
    serial: Any
    team: Any

    def flat(self) -> list[Any]:
        return [*self[:-3], *self.parallel, *self.serial, *self.team]


class Scratch(NamedTuple):
    """Each thread has `total` bytes: `fixed` of them, then `slot` for each slot, then lists."""

    address: Any
    fixed: Any
    slot: Any
    total: Any


def packed(numbers: Sequence[int], tensors: Mapping[str, Tensor]) -> "array[int]":
    """The task counter, `numbers`, and each tensor's address, shape and strides."""
    flat, xs = [0, *numbers], tensors.values()
    for x, address, strides in zip(
        xs, map(Tensor.data_ptr, xs), map(Tensor.stride, xs), strict=True
    ):
        flat += (address, *x.shape, *strides)
    return array("q", flat)


class View(NamedTuple):
    """A tensor, in a kernel."""

    array: Array
    shape: list[Value]


class Call:
    """Unpacks, in a kernel, what `packed` made of a scratch, a division and the sizes."""

    def __init__(self, variant: Variant, arguments: Array) -> None:
        self.variant, self.program, self.lanes = variant, variant.program, variant.target.lanes
        self.counter = arguments
        numbers: Iterator[Value] = (arguments[n].load() for n in range(1, 2**16))

        def take(count: int) -> list[Value]:
            return list(islice(numbers, count))

        self.scratch = Scratch(*take(len(Scratch._fields)))
        scalars = take(len(Division._fields) - 3)
        self.division = Division(*scalars, *(take(variant.batch_axes) for _ in range(3)))
        self.sizes = take(variant.sizes)
        self.tensors: dict[str, View] = {}
        for name, dtype, rank in variant.tensors:
            address, shape, strides = next(numbers), take(rank), take(rank)
            self.tensors[name] = View(
                Array(ll.array_at(address, dtype).pointer, dtype, (*strides,)), shape
            )
        *self.batch, self.queries, _ = self.tensors["q"].shape
        self.keys = self.tensors["k"].shape[-2]

    def select(self, name: str, at: Sequence[Value]) -> Array:
        """The part at a batch position. If there are fewer parts, consecutive positions share."""
        whole, shape = self.tensors[name]
        if name not in ("q", "out", "grad_out", "dq", "dsink"):  # these have one for each
            at = [x // (n // parts) for x, n, parts in zip(at, self.batch, shape, strict=False)]
        return whole[tuple(at)]

    def matrix(self, name: str, at: Sequence[Value]) -> Array:
        """Its rows are contiguous."""
        part = self.select(name, at)
        return part.view(part.dtype, part.strides[0], 1)
