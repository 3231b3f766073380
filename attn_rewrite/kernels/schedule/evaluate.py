"""Expressions as PyTorch operators."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.schedule.render import Renderer
from attn_rewrite.spec.expr import KEY, QUERY, Expr, axis
from attn_rewrite.spec.functions import FUNCTIONS

Positions = range | Tensor


class Evaluator(Renderer[Tensor]):
    """Values broadcast against one another, as the positions in `values` do."""

    OPS = FUNCTIONS

    def __init__(
        self,
        values: Mapping[Expr, Tensor],
        device: torch.device,
        sizes: Sequence[int],
        operands: Sequence[Tensor] = (),
    ) -> None:
        super().__init__(values)
        self.device, self.sizes, self.operands = device, sizes, operands

    @classmethod
    def over(cls, problem: Problem, rows: Positions, keys: Positions) -> "Evaluator":
        """On [*batch, rows, keys]."""
        device, runs = problem.q.device, (*map(range, problem.batch), rows, keys)
        values = {}
        for n, run in enumerate(runs, -len(runs)):
            x = torch.arange(run.start, run.stop, device=device) if isinstance(run, range) else run
            values[axis(n)] = x.to(device, torch.int32).view(-1, *[1] * (-1 - n))
        return cls(values, device, problem.sizes, problem.operands)

    def leaf(self, expr: Expr) -> Tensor:
        if expr.op == "age":
            return self(QUERY) - self(KEY)
        number = self.sizes[expr.number] if expr.op == "size" else expr.constant
        assert number is not None, f"{expr} has no value"
        return torch.full((), number, dtype=expr.dtype, device=self.device)

    def load(self, expr: Expr) -> Tensor:
        index = tuple(self(position).long() for position in expr.args)
        return self.operands[expr.number][index].to(expr.dtype)

    def convert(self, x: Tensor, stored: torch.dtype, dtype: torch.dtype) -> Tensor:
        return x.to(stored).to(dtype)

    def accumulate(self, load: Expr, gradient: Tensor, total: Tensor) -> None:
        """Add a load's gradient into `total`, which is contiguous and of the operand's shape."""
        unread = [n for n in range(-gradient.dim(), 0) if n not in load.axes]
        gradient = gradient.sum(unread, keepdim=True) if unread else gradient
        offsets = torch.zeros((), dtype=torch.int64, device=self.device)
        for position, stride in zip(load.args, total.stride(), strict=True):
            offsets = offsets + self(position).long() * stride
        total.view(-1).index_add_(0, offsets.expand_as(gradient).flatten(), gradient.flatten())
