"""Named problems. Lengths are awkward on purpose, and `stretch` multiplies them for a GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from attn_rewrite.kernels.problem import Problem
from attn_rewrite.spec.algebra import call, cast, const
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.dropout import dropout
from attn_rewrite.spec.expr import AGE, KEY, QUERY, Expr, axis, load, score, size, weight
from attn_rewrite.spec.logsparse import logsparse

add, sub, mul, div, where, le, lt, both = (
    partial(call, op) for op in ("add", "sub", "mul", "div", "where", "le", "lt", "and")
)
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
I32, I64, BOOL = torch.int32, torch.int64, torch.bool
INF, MIN = math.inf, torch.finfo(F32).min
BATCH, HEAD = axis(-4), axis(-3)
SCALED, WEIGHT = mul(score(), 0.25), weight()
CACHED_AGE = add(AGE, size(0))  # size 0 is keys - queries, and size 1 is keys
CAUSAL = le(0, CACHED_AGE)


@dataclass(frozen=True)
class Case:
    score: Expr = SCALED
    weight: Expr = WEIGHT
    operands: Callable = lambda queries, keys: ()
    wanted: tuple = ()  # operands that need a gradient
    batch: tuple = (1, 1)
    k_batch: tuple | None = None
    v_batch: tuple | None = None
    queries: int = 75
    keys: int = 75
    width: int = 16
    value_width: int = 16
    dtype: torch.dtype = F32
    value_dtype: torch.dtype | None = None
    sink: bool = False
    empty_rows_zero: bool = False
    diagonals: tuple = ()
    alter: Callable = lambda q, k, v: (q, k, v)

    def problem(self, device="cpu", stretch=1):
        queries = self.queries * stretch if self.queries > 8 else self.queries
        keys = self.keys * stretch
        k_batch = self.k_batch or self.batch
        q = torch.randn(*self.batch, queries, self.width).to(device, self.dtype)
        k = torch.randn(*k_batch, keys, self.width).to(device, self.dtype)
        v = torch.randn(*(self.v_batch or k_batch), keys, self.value_width)
        v = v.to(device, self.value_dtype or self.dtype)
        sink = torch.randn(self.batch[-1], 1).to(device).expand(*self.batch, queries)
        return Problem(
            Attention(self.score, self.weight, self.empty_rows_zero, self.diagonals),
            *self.alter(q, k, v),
            sink if self.sink else None,
            [operand.to(device) for operand in self.operands(queries, keys)],
            [keys - queries, keys],
        )


def hide(visible, fill=-INF, scores=SCALED):
    return where(visible, scores, fill)


def add_fill(visible, fill=MIN, scores=SCALED):
    return add(scores, where(visible, const(0.0, F32), fill))


def ages(queries, keys):
    return torch.arange(queries)[:, None] - torch.arange(keys)


def sparse_age(window=3, causal=True, restart=None):
    visible = logsparse(CACHED_AGE, size(1), window, restart)
    return both(CAUSAL, visible) if causal else visible


def dropped(p, seed):
    row = cast(add(mul(add(mul(BATCH, 64), HEAD), 1 << 16), QUERY), I64)
    return dropout(WEIGHT, p, load(seed, I64), row, cast(KEY, I64))


def padding(*spans):
    """An operand that keeps, for each batch entry, the keys between two fractions of the length."""

    def operands(queries, keys):
        place = torch.arange(keys) / keys
        return [torch.stack([(place >= start) & (place < end) for start, end in spans])]

    return operands


def stored(rule, dtype=BOOL):
    return lambda queries, keys: [rule(ages(queries, keys)).to(dtype)]


def powers_of_two(age):
    return (age >= 0) & ((age <= 3) | (age & (age - 1) == 0))


def irregular(age):
    mask = powers_of_two(age)
    mask[100] = True  # a dense row
    mask[:, 1] = True  # a global token
    mask[140] = False  # a starved row
    return mask


def with_empty_rows(age):
    mask = age >= 0
    mask[[3, 40]] = False
    return mask


def documents(queries, keys):
    return [torch.stack([torch.arange(keys) * n // keys for n in (2, 5)])]


def t5_bucket(age, limit=100):
    """With T5's own limit of 128, some distances fall exactly on a bucket's edge."""
    distance = call("abs", age)
    far = call("log", div(cast(distance, F32), 8))
    far = add(cast(mul(div(far, math.log(limit / 8)), 8), I64), 8)
    bucket = where(lt(distance, 8), cast(distance, I64), call("minimum", far, 15))
    return add(bucket, mul(cast(lt(age, 0), I64), 16))


def heads_last(*tensors):
    return [x.transpose(-2, -3).contiguous().transpose(-2, -3) for x in tensors]


def channels_first(*tensors):
    return [x.mT.contiguous().mT for x in tensors]


def nan_query(q, k, v):
    q[..., 20, 3] = math.nan
    return q, k, v


KEEP = load(0, BOOL, BATCH, KEY)
STORED = load(0, BOOL, QUERY, KEY)
WINDOW = both(CAUSAL, lt(CACHED_AGE, 50))
SOFTCAP = mul(call("tanh", div(SCALED, 2.0)), 2.0)
ALIBI = mul(load(0, F32, HEAD), cast(call("neg", AGE), F32))
HINT = (32, 64, 128)
causal = Case(hide(CAUSAL))
short = Case(queries=35, keys=41)
two = Case(batch=(2, 1))
long = Case(queries=150, keys=150)
decoding = Case(hide(CAUSAL), batch=(1, 2), k_batch=(1, 1), queries=1, keys=270)
stored_sparse = replace(long, score=hide(STORED, -1e9), diagonals=HINT)

# fmt: off
CASES = {
    # Types, shapes and layouts
    "plain": short,
    "float16": replace(causal, dtype=F16),
    "bfloat16": replace(causal, dtype=BF16),
    "float32_scores_half_values": replace(causal, value_dtype=F16),
    "whole_blocks": replace(causal, queries=64, keys=64),
    "one_pair": Case(queries=1, keys=1),
    "width_1": replace(short, width=1, value_width=1),
    "odd_widths": replace(short, width=24, value_width=7, dtype=F16),
    "width_256": replace(short, score=mul(score(), 1 / 16), width=256, value_width=200, dtype=BF16),
    "one_batch_axis": replace(short, batch=(3,)),
    "three_batch_axes": Case(batch=(2, 2, 2), k_batch=(2, 1, 2), queries=9, keys=20),
    "grouped_heads": replace(short, score=hide(CAUSAL), batch=(1, 4), k_batch=(1, 2)),
    "grouped_apart": Case(batch=(2, 4), k_batch=(1, 2), v_batch=(2, 1), queries=9, keys=20),
    "heads_last": replace(short, batch=(1, 2), alter=heads_last),
    "channels_first": replace(short, alter=channels_first, dtype=F16),
    "negative_scale": replace(causal, score=hide(CAUSAL, scores=mul(score(), -0.25)), dtype=F16),
    # Masks by age
    "causal": causal,
    "cached": replace(causal, queries=37, keys=90),
    "more_queries_than_keys": Case(hide(CAUSAL, -1e9), queries=70, keys=37),
    "window": Case(hide(WINDOW, MIN), queries=110, keys=110),
    "two_way_window": Case(hide(le(call("abs", AGE), 9))),
    "dilated": Case(hide(call("eq", call("mod", AGE, 3), 0))),
    "nothing_visible": replace(short, score=hide(lt(1 << 20, AGE), -1e9)),
    # Padding
    "padding": replace(two, score=hide(KEEP), operands=padding((0, 0.5), (0.3, 0.9)), dtype=F16),
    "padding_with_holes": replace(
        two, score=hide(KEEP), operands=lambda queries, keys: [torch.rand(2, keys) < 0.7]),
    "left_padding": replace(
        two, score=add_fill(both(CAUSAL, KEEP)), operands=padding((0.5, 1), (0, 1))),
    "left_padding_half": replace(
        two, score=hide(both(CAUSAL, KEEP), MIN), operands=padding((0.3, 1), (0, 0)), dtype=BF16),
    "all_padding": replace(two, score=hide(KEEP, -1e9), operands=padding((0, 0), (0, 0.2))),
    "mild_fill": replace(two, score=hide(KEEP, -3.0), operands=padding((0, 0.2), (0.5, 1))),
    "scores_below_the_fill": Case(hide(CAUSAL, -6e3, sub(call("minimum", SCALED, -50.0), 1e4))),
    # Stored masks
    "stored_causal": Case(hide(STORED), operands=stored(lambda age: age >= 0), dtype=F16),
    "stored_starved": Case(hide(STORED, -1e9), operands=stored(with_empty_rows)),
    "stored_additive": Case(
        add(SCALED, load(0, F32, QUERY, KEY)), wanted=(0,),
        operands=stored(lambda age: torch.where(with_empty_rows(age), age / 50, MIN), F32)),
    "documents": replace(
        two, operands=documents,
        score=hide(both(CAUSAL, call("eq", load(0, I64, BATCH, QUERY), load(0, I64, BATCH, KEY))))),
    # Rows that eager leaves undefined
    "empty_rows": Case(hide(STORED), operands=stored(with_empty_rows)),
    "empty_rows_zero": Case(hide(STORED), operands=stored(with_empty_rows), empty_rows_zero=True),
    "empty_rows_overwritten": Case(
        hide(STORED), where(STORED, WEIGHT, 0), operands=stored(with_empty_rows)),
    "empty_rows_partly_overwritten": Case(
        hide(STORED), where(lt(KEY, mul(QUERY, 20)), 0, WEIGHT), operands=stored(with_empty_rows)),
    "nan_to_zero": Case(
        hide(STORED), where(call("ne", WEIGHT, WEIGHT), 0, WEIGHT),
        operands=stored(with_empty_rows)),
    "nan_query": replace(causal, alter=nan_query),
    # Biases and other score steps
    "softcap": Case(hide(CAUSAL, scores=SOFTCAP)),
    "clamp": replace(short, score=call("minimum", call("maximum", SCALED, -0.5), 0.5)),
    "alibi": replace(
        short, score=hide(CAUSAL, scores=add(SCALED, cast(ALIBI, BF16))), batch=(1, 2),
        operands=lambda queries, keys: [torch.tensor([0.3, 0.01])]),
    "learned_bias": replace(
        short, score=add(SCALED, load(0, F32, HEAD, QUERY, KEY)), batch=(2, 2), wanted=(0,),
        operands=lambda queries, keys: [torch.randn(2, keys, queries).mT]),
    "learned_scale_and_key_bias": replace(
        short, score=add(mul(score(), load(0, F32)), load(1, F32, KEY)), wanted=(0, 1),
        operands=lambda queries, keys: [torch.tensor(0.3), torch.randn(keys)]),
    "relative_table": Case(
        hide(CAUSAL, scores=add(SCALED, load(0, F32, call("abs", AGE)))), wanted=(0,),
        operands=lambda queries, keys: [torch.randn(keys)]),
    "t5_buckets": replace(
        short, score=add(SCALED, load(0, F32, t5_bucket(AGE), HEAD)), batch=(1, 2), wanted=(0,),
        operands=lambda queries, keys: [torch.randn(32, 2)]),
    "gathered_table": replace(
        short, score=add(SCALED, load(0, F32, load(1, I64, QUERY, KEY))), wanted=(0,),
        operands=lambda queries, keys: [torch.randn(9), torch.randint(9, (queries, keys))]),
    "float64_bias": replace(
        short, score=add(cast(SCALED, F64), load(0, F64, QUERY, KEY)), wanted=(0,),
        operands=lambda queries, keys: [torch.randn(queries, keys, dtype=F64)]),
    "float64_fill": Case(
        hide(STORED, torch.finfo(F64).min, cast(SCALED, F64)), operands=stored(with_empty_rows)),
    # Sinks and weights
    "sink": replace(short, score=hide(CAUSAL), batch=(1, 2), sink=True),
    "sink_empty_rows": Case(hide(STORED), operands=stored(with_empty_rows), sink=True),
    "sink_starved_rows": Case(hide(STORED, -1e9), operands=stored(with_empty_rows), sink=True),
    "gates": replace(
        short, weight=mul(mul(WEIGHT, load(0, F32, HEAD)), load(1, F32, QUERY)), batch=(1, 2),
        wanted=(0, 1), operands=lambda queries, keys: [torch.randn(2), torch.rand(queries)]),
    "dropout": replace(
        short, score=hide(CAUSAL), weight=dropped(0.3, 0), batch=(1, 2),
        operands=lambda queries, keys: [torch.randint(2**62, ())]),
    # Few queries
    "decoding": replace(decoding, dtype=F16),
    "decoding_starved": replace(
        decoding, score=add_fill(KEEP), batch=(2, 1), queries=3,
        operands=padding((0, 0), (0.7, 1))),
    "decoding_stored_with_sink": replace(
        decoding, score=hide(STORED), queries=2, operands=stored(lambda age: age < -90), sink=True),
    # LogSparse
    "logsparse": replace(long, score=hide(sparse_age())),
    "logsparse_both_ways": replace(long, score=hide(sparse_age(None, causal=False)), dtype=BF16),
    "logsparse_restart": Case(hide(sparse_age(restart=256)), queries=20, keys=530),
    "logsparse_decoding": replace(decoding, score=hide(sparse_age())),
    "logsparse_composed": replace(
        long, batch=(1, 2), k_batch=(1, 1), weight=dropped(0.2, 2), wanted=(1,),
        score=hide(both(sparse_age(), KEEP), -1e9, add(SCALED, load(1, F32, HEAD, KEY))),
        operands=lambda queries, keys: [
            *padding((0.1, 0.9))(queries, keys), torch.randn(2, keys), torch.randint(2**62, ())]),
    "logsparse_stored": replace(stored_sparse, operands=stored(powers_of_two)),
    "logsparse_irregular": replace(stored_sparse, operands=stored(irregular)),
    "logsparse_stale_hint": replace(stored_sparse, operands=stored(lambda age: age.abs() < 40)),
}
# fmt: on
