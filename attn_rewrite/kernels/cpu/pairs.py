"""Expressions at a vector of pairs. Either position, or both, may vary along the lanes."""

import copy
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from attn_rewrite.kernels.cpu import language as ll
from attn_rewrite.kernels.cpu import pointwise
from attn_rewrite.kernels.cpu.arguments import BLOCK, Call, View
from attn_rewrite.kernels.cpu.language import I32, I64, Array, Value
from attn_rewrite.kernels.cpu.program import Formulas, is_pairwise
from attn_rewrite.kernels.schedule.render import Renderer
from attn_rewrite.spec.expr import KEY, QUERY, QUERY_AXIS, Expr, axis, walk


class Pairs(Renderer[Value]):
    """A position outside an operand is moved to its edge, so ragged lanes read in bounds."""

    OPS = pointwise.OPS

    def __init__(self, call: Call, at: Sequence[Value]) -> None:
        super().__init__({axis(n): x.to(I32) for n, x in enumerate(at, QUERY_AXIS - len(at))})
        self.call = call
        self.given: dict[str, Value] = {}

    def at(self, query: Value | None = None, key: Value | None = None, **given: Value) -> "Pairs":
        """A copy that knows more: a position, the `score`, the `weight` or the `grad`.

        What is rendered inside a loop or a branch does not exist after it, so each needs a copy.
        """
        other = copy.copy(self)
        positions = {leaf: x.to(I32) for leaf, x in ((QUERY, query), (KEY, key)) if x is not None}
        other.values, other.given = self.values | positions, self.given | given
        return other

    def hoist(self, roots: Sequence[Expr], inner: Expr) -> "Pairs":
        """Renders what does not change in a coming loop over the `inner` position."""

        def varies(x: Expr) -> bool:
            return x.depends_on_scores or inner.number in x.axes

        for x in walk(*roots, into=varies):
            if not varies(x):
                self(x)
        return self

    def exist(self) -> Value:
        """Which pairs are not past the last query or key."""
        return (self(QUERY) < self.call.queries.to(I32)) & (self(KEY) < self.call.keys.to(I32))

    def leaf(self, expr: Expr) -> Value:
        if expr.op == "age":
            return self(QUERY) - self(KEY)
        if expr.constant is not None:
            return ll.value(expr.constant, expr.dtype)
        known = self.call.sizes[expr.number] if expr.op == "size" else self.given[expr.op]
        return known.to(expr.dtype)

    def convert(self, x: Value, stored: torch.dtype, dtype: torch.dtype) -> Value:
        return x.to(stored).to(dtype)

    def load(self, expr: Expr) -> Value:
        place = _Place(self.call.tensors[f"operand{expr.number}"], [*map(self, expr.args)])
        if place.lanes == 1:
            return place.base.load().to(expr.dtype)
        result = ll.Variable(ll.value(0, expr.dtype, place.lanes))
        for adjacent in ll.either(place.is_run()):
            found = (
                place.run().load(place.lanes) if adjacent else place.base.gather(place.offsets())
            )
            result.set(found.to(expr.dtype))
            if adjacent and is_pairwise(expr):  # a block's rows are too many for the hardware
                place.run().shifted(BLOCK).prefetch()
        return result.get()

    def accumulate(self, load: Expr, gradient: Value, total: View) -> None:
        """Adds the gradient of a load to its operand's."""
        place = _Place(total, [*map(self, load.args)])
        gradient = ll.where(self.exist(), gradient, 0.0)
        if place.lanes == 1:
            place.base.add(ll.fold(operator.add, gradient))
            return
        for adjacent in ll.either(place.is_run()):
            if adjacent:
                place.run().add(gradient)
            else:  # lanes may meet, so they take turns
                offsets, terms = ll.spilled(place.offsets()), ll.spilled(gradient)
                for lane in ll.loop(place.lanes):
                    place.base.shifted(offsets[lane].load()).add(terms[lane].load())


class _Place:
    """Where a load falls: a base, and the positions that differ between lanes."""

    def __init__(self, tensor: View, index: Sequence[Value]) -> None:
        self.base, self.lanes = tensor.array, max((x.lanes for x in index), default=1)
        self.varying = []
        for x, size, stride in zip(index, tensor.shape, tensor.array.strides, strict=True):
            if x.lanes == 1:
                self.base = self.base.shifted(_inside(x, size) * stride)
            else:
                self.varying.append((x, size, stride))

    def is_run(self) -> Value:
        """Whether the lanes are adjacent in memory, and in bounds."""
        if len(self.varying) > 1:
            return ll.value(False)
        ((x, size, stride),) = self.varying
        first, steps = x[0].to(I64), ll.indices(range(self.lanes)).to(x.dtype)
        inside = (first >= 0) & (first <= size - self.lanes)
        return inside & (stride == 1) & ll.every(x - steps == x[0])

    def run(self) -> Array:
        return self.base.shifted(self.varying[0][0][0].to(I64))

    def offsets(self) -> Value:
        return sum((_inside(x, size) * step for x, size, step in self.varying), ll.value(0))


def _inside(position: Value, size: Value) -> Value:
    return ll.least(ll.greatest(position.to(I64), 0), size - 1)


class RowTerms(NamedTuple):
    """What backward needs of each query: p = exp(score - shift) * inverse."""

    shift: Value
    inverse: Value
    delta: Value  # the sum of p * dp, which equals that of out * grad_out as `weight` is linear


def differentiate(
    pairs: Pairs, formulas: Formulas, raw: Value, dw: Value, terms: RowTerms, rough: bool
) -> tuple[Value, Value, list[Value]]:
    """The weights, and the gradients of the raw scores and of `formulas.loads`."""
    assert formulas.score_gradient and formulas.weight_gradient
    scores = pairs.at(score=raw)
    p = pointwise.softmax_exp(scores(formulas.score) - terms.shift, rough) * terms.inverse
    weights = pairs.at(weight=p, grad=dw)
    scores = scores.at(grad=p * (weights(formulas.weight_gradient) - terms.delta))
    loads = [scores(gradient) for _, gradient in formulas.score_loads]
    loads += [weights(gradient) for _, gradient in formulas.weight_loads]
    w, draw, *loads = (
        x.to(ll.F32).spread(raw.lanes)
        for x in (weights(formulas.weight), scores(formulas.score_gradient), *loads)
    )
    return w, draw, loads


def raised(maximum: Value, top: Value) -> tuple[Value, Value, Value]:
    """The new maximum, what to subtract from scores, and the factor for what was summed before."""
    new = ll.greatest(top, maximum)
    shift = ll.where(new == -math.inf, 0.0, new)  # -inf - -inf would be NaN
    return new, shift, pointwise.softmax_exp(maximum - shift)
