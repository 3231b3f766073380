"""flash_attention and logsparse_attention."""

import math

import pytest
import torch
import torch.nn.functional as F

from attn_rewrite import flash_attention, logsparse_attention
from tests.support import ages, assert_close, leaf, qkv

N, KEYS = 45, 70
AGE = ages(N, KEYS) + KEYS - N


def assert_matches(got, want, sources):
    assert_close(got, want, 1e-5)
    cotangent = torch.randn_like(want)
    for a, b in zip(
        *(torch.autograd.grad(y, sources, cotangent) for y in (got, want)), strict=True
    ):
        assert_close(a, b, 1e-4)


@pytest.fixture(params=["auto", "tiled", "triton"])
def kernel(request):
    if request.param == "triton":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("CPU tensors need the interpreter")
    return request.param


def test_masks_bias_and_grouped_heads(kernel):
    q, k, v, bias = leaf(2, 4, N, 8), leaf(2, 2, KEYS, 8), leaf(2, 2, KEYS, 5), leaf(4, N, KEYS)
    mask = (torch.arange(KEYS) >= torch.tensor([[0], [40]]))[:, None, None]  # leaves rows empty
    got = flash_attention(
        q, k, v, mask=mask, bias=bias, causal=True, window=9, scale=0.2, kernel=kernel
    )
    additive = bias.masked_fill(~(mask & (AGE >= 0) & (AGE <= 9)), -math.inf)
    want = F.scaled_dot_product_attention(q, k, v, additive, scale=0.2, enable_gqa=True)
    assert_matches(got, want, (q, k, v, bias))


def test_softcap_without_batch_axes(kernel):
    q, k, v = qkv(N, batch=())
    want = (2 * torch.tanh(q @ k.mT / math.sqrt(8) / 2)).softmax(-1) @ v
    assert_matches(
        flash_attention(q, k, v, softcap=2, window=2**63 - 1, kernel=kernel), want, (q, k, v)
    )


@pytest.mark.parametrize(("causal", "window", "restart"), [(True, None, None), (False, 2, 20)])
def test_logsparse(kernel, causal, window, restart):
    q, k, v = qkv(N, KEYS, batch=(2,))
    distance = AGE.abs() % (restart or 1000)
    visible = (distance <= (window or 6)) | torch.isin(distance, 2 ** torch.arange(7))
    want = F.scaled_dot_product_attention(q, k, v, visible & (AGE >= 0) if causal else visible)
    got = logsparse_attention(q, k, v, causal=causal, window=window, restart=restart, kernel=kernel)
    assert_matches(got, want, (q, k, v))


def test_inside_torch_compile():
    def attend(q, k, v):
        return flash_attention(q, k, v, causal=True, window=5)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for n in (20, 33):
        args = qkv(n)
        assert_matches(compiled(*args), attend(*args), args)


@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 5, 2), (5, 0, 2), (5, 5, 0)])
def test_empty_inputs(queries, keys, batch):
    q, k, v = leaf(batch, queries, 8), leaf(batch, keys, 8), leaf(batch, keys, 8)
    out = flash_attention(q, k, v)
    torch.testing.assert_close(out, (q @ k.mT).softmax(-1) @ v)
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), (q, k, v)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.ones(2, 3, 37, 4)}, "q's width"),
        ({"k": torch.ones(2, 2, 37, 8)}, "must divide"),
        ({"v": torch.ones(2, 3, 37, 8).half()}, "share a float dtype"),
        ({"mask": torch.ones(37, 37)}, "additive mask as bias"),
        ({"bias": torch.ones(2, 37)}, "does not broadcast"),
        ({"dropout_p": 1.5}, "between 0 and 1"),
        ({"window": -1}, "negative"),
        ({"kernel": "flash"}, "must be one of"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        flash_attention(**dict(zip("qkv", qkv(), strict=True)) | change)


def test_derivatives_that_it_lacks_are_errors():
    q, k, v = qkv()
    (dq,) = torch.autograd.grad(flash_attention(q, k, v).square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        dq.square().sum().backward()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(flash_attention, (q, k, v), (q, k, v))
