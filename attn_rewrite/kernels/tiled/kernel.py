"""Forward and backward. A stripe holds every visible key of its rows, so its softmax is whole."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from attn_rewrite.kernels.kernel import Kernel, Speed
from attn_rewrite.kernels.problem import Gradients, Problem, spread, summed
from attn_rewrite.kernels.schedule.evaluate import Evaluator, Positions
from attn_rewrite.kernels.tiled import plan
from attn_rewrite.spec.derivative import gradients
from attn_rewrite.spec.expr import Expr, walk, widened
from attn_rewrite.spec.visibility import STARVED


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    out, statistics = problem.new_output(), problem.new_statistics()
    for stripe in _stripes(problem):
        out[..., stripe.rows, :] = stripe.weights @ stripe.v
        statistics[..., stripe.rows] = torch.stack([stripe.maximum, stripe.total]).squeeze(-1)
        del stripe  # before the next one is made
    return out, statistics


def backward(
    problem: Problem, out: Tensor, statistics: Tensor, grad_out: Tensor, wanted: Sequence[int]
) -> Gradients:
    """Recomputes the softmax in full, because the statistics are too coarse for float64."""
    dtype, batch = _dtype(problem), problem.batch
    dq = problem.new_gradient("q")
    dk, dv = (x.new_zeros(*batch, *x.shape[-2:], dtype=dtype) for x in (problem.k, problem.v))
    dsink = None if problem.sink is None else dk.new_empty(dq.shape[:-1])
    operands = {n: problem.operands[n] for n in wanted}
    totals = {n: x.new_zeros(x.shape, dtype=widened(x.dtype)) for n, x in operands.items()}
    for stripe in _stripes(problem):
        dout = grad_out[..., stripe.rows, :].to(dtype)
        dv[..., stripe.keys, :] += stripe.weights.mT @ dout
        dp = stripe.pull_back(problem.spec.weight, dout @ stripe.v.mT, totals)
        delta = (stripe.p * dp).sum(-1, keepdim=True)
        if dsink is not None:  # the sink has no value, so its own dp is 0
            dsink[..., stripe.rows] = (-stripe.p_sink * delta).squeeze(-1)
        draw = stripe.pull_back(problem.spec.score, stripe.p * (dp - delta), totals)
        dq[..., stripe.rows, :] = draw @ stripe.k
        dk[..., stripe.keys, :] += draw.mT @ stripe.q
        del stripe, dp, draw
    return Gradients(dq, summed(dk, problem.k), summed(dv, problem.v), dsink, totals)


def workspace(problem: Problem, grad_out: Tensor | None, wanted: Sequence[int]) -> int:
    spec, entries, dtype = problem.spec, math.prod(problem.batch), _dtype(problem)
    scores = entries * min(problem.queries, plan.height(problem, problem.keys)) * problem.keys
    steps = sum(x.depends_on_scores for x in walk(spec.score, spec.weight))  # a stripe keeps each
    kv = [(entries * problem.keys * x.shape[-1], x) for x in (problem.k, problem.v)]
    copies = sum(size for size, x in kv if (size, dtype) != (x.numel(), x.dtype))
    if grad_out is None:
        return dtype.itemsize * (steps * scores + copies)
    return dtype.itemsize * ((steps + 3) * scores + copies + sum(size for size, _ in kv))


class _Stripe:
    """Some rows of every batch entry, with their softmax over `keys`."""

    def __init__(self, problem: Problem, k: Tensor, v: Tensor, rows: range, keys: Positions):
        spec = problem.spec
        self.rows = slice(rows.start, rows.stop)
        self.keys = slice(keys.start, keys.stop) if isinstance(keys, range) else keys
        self.q = problem.q[..., self.rows, :].to(k.dtype)
        self.k, self.v = k[..., self.keys, :], v[..., self.keys, :]
        self.evaluate = Evaluator.over(problem, rows, keys)
        scores = self._of(spec.score, "score", self.q @ self.k.mT)
        if problem.sink is not None:
            scores = torch.cat([scores, problem.sink[..., self.rows, None].to(scores.dtype)], -1)
        self.maximum = scores.amax(-1, keepdim=True)
        p = (scores - self.maximum.where(self.maximum != -math.inf, 0)).exp_()
        self.total = p.sum(-1, keepdim=True)
        p /= self.total.where(self.total != 0, 1) if spec.empty_rows_zero else self.total
        self.p, self.p_sink = p[..., : len(keys)], p[..., len(keys) :]
        self.weights = self._of(spec.weight, "weight", self.p).to(k.dtype)

    def pull_back(self, root: Expr, gradient: Tensor, totals: dict[int, Tensor]) -> Tensor:
        """The gradient in `root`'s score or weight. Its operands' are added to `totals`."""
        values = self.evaluate.values
        self.evaluate.values = {x: value for x, value in values.items() if "grad" not in x.ops}
        result = None
        for leaf, formula in gradients(root, totals).items():
            part = self._of(formula, "grad", gradient)
            if leaf.op == "load":
                self.evaluate.accumulate(leaf, part, totals[leaf.number])
            else:
                result = part
        return (torch.zeros_like(gradient) if result is None else result).to(self.k.dtype)

    def _of(self, root: Expr, leaf: str, value: Tensor) -> Tensor:
        self.evaluate.values |= {x: value.to(x.dtype) for x in walk(root) if x.op == leaf}
        return self.evaluate(root).expand_as(value)


def _stripes(problem: Problem) -> Iterator[_Stripe]:
    k, v = (spread(x.to(_dtype(problem)), problem.batch) for x in (problem.k, problem.v))
    for rows, keys in plan.stripes(problem):
        stripe = _Stripe(problem, k, v, rows, keys)
        if len(keys) == problem.keys or stripe.maximum.min() > STARVED:
            yield stripe
        else:
            parts = plan.fitted(problem, rows, range(problem.keys))
            yield from (_Stripe(problem, k, v, *part) for part in parts)
        del stripe


def _dtype(problem: Problem) -> torch.dtype:
    return widened(torch.promote_types(problem.q.dtype, problem.v.dtype))


KERNEL = Kernel("tiled", lambda _: None, lambda _: Speed.PLAIN, forward, backward, workspace)
