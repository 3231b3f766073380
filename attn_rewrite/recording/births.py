"""The calls that start a recording: a product or a broadcast in which two long axes meet."""

import math
from collections.abc import Callable, Sequence
from itertools import takewhile, zip_longest
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attn_rewrite.internals import ambient


class Birth(NamedTuple):
    queries: int
    keys: int
    entries: int  # of the result
    summed: int  # the terms of each; 0 in a broadcast


def birth(func: Any, args: Sequence[Any], long: int, large: int) -> Birth | None:
    """`func` is in SHAPES. Both axes must be `long`, and the result must have `large` entries."""
    found = SHAPES[func](*args)
    if found is None or found.entries < large:
        return None
    # A bias over an image is the sum of one by row and one by column, and its axes are the sides.
    grid = not found.summed and (found.queries * found.keys) ** 2 <= found.entries
    if min(found.queries, found.keys) ** (1 + grid) < long:
        return None
    if large and 2 * found.summed > min(found.queries, found.keys):
        return None
    return None if any(map(_is_weights, args)) or ambient.is_transformed() else found


def _is_weights(x: Any) -> bool:
    """Logits have a matrix of parameters on one side."""
    if isinstance(x, list | tuple):
        return any(map(_is_weights, x))
    return isinstance(x, Tensor) and x.dim() <= 2 and isinstance(ambient.base_of(x), nn.Parameter)


def _broadcast(a: Any = None, b: Any = None, *_: Any) -> Birth | None:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.shape == b.shape:
        return None
    rows = columns = entries = 1
    for m, n in zip_longest(reversed(a.shape), reversed(b.shape), fillvalue=1):
        rows, columns = max(rows, m * (n == 1)), max(columns, n * (m == 1))
        entries *= max(m, n)
    return Birth(rows, columns, entries, 0)


def _square(*sizes: Any) -> Birth | None:
    """A factory, as for a mask. Other shapes are more often a cache or a result."""
    shape = (
        sizes[0] if sizes and isinstance(sizes[0], list | tuple) else [*takewhile(_is_size, sizes)]
    )
    square = len(shape) >= 2 and all(map(_is_size, shape)) and shape[-1] == shape[-2]
    return Birth(shape[-2], shape[-1], math.prod(shape), 0) if square else None


def _is_size(x: Any) -> bool:
    return type(x) is int


def _matmul(a: Any = None, b: Any = None, *_: Any) -> Birth | None:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and min(a.dim(), b.dim()) >= 2):
        return None
    rows, summed, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    batch = max(math.prod(a.shape[:-2]), math.prod(b.shape[:-2]))
    return Birth(rows, columns, batch * rows * columns, summed)


def _distances(a: Any = None, b: Any = None, *_: Any) -> Birth | None:
    return _matmul(a, b.mT) if isinstance(b, Tensor) and b.dim() >= 2 else None


def _attention(q: Any = None, k: Any = None, *_: Any) -> Birth | None:
    return None if getattr(q, "is_nested", True) else _distances(q, k)


def _einsum(equation: Any = None, *operands: Any) -> Birth | None:
    operands = (
        tuple(operands[0])
        if len(operands) == 1 and isinstance(operands[0], list | tuple)
        else operands
    )
    if not isinstance(equation, str) or len(operands) != 2:
        return None
    terms, _, result = equation.replace(" ", "").partition("->")
    sizes, batch = [], 1
    for term, x in zip(terms.split(","), operands, strict=False):
        before, _, after = term.partition("...")
        sizes.append(dict(zip(before, x.shape, strict=False)))
        sizes[-1] |= zip(after[::-1], x.shape[::-1], strict=False)
        batch = max(batch, math.prod(x.shape[len(before) : x.dim() - len(after)]))
    left, right = sizes[0], sizes[-1]
    rows, columns = (
        math.prod(a[c] for c in a.keys() - b) for a, b in ((left, right), (right, left))
    )
    batch *= math.prod(left[c] for c in left.keys() & right if c in result)
    summed = math.prod(left[c] for c in left.keys() & right if c not in result)
    return Birth(rows, columns, batch * rows * columns, summed)


def _spellings(names: str) -> list[Any]:
    """As functions, as methods and as operators."""
    homes = [
        (home, x)
        for name in names.split()
        for home, x in ((torch, name), (Tensor, name), (Tensor, f"__{name}__"))
    ]
    return [getattr(home, name) for home, name in homes if hasattr(home, name)]


FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full}
PRODUCTS = {torch.einsum, *_spellings("matmul bmm mm baddbmm")}
SHAPES: dict[Any, Callable[..., Birth | None]] = {
    **dict.fromkeys(
        _spellings("add sub mul eq ne lt le gt ge and or logical_and logical_or"), _broadcast
    ),
    **dict.fromkeys(_spellings("matmul bmm mm"), _matmul),
    **dict.fromkeys(_spellings("baddbmm"), lambda _=None, *factors: _matmul(*factors)),
    **dict.fromkeys(FACTORIES, _square),
    torch.cdist: _distances,
    torch.einsum: _einsum,
    F.scaled_dot_product_attention: _attention,
}
