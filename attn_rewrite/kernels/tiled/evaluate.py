"""Evaluating expressions on tiles, with as few passes over a tile as plain PyTorch allows."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.tiled.tile import Keys, Tile, take
from attn_rewrite.spec.expr import KEY, KEY_AXIS, QUERY, QUERY_AXIS, Expr, walk
from attn_rewrite.spec.functions import FUNCTIONS, compute

T = TypeVar("T")
_IN_PLACE = FUNCTIONS.keys() - {"detach"}


class Evaluator:
    """Evaluates `roots` on one tile after another. Values broadcast against the tile.

    A value that neighbouring tiles share, as heads share a mask, is computed once. Any other
    value with a single user is overwritten by that user.
    """

    def __init__(self, problem: Problem, roots: Sequence[Expr]) -> None:
        self.problem = problem
        self.device = problem.q.device
        varying = frozenset(n - problem.q.dim() for n, size in enumerate(problem.batch) if size > 1)
        self._scratch = _scratch(tuple(roots), varying)
        self._shared: dict[object, tuple[list[Keys], Any]] = {}

    def at(self, tile: Tile) -> "Evaluator":
        self.tile = tile
        self._values: dict[Expr, Tensor] = {}
        return self

    def bind(self, leaf: Expr, value: Tensor) -> None:
        """Give `leaf` a value, and forget what was computed from its last one."""
        self._values = {e: x for e, x in self._values.items() if leaf.op not in e.ops}
        self._values[leaf] = value

    def __call__(self, expr: Expr) -> Tensor:
        if expr in self._values:
            return self._values[expr]
        if expr in self._scratch:
            return self._compute(expr)
        if expr.live:
            return self._values.setdefault(expr, self._compute(expr))
        return self.shared(expr, expr, lambda: self._compute(expr))

    def is_scratch(self, expr: Expr) -> bool:
        """Whether the caller may overwrite `expr`'s value."""
        return expr in self._scratch

    def shared(self, name: object, expr: Expr, make: Callable[[], T]) -> T:
        """`make()`, kept until a tile differs along an axis that `expr` reads."""
        where = [self.tile.along(axis) for axis in expr.axes]
        last = self._shared.get(name)
        if last is None or not all(map(_same, where, last[0])):
            last = self._shared[name] = where, make()
        return last[1]

    def accumulate(self, load: Expr, gradient: Tensor, total: Tensor) -> None:
        """Add a tile of gradients into `total`, contiguous and shaped like `load`'s operand."""
        unread = [axis for axis in range(-gradient.dim(), 0) if axis not in load.axes]
        gradient = gradient.sum(unread, keepdim=True) if unread else gradient
        offsets = torch.zeros((), dtype=torch.int64, device=self.device)
        for position, stride in zip(load.args, total.stride(), strict=True):
            offsets = offsets + self(position).long() * stride
        total.view(-1).index_add_(0, offsets.expand_as(gradient).flatten(), gradient.flatten())

    def _compute(self, expr: Expr) -> Tensor:
        keys, rows = self.tile.keys, self.tile.rows
        if expr.shift_invariant and "age" in expr.ops and isinstance(keys, range) and len(rows) > 1:
            return self._by_diagonals(expr, rows, keys)
        if not expr.args or expr.op == "load":
            return self._leaf(expr, self)
        args = [self(arg) for arg in expr.args]
        if _is_gain(expr):  # a third of the time that `where` takes
            return args[0].view(torch.uint8).to(expr.dtype).mul_(args[1])
        target = self._overwritable(expr, args)
        if target is None:
            return compute(expr, args)
        if expr.op == "where" and not expr.args[0].live and self.device.type == "cpu":
            return self._fill(expr, args, target)
        return FUNCTIONS[expr.op](*args, out=target)

    def _overwritable(self, expr: Expr, args: list[Tensor]) -> Tensor | None:
        if expr.op in _IN_PLACE:
            for arg, x in zip(expr.args, args, strict=True):
                if arg in self._scratch and x.dtype == expr.dtype and x.shape == self.tile.shape:
                    return x
        return None

    def _fill(self, expr: Expr, args: list[Tensor], target: Tensor) -> Tensor:
        """`where`, in place, on only the columns that it changes: a mask's edge is narrow."""
        condition, keeps = args[0], target is args[1]
        if condition.shape[-1:] != target.shape[-1:] or target is condition:
            return torch.where(*args, out=target)
        columns = self.shared(
            (expr, keeps), expr.args[0], lambda: span(any_row(~condition if keeps else condition))
        )
        if columns:
            edge = [take(x.expand_as(target), -1, columns) for x in args]
            torch.where(*edge, out=take(target, -1, columns))
        return target

    def _by_diagonals(self, expr: Expr, rows: range, keys: range) -> Tensor:
        """A function of age has rows + keys - 1 distinct values on a tile."""
        ages = torch.arange(
            rows[-1] - keys[0], rows[0] - keys[-1] - 1, -1, dtype=torch.int32, device=self.device
        )
        values: dict[Expr, Tensor] = {}
        for part in walk(expr):
            if part.op == "age":
                values[part] = ages[None]
            elif part.args and part.op != "load":
                values[part] = compute(part, [values[arg] for arg in part.args])
            else:
                values[part] = self._leaf(part, values.__getitem__)
        return values[expr].squeeze(-2).unfold(-1, len(keys), 1).flip(-2).contiguous()

    def _leaf(self, expr: Expr, value: Callable[[Expr], Tensor]) -> Tensor:
        match expr.op:
            case "axis":
                return self.tile.positions(expr.number, self.device)
            case "age":
                return value(QUERY) - value(KEY)
            case "load":
                return self._load(expr, value)
        number = self.problem.sizes[expr.number] if expr.op == "size" else expr.constant
        assert number is not None, f"{expr} is unbound"
        return torch.full((), number, dtype=expr.dtype, device=self.device)

    def _load(self, expr: Expr, value: Callable[[Expr], Tensor]) -> Tensor:
        x, index = self.problem.operands[expr.number], list(expr.args)
        batch = [position for position in index if position not in (QUERY, KEY)]
        pair = {QUERY_AXIS, KEY_AXIS}
        if len(set(index)) < len(index) or any(position.axes & pair for position in batch):
            return x[tuple(map(value, index))].to(expr.dtype)
        for axis in (QUERY, KEY):  # slicing is far cheaper than gathering
            if axis in index:
                dim = index.index(axis)
                x = take(x, dim, self.tile.along(axis.number)).movedim(dim, -1)
                index.append(index.pop(dim))
            else:
                x = x.unsqueeze(-1)
                index.append(axis)
        entries = tuple(p[..., 0, 0] if p.dim() else p.view(1) for p in map(value, batch))
        return x[entries].to(expr.dtype)


def any_row(mask: Tensor) -> Tensor:
    """Which columns of a boolean tile hold a True."""
    return mask.reshape(-1, mask.shape[-1]).view(torch.uint8).amax(0)  # vectorised, unlike any()


def span(flags: Tensor) -> range:
    """From the first nonzero entry to the last."""
    found = flags.nonzero()
    return range(int(found[0]), int(found[-1]) + 1) if len(found) else range(0)


def _is_gain(expr: Expr) -> bool:
    """c ? a : 0, for a finite constant a, as in dropout."""
    if expr.op != "where" or not expr.dtype.is_floating_point or expr.args[2].constant != 0:
        return False
    return 0 < (expr.args[1].constant or 0) < math.inf


def _same(a: Keys, b: Keys) -> bool:
    return a is b or (isinstance(a, range) and isinstance(b, range) and a == b)


@lru_cache(1024)
def _scratch(roots: tuple[Expr, ...], varying: frozenset[int]) -> frozenset[Expr]:
    """The values that have one user and that no other tile could reuse."""
    nodes = walk(*roots)
    users = Counter([*roots, *(arg for expr in nodes for arg in expr.args)])
    every_axis = varying | {QUERY_AXIS, KEY_AXIS}
    positions = set(walk(*(arg for expr in nodes if expr.op == "load" for arg in expr.args)))
    return frozenset(
        expr
        for expr in nodes
        if users[expr] == 1
        and (expr.live or expr.axes >= every_axis)
        and expr not in positions  # read again to scatter a gradient
        and expr.op not in ("load", "weight", "grad")  # these belong to the caller
    )
