"""Each spelling is fused and right; each near miss is declined, for its reason, and right."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import attn_rewrite
from tests.support import (
    Compiled,
    ages,
    assert_declined,
    assert_fused,
    largest_allocation,
    leaf,
    plain,
    qkv,
)

N = 37
INF = math.inf


def future(n=N):
    return torch.ones(n, n, dtype=torch.bool).triu(1)


def left_padded():
    hidden = future().repeat(2, 1, 1, 1)
    hidden[1, ..., :5] = True  # so the first five rows of sample 1 see nothing
    return hidden


def with_scores(step):
    return lambda q, k, v, *rest: step(q @ k.mT / 3, *rest).softmax(-1) @ v


def with_weights(step):
    return lambda q, k, v, *rest: step((q @ k.mT / 3).softmax(-1), *rest) @ v


@pytest.mark.parametrize("fill", [-INF, -1e9, -1e4, -2.0, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("added", [False, True])
def test_rows_with_every_key_hidden_keep_eagers_answer(fill, added):
    def hide(s, hidden):
        return s + torch.where(hidden, fill, 0.0) if added else s.masked_fill(hidden, fill)

    # Adding -1e4 in float32 keeps three decimals of a score, on either side.
    tolerance = 2e-3 if added and fill == -1e4 else None
    assert_fused(with_scores(hide), *qkv(), left_padded(), tolerance=tolerance)


@pytest.mark.parametrize("n", [3, N])
def test_nan_query_gives_a_nan_row(n):
    q, k, v = (x.detach() for x in qkv(n))
    q[0, 1, 2] = math.nan
    assert_fused(plain, q, k, v)


def test_overwriting_erases_a_nan_key():
    q, k, v = (x.detach() for x in qkv())
    k[..., -3:, :] = math.nan
    step = with_scores(lambda s, hidden: s.masked_fill(hidden, -INF))
    assert_fused(step, q, k, v.requires_grad_(), torch.arange(N) >= N - 3)


def test_zeroing_the_weights_clears_empty_rows():
    def attention(q, k, v, hidden):
        return (q @ k.mT).masked_fill(hidden, -INF).softmax(-1).masked_fill(hidden, 0) @ v

    assert_fused(attention, *qkv(), left_padded())


def test_exp_without_a_maximum_fails_as_eager_does():
    def attention(q, k, v, bias):
        e = (q @ k.mT + bias).exp()
        return e / e.sum(-1, keepdim=True) @ v

    bias = torch.zeros(N, 1)
    bias[3], bias[5] = 200, -200
    assert_fused(attention, *(x.detach() for x in qkv()), bias)


def test_exp_of_scores_less_their_logsumexp():
    def attention(q, k, v):
        s = q @ k.mT
        return (s - s.logsumexp(-1, keepdim=True)).exp() @ v

    assert_fused(attention, *qkv())


def test_softmax_in_place():
    def attention(q, k, v):
        s = q @ k.mT
        s -= s.amax(-1, keepdim=True)
        s.exp_()
        s /= s.sum(-1, keepdim=True)
        return s @ v

    assert_fused(attention, *(x.detach() for x in qkv()))


@pytest.mark.parametrize("batch", [(), (5,), (2, 1, 3, 2)])
def test_any_number_of_batch_axes(batch):
    assert_fused(plain, *qkv(batch=batch))


def test_a_mask_that_adds_an_axis_is_kept_and_reported():
    step = with_scores(lambda s, hidden: s.masked_fill(hidden[:, None, None], -1e9))
    site = assert_fused(step, *qkv(), torch.rand(2, N, N) > 0.7)
    assert f"to [2, 2, 3, {N}, {N}]" in site.findings[0]


def test_a_fill_beyond_float16_is_reported():
    step = with_scores(lambda s, hidden: s + hidden.half() * -1e9)
    site = assert_fused(step, *qkv(dtype=torch.float16), future())
    assert any("overflows float16" in finding for finding in site.findings)


def test_keys_on_a_grid():
    def attention(q, k, v):
        s = torch.einsum("bchw,bcyx->bhwyx", q, k)
        return torch.einsum("bhwyx,bcyx->bchw", s.flatten(3).softmax(-1).view_as(s), v)

    assert_fused(attention, *(leaf(2, 4, 5, 6) for _ in "qkv"))


def test_grouped_einsum_shares_keys():
    def attention(q, k, v):
        weights = torch.einsum("bhgqd,bhkd->bhgqk", q, k).softmax(-1)
        return torch.einsum("bhgqk,bhkd->bhgqd", weights, v)

    site = assert_fused(attention, leaf(2, 2, 3, N, 8), leaf(2, 2, N, 8), leaf(2, 2, N, 8))
    assert "shared keys" in site.recognised


def test_repeated_heads_are_read_in_place():
    def attention(q, k, v):
        return plain(q, *(x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v)))

    site = assert_fused(attention, leaf(2, 6, N, 8), leaf(2, 2, N, 8), leaf(2, 2, N, 8))
    assert "shared keys" in site.recognised


def test_one_softmax_over_two_sets_of_values():
    def attention(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights @ k

    assert_fused(attention, *qkv(), sites=2)


def test_float32_scores_with_bfloat16_values():
    def attention(q, k, v):
        return (q.float() @ k.float().mT).softmax(-1).to(v.dtype) @ v

    assert_fused(attention, *qkv(dtype=torch.bfloat16))


def test_a_narrowing_cast_is_part_of_the_result():
    def attention(q, k, v):
        slope = (torch.arange(N) * 7.3).bfloat16()
        return (q @ k.mT + (ages(N) * 7.3).bfloat16() + slope).softmax(-1) @ v

    assert_fused(attention, *qkv())


def test_a_bias_made_without_gradients_gets_none():
    def biased(s, table):
        with torch.no_grad():
            bias = table[ages(N).abs()] * 2
        return s + bias + table[0]

    assert_fused(with_scores(biased), *qkv(), leaf(N))


def test_a_mask_written_through_a_view():
    def hide(s, hidden):
        mask = hidden.clone()
        mask[:, :2] = False
        return s.masked_fill(mask, -INF)

    assert_fused(with_scores(hide), *qkv(), future())


def test_a_bias_changed_in_place_on_the_way_in():
    assert_fused(with_scores(lambda s, bias: s + bias.mul_(2)), *qkv(), torch.randn(N, N))


def test_the_result_and_the_bias_may_be_overwritten_before_backward():
    def attention(q, k, v, bias):
        out = (q @ k.mT + bias).softmax(-1) @ v
        bias.zero_()
        return out.unsqueeze_(0).mul_(2)

    assert_fused(attention, *qkv(), torch.randn(N, N))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_the_caller_may_overwrite_the_result(compiler):
    args, compiled = qkv(), Compiled(plain, compiler=compiler)
    grads = [torch.autograd.grad(f(*args).mul_(2).sum(), args) for f in (compiled, plain)]
    torch.testing.assert_close(*grads)
    assert compiled.sites[0].verified


@pytest.mark.parametrize(("step", "recognised"), [(1, "causal, 50% dense"), (2, None)])
def test_a_mask_filled_in_a_loop_is_folded(step, recognised):
    def hide(s):
        mask = torch.ones(101, 101, dtype=torch.bool)
        for i in range(101):
            mask[i, : i + 1 : step] = False
        return s.masked_fill(mask[None, None].expand_as(s), -1e9)

    site = assert_fused(with_scores(hide), *qkv(101))
    assert site.kernel == "cpu"
    assert recognised in (None, site.recognised[-1])


def test_a_random_mask_filled_in_a_loop_is_drawn_on_every_call():
    def hide(s):
        mask = torch.rand(N, N) < 0.5
        for i in range(8):
            mask[i, i] = False
        return s.masked_fill(mask, -1e9)

    compiled = torch.compile(
        with_scores(hide), backend="attn_rewrite", options={"compiler": "aot_eager", "strict": True}
    )
    args = qkv()
    assert not torch.equal(compiled(*args), compiled(*args))


def fills_by_index(q, k, v, hidden):
    s = q @ k.mT
    s[:, :, hidden] = -INF
    return s.softmax(-1) @ v


def fills_through_a_reshape(q, k, v, hidden):
    s = q @ k.mT
    s.view(6, N, N).masked_fill_(hidden, -INF)
    return s.softmax(-1) @ v


def fills_through_a_reshape_then_softmax_by_hand(q, k, v, hidden):
    s = q @ k.mT
    s.view(6, N, N).masked_fill_(hidden, -INF)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True) @ v


def expands_the_maximum(q, k, v, hidden):
    s = q @ k.mT
    return F.softmin(-s, -1) @ v + (s - s.max(-1, keepdim=True)[0].expand_as(s)).softmax(-1) @ v


def bounds_infinities(q, k, v, hidden):
    s = (q @ k.mT).masked_fill(hidden, -INF)
    return s.masked_fill(s.isinf(), -3).softmax(-1) @ v


@pytest.mark.parametrize(
    ("function", "sites"),
    [
        (fills_by_index, 1),
        (fills_through_a_reshape, 1),
        (fills_through_a_reshape_then_softmax_by_hand, 1),
        (expands_the_maximum, 2),
        (bounds_infinities, 1),
    ],
)
def test_rarer_spellings(function, sites):
    assert_fused(function, *qkv(), future(), sites=sites)


def test_products_into_a_given_tensor():
    def attention(q, k, v):
        out, hidden = torch.zeros_like(v), torch.empty(N, N)
        torch.full((N, N), 0.5, out=hidden)
        for n in range(2):
            torch.bmm((q[n] @ k[n].mT * hidden).softmax(-1), v[n], out=out[n])
        return out

    assert_fused(attention, *(x.detach() for x in qkv()), sites=2)


def test_dropout_in_place():
    compiled = Compiled(with_weights(lambda p: F.dropout(p.clone(), 0.5, inplace=True)))
    q, k, v = qkv()
    assert 0.9 < compiled(q, k, torch.ones_like(v)).mean() < 1.1
    assert [(site.verified, site.recognised[-1]) for site in compiled.sites] == [(True, "dropout")]


def test_gradients_through_complex_rotations():
    def attention(q, k, v):
        q, k = (torch.view_as_complex(x.unflatten(-1, (4, 2))) * 1j for x in (q, k))
        return plain(*(torch.view_as_real(x).flatten(-2) for x in (q, k)), v.detach()).add_(1)

    assert_fused(attention, *qkv())


def test_detached_scores_leave_no_gradient():
    compiled, (q, k, v) = Compiled(with_scores(torch.detach)), qkv()
    compiled(q, k, v).sum().backward()
    assert (compiled.sites[0].verified, q.grad, k.grad) == (True, None, None)


def test_a_sum_taken_without_gradients_is_no_softmax():
    def attention(q, k, v):
        e = (q @ k.mT / 3).exp()
        with torch.no_grad():
            total = e.sum(-1, keepdim=True)
        return e / total @ v

    assert_fused(attention, *qkv(), sites=0, verify=False)


def test_an_opaque_call_that_returns_nothing_may_have_written():
    def fill(x):  # as a Triton kernel does, behind the version counter's back
        x.data.copy_(ages(N))

    torch.compiler.allow_in_graph(fill)

    def biased(s):
        bias = torch.zeros(N, N)
        fill(bias)
        return s + bias

    def pass_alone(graph, inputs):
        graph, report = attn_rewrite.rewrite(graph, inputs)
        assert report.sites[0].verified
        return graph

    function, args = with_scores(biased), qkv()
    torch.testing.assert_close(torch.compile(function, backend=pass_alone)(*args), function(*args))


def overwrites_the_keys(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    k.mul_(2)
    return weights @ v


def breaks_midway(q, k, v):
    scores = q @ k.mT
    torch._dynamo.graph_break()
    return scores.softmax(-1) @ v


NEAR_MISSES = {
    "both axes": (with_weights(lambda p: p.cumsum(-2)), "not-row-wise"),
    "an unknown step": (with_scores(lambda s: F.avg_pool2d(s, 3, 1, 1)), "not-row-wise"),
    "overwritten keys": (overwrites_the_keys, "input-overwritten"),
    "graph break": (breaks_midway, "graph-break"),
    "vmap": (torch.vmap(plain), "inside-transform"),
}


@pytest.mark.parametrize(("function", "code"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_miss(function, code):
    q, k, v = qkv()
    assert_declined(function, q.detach(), k.detach(), v, code=code)


SUMS = {
    "two products": lambda q, k, v: (q @ k.mT / 3 - v @ q[:1].mT / 5).softmax(-1) @ v,
    "multiplied and summed": lambda q, k, v: (
        (q[..., None, :] * k[:, :, None]).sum(-1).softmax(-1)[..., None] * v[:, :, None]
    ).sum(3),
    "one map for all heads": lambda q, k, v: plain(q[:, :1], k[:, :1], v),
}


@pytest.mark.parametrize("function", SUMS.values(), ids=SUMS)
def test_products_that_one_kernel_takes(function):
    site = assert_fused(function, *qkv(), kernel="tiled")
    assert (site.kernel, site.findings) == ("tiled", [])


def test_scores_carried_from_layer_to_layer():
    def attention(q, k, v):
        first = q @ k.mT / 3
        x = first.softmax(-1) @ v
        return (x @ k.mT / 3 + first).softmax(-1) @ x

    compiled = Compiled(attention, kernel="tiled").matches_eager(*qkv())
    assert [(x.kernel, "2 products" in x.recognised) for x in compiled.sites] == [
        ("tiled", False),
        ("tiled", True),
    ]


def test_products_that_are_bent_apart_are_not_summed():
    def attention(q, k, v):
        return ((q @ k.mT).tanh() + v @ q.mT).softmax(-1) @ v

    assert assert_fused(attention, *qkv()).kernel == "chunked"


def test_a_map_shared_by_many_values_is_computed_once():
    q, k, v = leaf(1, 1, 256, 64), leaf(1, 1, 256, 64), leaf(8, 8, 256, 4)
    compiled = Compiled(plain).matches_eager(q, k, v)
    assert largest_allocation(lambda: compiled(q, k, v).sum().backward()) < 64 * q.nbytes / 4


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(nn.Linear(8, 5), nn.Softmax(-1)),
        lambda x: (x @ x.new_ones(8, 5)).softmax(-1),
        lambda x: x.softmax(-1) * x,
    ],
    ids=["classifier", "matmul classifier", "gate"],
)
def test_other_softmaxes_are_not_reported(model):
    assert_fused(model, leaf(2, 6, 8), sites=0, strict=True)


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x, **masks):
        return self.attention(x, x, x, **masks)[0]


def test_multihead_attention_with_its_weights_unused():
    attend = Attend()
    padding = torch.arange(N) >= torch.tensor([[N], [9]])
    site = assert_fused(
        lambda x: attend(x, key_padding_mask=padding, attn_mask=future()), leaf(2, N, 16)
    )
    assert site.module == "attention"


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", [(), ("padding",), ("causal",), ("padding", "causal")])
@torch.no_grad()
def test_encoder_layer_fast_path(norm_first, masks):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(
        16, 2, 32, 0.1, activation, batch_first=True, norm_first=norm_first
    )
    causal = future() if "causal" in masks else None
    padding = torch.arange(N) >= torch.tensor([[N], [9]]) if "padding" in masks else None
    assert_fused(layer.eval(), torch.randn(2, N, 16), causal, padding)


def sdpa(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask)


@pytest.mark.parametrize(
    "args",
    [
        lambda: (*qkv()[:2], leaf(2, 3, N, 5), ~left_padded()),
        lambda: (*qkv(), leaf(1, 3, N, N)),
        lambda: qkv(batch=(2, 2, 2)),
    ],
    ids=["value width and empty rows", "learned bias", "five axes"],
)
def test_sdpa_on_its_math_path(args):
    assert_fused(sdpa, *args())


def test_sdpa_on_its_math_path_multiplies_in_float32():
    q, k, v = (x.detach() for x in qkv(dtype=torch.float16))
    assert_fused(sdpa, q * 200, k * 200, v[..., :4])


def test_sdpa_on_its_math_path_casts_its_mask_under_autocast():
    q, k, v = qkv()
    with torch.autocast("cpu", torch.bfloat16):
        assert_fused(sdpa, q, k, v[..., :4].detach(), torch.randn(N, N) + 300)


def test_sdpa_that_already_fuses_is_left_alone():
    assert_fused(sdpa, *qkv(), ~future(), sites=0)
