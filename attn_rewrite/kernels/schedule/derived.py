"""The expressions and facts that follow from a spec, for kernels whose softmax is float32."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from attn_rewrite.spec.algebra import all_of, assuming, call, cast, const
from attn_rewrite.spec.attention import Attention, scale_of
from attn_rewrite.spec.derivative import gradients
from attn_rewrite.spec.expr import KEY, TRUE, Expr, walk
from attn_rewrite.spec.visibility import HIDDEN, at_most


class Derived(NamedTuple):
    score: Expr
    interior: Expr  # the score where `visible` holds
    weight: Expr
    visible: Expr
    scale: float  # c if `interior` is c times the raw score, and otherwise 0
    finite_fill: bool  # a hidden pair counts in a starved row, as it would not under -inf
    overwrites: bool  # `weight` may turn NaN into 0

    @property
    def skips(self) -> bool:
        return self.visible is not TRUE

    @property
    def weighted(self) -> bool:
        return self.weight.op != "weight"


class Derivatives(NamedTuple):
    """Each is an expression in `grad`, the gradient of the score or of the weight."""

    score: Expr  # in the raw score, divided by `factor`
    interior: Expr  # likewise
    factor: float  # applied once to dQ and dK, instead of to every pair
    weight: Expr  # in the softmax's result
    score_loads: dict[Expr, Expr]  # in each load of a wanted operand
    weight_loads: dict[Expr, Expr]

    @property
    def sums_rows(self) -> bool:
        """Whether an entry of an operand may collect the gradients of many keys in one row.

        A row's gradients cancel, and what is left must not be the rounding of the output.
        """
        return any(KEY not in x.args for x in self.score_loads)


@lru_cache(1024)
def derived(spec: Attention) -> Derived:
    visibility = spec.visibility
    visible = all_of(visibility.by_age, visibility.by_key, visibility.by_pair)
    score, weight = _as_float32(spec.score), cast(spec.weight, torch.float32)
    interior = assuming(score, visible)
    hidden, erased = (at_most(score, x, spec.largest_product) for x in (HIDDEN, -math.inf))
    return Derived(
        score,
        interior,
        weight,
        visible,
        scale=scale_of(interior) or 0.0,
        finite_fill=visible is not TRUE and hidden is not erased,
        overwrites=any(x.op == "where" and x.depends_on_scores for x in walk(weight)),
    )


@lru_cache(1024)
def derivatives(spec: Attention, wanted: tuple[int, ...]) -> Derivatives:
    score, interior, weight, *_ = derived(spec)
    whole, inner, factor = _gradient(score), _gradient(interior), 1.0
    scaled_alike = whole.op == inner.op == "mul" and whole.args[1] is inner.args[1]
    if scaled_alike and (constant := whole.args[1].constant) is not None:
        whole, inner, factor = whole.args[0], inner.args[0], constant
    loads = (
        {x: grad for x, grad in gradients(root, wanted).items() if x.op == "load"}
        for root in (score, weight)
    )
    return Derivatives(whole, inner, factor, _gradient(weight), *loads)


def _gradient(root: Expr) -> Expr:
    """In the score or the weight."""
    found = next(iter(gradients(root).values()), const(0.0, torch.float32))
    return cast(found, torch.float32)


def _as_float32(score: Expr) -> Expr:
    """A finite float64 fill must stay finite."""
    if score.dtype == torch.float64:
        lowest = torch.finfo(torch.float32).min
        overflows = all_of(call("lt", score, lowest), call("lt", -math.inf, score))
        score = call("where", overflows, lowest, score)
    return cast(score, torch.float32)
