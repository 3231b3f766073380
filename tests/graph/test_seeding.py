"""A checkpoint's two passes drop the same weights, however differently they are compiled."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import attn_rewrite
from attn_rewrite import rewriting, trial
from attn_rewrite.rewriting import UnfusedWarning
from tests.support import Compiled, leaf, qkv

COMPILERS = pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])


def attention(q, k, v):
    return F.dropout((q @ k.mT / 3).softmax(-1), 0.3) @ v


def assert_backward_shares_the_mask(out, v):
    """`out` is linear in v, so this holds whatever the mask is."""
    out.backward(out.detach())
    torch.testing.assert_close((v.grad * v).sum(), out.square().sum(), rtol=1e-4, atol=0)


def assert_same_mask(compiled, q, k, v):
    """The first pass has no gradients and the second has. Returns the sites' outcomes."""
    results = []

    def noting(*inputs):
        results.append(compiled(*inputs))
        return results[-1].clone()

    out = checkpoint(noting, q, k, v, use_reentrant=True)
    assert_backward_shares_the_mask(out, v)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(out, compiled(q, k, v))
    return [site.code or "fused" for site in compiled.sites]


@COMPILERS
def test_a_site_that_gains_nothing_with_gradients(compiler):
    def between_other_dropouts(q, k, v):
        return F.dropout(attention(F.dropout(q.tanh().sum(1), 0.2)[:, None], k, v), 0.2)

    compiled = Compiled(between_other_dropouts, compiler=compiler)
    assert assert_same_mask(compiled, *qkv(8, 1024, (2, 1), 64)) == ["fused", "no-gain"]


@COMPILERS
@pytest.mark.parametrize("inplace", [False, True])
def test_a_hook_that_exists_only_with_gradients(compiler, inplace):
    def hooked(q, k, v):
        weights = (q @ k.mT / 3).softmax(-1)
        if weights.requires_grad:
            weights.register_hook(lambda grad: grad * 2)
        return F.dropout(weights.clone(), 0.3, inplace=inplace) @ v

    first, second, *_ = assert_same_mask(Compiled(hooked, compiler=compiler), *qkv())
    assert first == "fused" != second


def cut(x, here):
    if here and x.requires_grad:
        torch._dynamo.graph_break()
    return x


@pytest.mark.parametrize("weigh", [lambda x: x.softmax(-1), torch.relu], ids=["softmax", "relu"])
@pytest.mark.parametrize(
    ("breaks", "compiler"),
    [
        *((breaks, "aot_eager") for breaks in ("0", "1", "2", "02", "12")),
        ("1", "inductor"),
        *(pytest.param(x, "inductor", marks=pytest.mark.slow) for x in ("0", "2", "02", "12")),
    ],
)
def test_graph_breaks_that_only_one_pass_has(weigh, breaks, compiler):
    def broken(q, k, v):
        scores = cut(q @ k.mT / 3, "0" in breaks)
        weights = cut(weigh(scores), "1" in breaks)
        return cut(F.dropout(weights, 0.3), "2" in breaks) @ v

    assert_same_mask(Compiled(broken, compiler=compiler, dynamic=breaks == "1"), *qkv(37, 50))


@pytest.mark.parametrize("breaks", ["1", "2", "12"])
def test_breaks_around_the_dropout_of_a_region_with_folded_heads(breaks):
    def broken(q, k, v):
        weights = cut(torch.bmm(q, k.mT).sigmoid(), "1" in breaks)
        return torch.bmm(cut(F.dropout(weights, 0.3), "2" in breaks), v)

    assert assert_same_mask(Compiled(broken), *qkv(256, batch=(2,)))[0] == "fused"


@COMPILERS
@pytest.mark.parametrize(
    ("module", "step", "code"),
    [(trial, "check", "kernel-failed"), (rewriting, "cover", "trace-failed")],
)
def test_a_fault_of_ours_in_one_pass(monkeypatch, compiler, module, step, code):
    working, calls = getattr(module, step), []

    def failing_later(*args):
        calls.append(args)
        if len(calls) > 1:
            raise RuntimeError("planted")
        return working(*args)

    monkeypatch.setattr(module, step, failing_later)
    with pytest.warns(UnfusedWarning, match="planted"):
        assert assert_same_mask(Compiled(attention, compiler=compiler), *qkv()) == ["fused", code]


@COMPILERS
def test_a_declined_site_in_a_checkpoint_within_the_graph(compiler):
    def checkpointed(*inputs):
        return checkpoint(attention, *inputs, use_reentrant=False)

    compiled = Compiled(checkpointed, compiler=compiler, fullgraph=True)
    q, k, v = qkv(8, 1024, (2, 1), 64)
    assert_backward_shares_the_mask(compiled(q, k, v), v)
    assert [site.code for site in compiled.sites] == ["no-gain"]


class Attention(nn.Module):
    def forward(self, x):
        return attention(x, x, x)


def identity_attention(x):
    return (x @ x.mT).softmax(-1) @ x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + F.dropout(F.linear(x, x[0, 0, :8])),
        lambda x: F.dropout(x[0, 0]),
        lambda x: F.conv2d(F.dropout(x), x[..., :3, :3]),
        lambda x: F.dropout(identity_attention(x)),
        lambda x: F.dropout(F.linear(x, x[0, 0, :4]).softmax(-1)),
        nn.Sequential(Attention()),
    ],
    ids=["residual", "matrix", "image", "output", "router", "excluded"],
)
def test_other_dropouts_keep_eagers_stream(function):
    x, results = leaf(2, 3, 37, 8), []
    for call in function, Compiled(function, exclude=["0"]):
        torch.manual_seed(1)
        results.append(call(x))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_rewrite_returns_the_given_graph_if_nothing_is_fused():
    inputs = qkv(8, 1024, (2, 1), 64)
    graph = torch.fx.symbolic_trace(attention)
    rewritten, report = attn_rewrite.rewrite(graph, inputs)
    assert rewritten is graph and [site.code for site in report.sites] == ["no-gain"]
