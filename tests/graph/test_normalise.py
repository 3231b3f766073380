"""Verification starts from the normalised graph, so that graph is checked against the original."""

import pytest
import torch
import torch.nn.functional as F

from attn_rewrite.graph.normalise import unfuse
from attn_rewrite.graph.normalise.pipeline import normalise
from tests.graph.programs import generate
from tests.support import Compiled, assert_close, qkv, run


def normalised(graph, inputs):
    return normalise(graph, inputs)[0]


def assert_same(function, args):
    got = run(torch.compile(function, backend=normalised, fullgraph=True), function, args)
    for ours, theirs in zip(got, run(function, function, args), strict=True):
        for a, b in zip(ours, theirs, strict=True):
            assert_close(a, b, 1e-5)


def test_generated_programs_with_writes():
    programs = (generate(seed, [torch.float32]) for seed in range(2000, 2100))
    chosen = [x for x in programs if "clone()" in x.source and "register_hook" not in x.source]
    assert len(chosen) > 12
    for program in chosen[:12]:
        torch.compiler.reset()
        assert_same(program.function, program.args)


def writes_through_views(q, k, v):
    s = q @ k.mT
    first, folded = s[0], s.view(6, 37, 37).mT
    folded[1:, ::2].mul_(2)
    before = first.sum()
    s.narrow(-1, -3, 2).add_(before / 1000)
    s[..., -1] = v[..., 0]
    return s.softmax(-1) @ v, first


def fills_in_a_loop(q, k, v):
    band, scattered = torch.zeros(37, 37), torch.zeros(37, 37)
    for i in range(37):
        band[i, max(i - 3, 0) : i + 2] = 1.5
        scattered[i, i * i % 37] = i
    return (q @ k.mT + band + scattered).softmax(-1) @ v


@pytest.mark.parametrize("function", [writes_through_views, fills_in_a_loop])
def test_writes_and_folded_constants(function):
    assert_same(function, qkv())


def test_a_decomposition_that_differs_from_pytorchs_is_not_used(monkeypatch):
    right = unfuse.math_attention
    monkeypatch.setattr(unfuse, "math_attention", lambda *x, **y: right(*x, **y) * 1.01)
    unfuse._agrees.cache_clear()
    compiled = Compiled(lambda q, k, v: F.scaled_dot_product_attention(q, k, v[..., :4]))
    with pytest.warns(UserWarning, match="does not compute what PyTorch"):
        compiled.matches_eager(*qkv())
    unfuse._agrees.cache_clear()
