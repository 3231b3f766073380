"""Simplification keeps values, gradients are autograd's, and hidden means hidden."""

import math
import random

import pytest
import torch

from attn_rewrite.spec import expr
from attn_rewrite.spec.algebra import call, cast, const
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.derivative import gradients
from attn_rewrite.spec.expr import AGE, KEY, QUERY, TRUE, node
from attn_rewrite.spec.functions import FUNCTIONS, compute
from attn_rewrite.spec.visibility import HIDDEN, Visibility, at_most

POSITION = torch.arange(12, dtype=torch.int32)
LEAVES = {QUERY: POSITION[:, None], KEY: POSITION, AGE: POSITION[:, None] - POSITION}
S = expr.score()


def evaluate(root, values=LEAVES):
    if root in values:
        return values[root]
    if root.op == "const":
        return torch.tensor(root.value, dtype=root.dtype)
    return compute(root, [evaluate(arg, values) for arg in root.args])


def random_pair(rng, dtype, depth):
    """An expression, and its value computed with no simplification."""

    def apply(op, *kinds):
        exprs, values = zip(*(random_pair(rng, kind, depth - 1) for kind in kinds), strict=True)
        return call(op, *exprs), FUNCTIONS[op](*values)

    if depth <= 0 or rng.random() < 0.1:
        leaf = rng.choice([QUERY, KEY, const(rng.choice([0, 1, -1, 3]), torch.int32)])
        return cast(leaf, dtype), evaluate(leaf).to(dtype)
    other = rng.choice([torch.int64, torch.float32, torch.bool])
    if rng.random() < 0.15:
        inner, value = random_pair(rng, other, depth - 1)
        return cast(inner, dtype), value.to(dtype)
    if rng.random() < 0.15:
        return apply("where", torch.bool, dtype, dtype)
    if dtype != torch.bool:
        op = rng.choice(["add", "sub", "sub", "mul", "minimum", "neg", "abs"])
        return apply(op, *[dtype] * (1 if op in ("neg", "abs") else 2))
    if other != torch.bool:
        return apply(rng.choice(["eq", "ne", "lt", "le"]), other, other)
    op = rng.choice(["and", "or", "not", "eq"])
    return apply(op, *[dtype] * (1 if op == "not" else 2))


def test_simplification_keeps_values():
    rng = random.Random(0)
    for _ in range(3000):
        simplified, want = random_pair(rng, rng.choice([torch.bool, torch.int64, torch.float32]), 4)
        got = evaluate(simplified)
        assert got.dtype == want.dtype
        assert (got == want).all(), simplified


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_spellings_of_causality_converge(dtype):
    i, j = cast(QUERY, dtype), cast(KEY, dtype)
    keep = cast(call("le", j, i), torch.float32)
    scores = [
        call("where", call("lt", i, j), -math.inf, S),
        call("where", call("eq", keep, 0), -1e9, S),
        call("add", S, call("mul", call("sub", 1, keep), -1e9)),
        call("where", call("le", 0, call("sub", i, j)), S, -1e4),
    ]
    assert {Visibility.of(score) for score in scores} == {
        Visibility(call("le", 0, AGE), TRUE, TRUE, S)
    }


@pytest.mark.parametrize(
    ("scale", "fill", "product", "skips"),
    [
        (1.0, -1e9, 1e8, True),
        (1.0, -1e4, 1e8, False),  # a score could outweigh it
        (0.125, -65504.0, 65504.0, True),
        (1.0, -65504.0, 65504.0, False),
    ],
)
def test_an_added_fill_hides_only_what_no_score_can_lift(scale, fill, product, skips):
    score = call("add", call("mul", S, scale), call("where", call("lt", AGE, 0), fill, 0.0))
    hidden = evaluate(at_most(score, HIDDEN, product))
    assert hidden.any() == skips
    assert not (hidden & (evaluate(score, LEAVES | {S: torch.tensor(product)}) > HIDDEN)).any()


UNARY = [
    "neg",
    "abs",
    "exp",
    "log",
    "log2",
    "log1p",
    "sqrt",
    "tanh",
    "sigmoid",
    "erf",
    "sin",
    "cos",
]


@pytest.mark.parametrize(
    "op", [*UNARY, "add", "sub", "mul", "div", "mod", "pow", "minimum", "maximum"]
)
def test_gradients_are_autograds(op):
    leaves = [S, expr.load(0, torch.float32)][: 1 if op in UNARY else 2]
    values = {
        x: (torch.rand(50) + 0.5).index_fill(0, torch.tensor(0), 1).requires_grad_() for x in leaves
    }
    root, incoming = call(op, *leaves), torch.randn(50)
    want = torch.autograd.grad(evaluate(root, values), list(values.values()), incoming)
    known = values | {node("grad", torch.float32): incoming}
    torch.testing.assert_close(
        [evaluate(gradients(root, [0])[x], known) for x in leaves], list(want)
    )


def test_the_literal_is_the_whole_spec():
    score = call("where", expr.load(0, torch.bool, KEY), call("mul", S, 0.1), -math.inf)
    spec = Attention(score, expr.weight(), True, (64, 128), False, 65504.0)
    assert Attention.parse(spec.literal) == spec
