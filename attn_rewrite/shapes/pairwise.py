"""Whether a tensor is pairwise: whether it has an entry for each query and key.

Such a tensor begins where two long axes meet, in a product or a broadcast. A `Pairing` describes
that meeting, and `Limits.admit` judges it. The functions below follow the tensor from there.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

LONG = 128  # positions, from which two axes that meet are taken for queries and keys
LEAST_MASK = 2**18  # entries; a smaller mask may belong to a window or a chunk of fixed size
TRIANGLES = frozenset({"tril", "triu"})
# A tensor that goes into one of these is scores or logits.
NORMALISERS = frozenset({"softmax", "log_softmax", "cross_entropy", "cross_entropy_loss"})


class Kind(IntEnum):
    """How surely a pairwise tensor holds scores."""

    MASK = 0  # or a bias
    TABLE = 1  # a product with a batch of parameters: relative positions, or a layer of experts
    BROADCAST = 2  # of floats, as in additive attention
    PRODUCT = 3


class Pairing(NamedTuple):
    """Two axes that meet in one call."""

    kind: Kind
    queries: int
    keys: int
    entries: int  # of the result
    summed: int = 0  # the terms of each entry of a product
    ranks: tuple[int, int] = (4, 4)  # of the two operands
    is_grid: bool = False  # whether the axes are the sides of an image, whose pixels are the keys

    @property
    def may_be_logits(self) -> bool:
        """Whether one operand may be a layer's matrix, so that only one axis is a length."""
        return self.queries != self.keys and min(self.ranks) <= 2

    @property
    def may_be_result(self) -> bool:
        """Whether it is no attention if the model only returns it, like a mask for each object."""
        return self.queries != self.keys

    @property
    def is_surely_quadratic(self) -> bool:
        """Whether both axes are lengths, whatever comes next.

        Anything else needs a softmax to prove it. Logits, a table of positions by frequencies and
        an image's rows by its columns all look like scores, and are linear in the input.
        """
        if self.kind is not Kind.PRODUCT or self.summed < 2:
            return False
        return min(self.ranks) > 2 or (max(self.ranks) == 2 and self.queries == self.keys)

    @property
    def is_product_of_batches(self) -> bool:
        """Whether it is surely quadratic, with no factor that could be a square layer's matrix."""
        return self.is_surely_quadratic and min(self.ranks) > 2


class Limits(NamedTuple):
    """The least that counts as pairwise."""

    length: int
    entries: int  # with 0, a product counts even if it is smaller than its factors

    def admit(self, pairing: Pairing) -> bool:
        """Whether the result of `pairing` is pairwise."""
        length = min(pairing.queries, pairing.keys)
        if pairing.is_grid:
            length *= length
        is_wide = self.entries > 0 and 2 * pairing.summed > length  # so no larger than its factors
        return pairing.entries >= self.entries and length >= self.length and not is_wide

    def nearly_admit(self, pairing: Pairing) -> bool:
        """Whether `pairing` could be admitted for other arguments of much the same sizes."""
        queries, keys = pairing.queries * 3 // 2, pairing.keys * 3 // 2
        return self.admit(pairing._replace(queries=queries, keys=keys, entries=4 * pairing.entries))

    def is_near(self, length: int) -> bool:
        """Whether an axis of much the same size as `length` could be long enough."""
        return length * 3 // 2 >= self.length


IN_A_GRAPH = Limits(length=LONG, entries=1)
WORTH_RECORDING = Limits(length=LONG, entries=2**18)  # fewer take less time than recording them
ANY_SIZE = Limits(length=2, entries=0)


def has_two_long_axes(shape: Sequence[int]) -> bool:
    """Whether a tensor of `shape` could be pairwise. A size that varies may become long."""
    return sum(isinstance(size, torch.SymInt) or size >= LONG for size in shape) > 1


def is_large_mask(shape: Sequence[int]) -> bool:
    """Whether a mask or a bias of `shape` counts as quadratic. A size that varies may grow."""
    if not has_two_long_axes(shape):
        return False
    return any(isinstance(size, torch.SymInt) for size in shape) or math.prod(shape) >= LEAST_MASK


def is_softmax_over_a_square(shape: Sequence[int], dim: int) -> bool:
    """Whether a softmax along `dim` normalises the rows or the columns of a long square."""
    is_square = len(shape) >= 2 and shape[-1] == shape[-2] >= LONG
    return is_square and dim % len(shape) >= len(shape) - 2


def has_grown(entries: int, operand_entries: Iterable[int]) -> bool:
    """Whether a result is well beyond each of its operands, as one is where two axes meet."""
    return entries >= 2 * max(operand_entries, default=0)


def holds_every_pair(entries: int, queries: int, keys: int) -> bool:
    """Whether there are about enough `entries` for each pair, unlike in a table of distances."""
    return 2 * entries > queries * keys


def is_about_as_large(after: Sequence[int], before: Sequence[int]) -> bool:
    """Whether a step between these shapes has only trimmed the tensor, or mixed a few heads."""
    return 4 * math.prod(after) >= math.prod(before)


def keeps_both_axes(
    before: Sequence[int], after: Sequence[int], pairing: Pairing, is_product: bool
) -> bool:
    """Whether a call that turns the shape `before` into `after` leaves a pairwise tensor."""
    lost = max(Counter(before) - Counter(after), default=0)
    if 2 * lost <= min(pairing.queries, pairing.keys):
        return True
    return not is_product and is_about_as_large(after, before)
