"""The calls that start a recording: those in which two long axes meet for the first time."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile, zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_rewrite.internals import ambient
from attn_rewrite.recording import allowed
from attn_rewrite.recording.allowed import spellings
from attn_rewrite.shapes.pairwise import Kind, Pairing
from attn_rewrite.shapes.products import parse_einsum

WIDEST_BIAS = 64  # entries for each pair; a wider lookup embeds tokens


def _product(a: Any = None, b: Any = None, *_: Any) -> Pairing | None:
    if not _are_activations(a, b) or a.ndim < 2 or b.ndim < 2:
        return None
    (*left, rows, summed), (*right, _, columns) = a.shape, b.shape
    batch = max(math.prod(left), math.prod(right))
    entries, ranks = batch * rows * columns, (a.ndim, b.ndim)
    return Pairing(_kind_of_product(a, b), rows, columns, entries, summed, ranks)


def distances(a: Any = None, b: Any = None, *_: Any) -> Pairing | None:
    """For a call that compares each row of `a` with each row of `b`."""
    return _product(a, b.mT) if _are_activations(a, b) and b.dim() >= 2 else None


def _einsum(equation: Any = None, *operands: Any) -> Pairing | None:
    if not isinstance(equation, str) or len(operands) != 2 or not _are_activations(*operands):
        return None
    a, b = operands
    try:
        (left, right), result = parse_einsum(equation, (a.ndim, b.ndim))
    except ValueError:
        return None  # PyTorch will say what is wrong
    rows = columns = batch = summed = 1
    sizes_of_a, sizes_of_b = (
        dict(zip(left, a.shape, strict=False)),
        dict(zip(right, b.shape, strict=False)),
    )
    for label in {*left, *right}:
        size = max(sizes_of_a.get(label, 0), sizes_of_b.get(label, 0))
        if label not in result:
            summed *= size
        elif isinstance(label, int) or (label in left and label in right):
            batch *= size
        elif label in left:
            rows *= size
        else:
            columns *= size
    entries, ranks = batch * rows * columns, (a.ndim, b.ndim)
    return Pairing(_kind_of_product(a, b), rows, columns, entries, summed, ranks)


def _kind_of_product(a: Tensor, b: Tensor) -> Kind:
    has_parameter = ambient.is_parameter(a) or ambient.is_parameter(b)
    return Kind.TABLE if has_parameter else Kind.PRODUCT


def _are_activations(*factors: Any) -> bool:
    """Whether all are dense tensors, and none is a layer's matrix, which would give logits."""
    return all([_is_dense(x) and (x.ndim > 2 or not ambient.is_parameter(x)) for x in factors])


def _is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided and not (x.is_nested or x.is_meta)


def _broadcast(a: Any = None, b: Any = None, *_: Any) -> Pairing | None:
    if not (_is_dense(a) and _is_dense(b)) or a.shape == b.shape:
        return _expansion(a, b)
    rows = columns = entries = 1
    for m, n in zip_longest(reversed(a.shape), reversed(b.shape), fillvalue=1):
        if n == 1:
            rows = max(rows, m)
        elif m == 1:
            columns = max(columns, n)
        entries *= max(m, n)
    if rows == 1 or columns == 1:
        return _expansion(a, b)
    if not _are_activations(a, b):
        return None
    if not (a.is_floating_point() and b.is_floating_point()):
        return Pairing(Kind.MASK, rows, columns, entries)
    # A bias over an image is a term by row plus one by column, so its axes are the sides.
    is_grid = (rows * columns) ** 2 <= entries
    return Pairing(Kind.BROADCAST, rows, columns, entries, 0, (a.ndim, b.ndim), is_grid)


def _expansion(*args: Any) -> Pairing | None:
    """For a call that would store what `expand` has only repeated."""
    for x in args:
        if _is_dense(x) and 0 in (strides := x.stride()):
            stored = [size if step else 1 for size, step in zip(x.shape, strides, strict=True)]
            return _repetition(stored, x.shape)
    return None


def _repeat(x: Any = None, *counts: Any) -> Pairing | None:
    counts = _sizes(counts)
    if not _is_dense(x) or len(counts) < x.dim():
        return None
    shape = [1] * (len(counts) - x.dim()) + [*x.shape]
    repeated = [size * count for size, count in zip(shape, counts, strict=True)]
    return _repetition(shape, repeated) or _expansion(x)


def _repetition(stored: Sequence[int], shape: Sequence[int]) -> Pairing | None:
    """For a mask that is repeated along the queries or the keys, or a square one for each head."""
    if len(shape) < 2 or math.prod(stored) == math.prod(shape):
        return None
    is_mask = shape[-1] == shape[-2] or 1 in stored[-2:]
    return Pairing(Kind.MASK, shape[-2], shape[-1], math.prod(shape)) if is_mask else None


def _lookup(table: Any, index: Any, dim: Any = 0) -> Pairing | None:
    """For a bias that is looked up through a square of indices, which may be flattened."""
    if not (_is_dense(table) and _is_dense(index) and index.dtype in (torch.int32, torch.int64)):
        return None
    if type(dim) is not int or not (index.dim() and -table.dim() <= dim < table.dim()):
        return None
    side = math.isqrt(index.numel()) if index.dim() == 1 else index.shape[-1]
    is_square = side * side == math.prod(index.shape[-2:])
    width = table.numel() // max(table.shape[dim], 1)
    if not (is_square and table.is_floating_point() and width <= WIDEST_BIAS):
        return None
    return Pairing(Kind.MASK, side, side, index.numel() * width)


def _indexing(table: Any, index: Any) -> Pairing | None:
    """For `table[index]` and `table[:, index]`."""
    if type(index) is not tuple:
        return _lookup(table, index)
    for dim, part in enumerate(index):
        if isinstance(part, Tensor):
            return _lookup(table, part, dim - len(index) if index[0] is ... else dim)
    return None


def _factory(*sizes: Any) -> Pairing | None:
    """For a mask: a square, or one for all heads or sequences. Others are a cache or a result."""
    shape = _sizes(sizes)
    is_square = len(shape) >= 2 and shape[-1] == shape[-2]
    if not (is_square or (len(shape) == 4 and 1 in shape[:2])):
        return None
    return Pairing(Kind.MASK, shape[-2], shape[-1], math.prod(shape))


def _sizes(args: Sequence[Any]) -> tuple[int, ...]:
    """The sizes that `args` begin with, given one by one or as a sequence."""
    if args and isinstance(args[0], list | tuple):
        return tuple(args[0]) if all(type(x) is int for x in args[0]) else ()
    return tuple(takewhile(lambda x: type(x) is int, args))


_BINARY = f"{allowed.ARITHMETIC} {allowed.COMPARISONS} {allowed.LOGIC}"
_RULES: list[tuple[Iterable[Any], Callable[..., Pairing | None]]] = [
    (spellings(_BINARY), _broadcast),
    (spellings(f"{allowed.CASTS} {allowed.MASKING} reshape gather"), _expansion),
    (spellings("repeat tile"), _repeat),
    (spellings("matmul bmm mm", "{} __{}__"), _product),
    (spellings("baddbmm"), lambda _=None, *factors: _product(*factors)),
    ([torch.cdist], distances),
    ([torch.einsum], _einsum),
    (allowed.FACTORIES - {torch.eye}, _factory),
    ([torch.eye], lambda *sizes: _factory(*_sizes(sizes)[:1], *_sizes(sizes)[-1:])),
    (spellings("index_select"), lambda table, dim, index, *_: _lookup(table, index, dim)),
    ([F.embedding], lambda index, table, *_: _lookup(table, index)),
    ([Tensor.__getitem__], _indexing),
]
# By function. Each rule takes a call's arguments, in order.
PAIRINGS = {function: rule for functions, rule in _RULES for function in functions}
