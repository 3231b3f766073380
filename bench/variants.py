"""Problems for looking at the Triton kernels alone, with no graph around them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attn_rewrite.kernels.problem import Problem
from attn_rewrite.spec.algebra import call, cast, const
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.dropout import dropout
from attn_rewrite.spec.expr import AGE, KEY, QUERY, Expr, axis, load, score, weight
from attn_rewrite.spec.logsparse import logsparse

BATCH, HEADS = 4, 16


class Variant(NamedTuple):
    score: Expr
    weight: Expr = weight()
    operands: Callable[[int], list[Tensor]] = lambda length: []
    wanted: tuple[int, ...] = ()
    queries: int | None = None  # as many as keys, by default
    group: int = 1  # heads that share K and V


def _variants() -> dict[str, Variant]:
    batch, head, scaled = axis(-4), axis(-3), call("mul", score(), 0.125)
    causal = call("le", 0, AGE)

    def hide(visible: Expr, scores: Expr = scaled, fill: float = -math.inf) -> Expr:
        return call("where", visible, scores, fill)

    kept = call("and", causal, load(0, torch.bool, batch, KEY))
    alibi = call("mul", load(0, torch.float32, head), cast(AGE, torch.float32))
    softcap = call("mul", call("tanh", call("div", scaled, 50.0)), 50.0)
    row = call("add", call("mul", call("add", call("mul", batch, HEADS), head), 1 << 16), QUERY)
    element = cast(row, torch.int64), cast(KEY, torch.int64)
    return {
        "causal": Variant(hide(causal)),
        "padding": Variant(
            hide(kept, fill=-1e9), operands=lambda n: [torch.ones(BATCH, n, dtype=torch.bool)]
        ),
        "stored mask": Variant(
            hide(load(0, torch.bool, QUERY, KEY)),
            operands=lambda n: [torch.ones(n, n, dtype=torch.bool).tril()],
        ),
        "alibi": Variant(
            hide(causal, call("sub", scaled, alibi)), operands=lambda n: [torch.rand(HEADS)]
        ),
        "learned bias": Variant(
            call("add", scaled, load(0, torch.bfloat16, head, QUERY, KEY)),
            operands=lambda n: [torch.empty(HEADS, n, n, dtype=torch.bfloat16)],
            wanted=(0,),
        ),
        "relative table": Variant(
            hide(causal, call("add", scaled, load(0, torch.float32, head, call("abs", AGE)))),
            operands=lambda n: [torch.randn(HEADS, n)],
            wanted=(0,),
        ),
        "softcap": Variant(hide(causal, softcap)),
        "dropout": Variant(
            hide(causal),
            dropout(weight(), 0.1, load(0, torch.int64), *element),
            lambda n: [torch.randint(2**62, ())],
        ),
        "logsparse": Variant(
            hide(call("and", causal, logsparse(AGE, const(4096, torch.int32), 12)))
        ),
        "decoding": Variant(scaled, queries=1, group=4),
    }


VARIANTS = _variants()


def problem_of(
    variant: str,
    dtype: torch.dtype,
    width: int,
    length: int,
    device: str,
    batch: tuple[int, int] = (BATCH, HEADS),
    fill: Callable[..., Tensor] = torch.empty,
) -> Problem:
    chosen = VARIANTS[variant]
    with torch.device(device):
        q = fill(*batch, chosen.queries or length, width, dtype=dtype)
        k, v = (fill(batch[0], batch[1] // chosen.group, length, width, dtype=dtype) for _ in "kv")
        operands = chosen.operands(length)
    return Problem(Attention(chosen.score, chosen.weight), q, k, v, None, operands)
