"""Forward and backward over a plan's tiles. Backward recomputes each tile's weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from attn_rewrite import internals
from attn_rewrite.kernels.problem import Gradients, Problem, spread, summed
from attn_rewrite.kernels.tiled.evaluate import Evaluator
from attn_rewrite.kernels.tiled.plan import Plan
from attn_rewrite.kernels.tiled.tile import Tile, take
from attn_rewrite.spec import expr
from attn_rewrite.spec.algebra import call, substitute, transform
from attn_rewrite.spec.attention import scale_of
from attn_rewrite.spec.derivative import gradients
from attn_rewrite.spec.expr import Expr, node, walk, widened
from attn_rewrite.spec.visibility import STARVED


def forward(problem: Problem, gather: bool = False) -> tuple[Tensor, Tensor]:
    out = problem.new_output()
    sweep = _Sweep(problem, gather)
    for tile, _, _, _ in sweep:
        v = sweep.keys_of(sweep.v, tile)
        rows = tile.rows_of(out)
        rows.copy_(torch.bmm(_like(sweep.weights(), v), v).view(rows.shape))
    return out, problem.new_statistics().zero_()


def backward(
    problem: Problem,
    out: Tensor,
    statistics: Tensor,
    grad_out: Tensor,
    wanted: Sequence[int],
    gather: bool = False,
) -> Gradients:
    sweep = _Sweep(problem, gather, wanted)
    dq, dk, dv = (x.new_zeros(x.shape, dtype=sweep.dtype) for x in (problem.q, sweep.k, sweep.v))
    dsink = None if problem.sink is None else dq.new_zeros(dq.shape[:-1])
    operands = {n: problem.operands[n] for n in wanted}
    totals = {n: x.new_zeros(x.shape, dtype=widened(x.dtype)) for n, x in operands.items()}

    def through(root: Expr, gradient: Tensor) -> Tensor:
        """Pass a gradient back through `root`, leaving its operands' shares in `totals`."""
        sweep.values.bind(node("grad", root.dtype), gradient.to(root.dtype))
        result = None
        for leaf, formula in gradients(root, wanted).items():
            if leaf.op == "load":
                sweep.values.accumulate(leaf, sweep.values(formula), totals[leaf.number])
            else:
                result = sweep.values(formula).to(sweep.dtype)
        return torch.zeros_like(gradient, dtype=sweep.dtype) if result is None else result

    for tile, q, k, (p, p_sink) in sweep:
        v = sweep.keys_of(sweep.v, tile)
        do = _like(tile.rows_of(grad_out).to(sweep.dtype), v)
        sweep.add_to_keys(dv, tile, _like(sweep.weights(), v).mT, do)
        dp = through(problem.spec.weight, sweep.product("dp", do, v.mT, tile))
        if dsink is not None:  # the sink has no value, so its own dp is 0
            tile.rows_of(dsink).copy_(-p_sink[..., 0] * (p * dp).sum(-1))
        ds = internals.softmax_backward(dp.to(p.dtype), p, -1, p.dtype)  # p * (dp - sum(p * dp))
        ds = _like(through(sweep.score, ds), k)
        rows = tile.rows_of(dq)
        torch.mul(torch.bmm(ds, k).view(rows.shape), sweep.scale, out=rows)
        sweep.add_to_keys(dk, tile, ds.mT, q)
    return Gradients(dq, summed(dk, problem.k), summed(dv, problem.v), dsink, totals)


class _Sweep:
    """Yields each tile with its queries, its keys and its softmax."""

    def __init__(self, problem: Problem, gather: bool, wanted: Sequence[int] | None = None) -> None:
        self.problem, spec = problem, problem.spec
        self.dtype = widened(torch.promote_types(problem.q.dtype, problem.v.dtype))
        self.scale, self.score, self.raw = _scale_apart(_quick_softcap(spec.score))
        self.softmax = next(part for part in walk(spec.weight) if part.op == "weight")
        batch = _foldable(problem)
        self.k, self.v = (spread(x.to(self.dtype), batch) for x in (problem.k, problem.v))
        self.plan = Plan(replace(problem, k=self.k, v=self.v), gather, wanted is not None)
        self._buffers: dict[str, Tensor] = {}
        roots = [self.score, spec.weight]
        if wanted is not None:
            roots += [formula for root in roots for formula in gradients(root, wanted).values()]
        self.values = Evaluator(problem, roots)

    def __iter__(self) -> Iterator[tuple[Tile, Tensor, Tensor, tuple[Tensor, Tensor]]]:
        for tile in self.plan:
            if len(tile.keys):
                q, k, scores = self._scores(tile)
                if len(tile.keys) == self.problem.keys or not _starved(scores):
                    yield tile, q, k, self._softmax(tile, scores)
                    continue
            for part in self.plan.densely(tile):
                q, k, scores = self._scores(part)
                yield part, q, k, self._softmax(part, scores)

    def weights(self) -> Tensor:
        return self.values(self.problem.spec.weight).to(self.dtype)

    def product(self, name: str, a: Tensor, b: Tensor, tile: Tile) -> Tensor:
        """`a @ b` as a tile, in memory that the last product of this name has left in cache."""
        size = math.prod(tile.shape)
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = a.new_empty(size)
        return torch.bmm(a, b, out=self._buffers[name][:size].view(*a.shape[:2], -1)).view(
            tile.shape
        )

    def keys_of(self, x: Tensor, tile: Tile) -> Tensor:
        """[entries, keys, width]: the tile's part of `x`, once for each group that shares it."""
        return take(self._entries(x, tile), -2, tile.keys).flatten(0, -3)

    def add_to_keys(self, total: Tensor, tile: Tile, a: Tensor, b: Tensor) -> None:
        """Add `a @ b` to the tile's part of `total`, which is contiguous."""
        total = self._entries(total, tile)
        total = total.view(-1, *total.shape[-2:])
        if isinstance(tile.keys, range):
            take(total, 1, tile.keys).baddbmm_(a, b)
        else:
            total.index_add_(1, tile.keys, torch.bmm(a, b))

    def _entries(self, x: Tensor, tile: Tile) -> Tensor:
        pairs = zip(tile.box, self.plan.groups, strict=True)
        return x[tuple(slice(run[0] // group, run[-1] // group + 1) for run, group in pairs)]

    def _scores(self, tile: Tile) -> tuple[Tensor, Tensor, Tensor]:
        k = self.keys_of(self.k, tile)
        q = _like(tile.rows_of(self.problem.q).to(self.dtype) * self.scale, k)
        self.values.at(tile).bind(
            self.raw, self.product("scores", q, k.mT, tile).to(self.raw.dtype)
        )
        return q, k, self.values(self.score)

    def _softmax(self, tile: Tile, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The keys' weights and the sink's."""
        sink = self.problem.sink
        if sink is not None:
            scores = torch.cat([scores, tile.rows_of(sink)[..., None].to(scores.dtype)], -1)
        zeroed = self.problem.spec.empty_rows_zero
        empty = scores.amax(-1, keepdim=True) == -math.inf if zeroed else None
        in_place = self.values.is_scratch(self.score) and scores.is_contiguous()
        p = torch.softmax(scores, -1, out=scores if in_place else None)  # type: ignore[call-overload]
        if empty is not None:
            p.masked_fill_(empty, 0)
        p, p_sink = p[..., : len(tile.keys)], p[..., len(tile.keys) :]
        self.values.bind(self.softmax, p.to(self.softmax.dtype))
        return p, p_sink


def _starved(scores: Tensor) -> bool:
    """Whether some row's maximum is too low for its skipped keys to be nothing beside it."""
    return not (scores[..., 0].min() > STARVED or scores.amax(-1).min() > STARVED)


def _like(x: Tensor, keys: Tensor) -> Tensor:
    """`x` with the entries that share `keys` stacked as rows, so one product serves them all."""
    return x.reshape(len(keys), -1, x.shape[-1])


def _foldable(problem: Problem) -> list[int]:
    """A batch shape for K and V in which the entries that share keys are consecutive."""
    batch, sharing = [], True
    shapes = problem.batch, problem.k.shape[:-2], problem.v.shape[:-2]
    for size, k, v in reversed(list(zip(*shapes, strict=True))):
        batch.append(math.lcm(k, v) if sharing else size)
        sharing = sharing and batch[-1] == 1
    return batch[::-1]


@lru_cache(1024)
def _quick_softcap(score: Expr) -> Expr:
    """c * tanh(x) = 2c * sigmoid(2x) - c, and PyTorch's sigmoid is up to nine times the quicker.

    The error is that of rounding a score of size c, so only modest caps qualify.
    """

    def change(part: Expr, args: list[Expr]) -> Expr | None:
        match part.op, args:
            case "mul", [Expr("tanh", args=(x,)), Expr("const") as c] if abs(c.constant or 0) <= 64:
                curve = call("sigmoid", call("mul", x, 2))
                return call("sub", call("mul", curve, call("mul", c, 2)), c)
        return None

    return transform(score, change)


@lru_cache(1024)
def _scale_apart(score: Expr) -> tuple[float, Expr, Expr]:
    """(c, f, s) with score = f(c * s): scaling the queries saves a pass over each tile."""
    raw = next(part for part in walk(score) if part.op == "score")
    match [part for part in walk(score) if raw in part.args]:
        case [user] if scale := scale_of(user):
            return scale, substitute(score, {user: expr.score(raw.dtype)}), raw
    return 1.0, score, raw
