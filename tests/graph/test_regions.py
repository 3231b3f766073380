"""Attention that no kernel takes runs in blocks, and what stays quadratic is reported."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from attn_rewrite import UnfusedError
from attn_rewrite.kernels.chunked import narrowing, plan, run
from attn_rewrite.report.memory.measure import measure
from attn_rewrite.verify import check
from tests.support import Compiled, ages, assert_fused, largest_allocation, leaf, plain, qkv

N = 160


def shifted(q, k, v):
    n = q.shape[2]
    by_offset = F.pad(q @ torch.cat([k, v[:, :, 1:]], 2).mT, (1, 0))
    skewed = by_offset.view(2, 3, 2 * n, n)[:, :, 1:].view(2, 3, n, 2 * n - 1)[..., :n]
    return ((q @ k.mT + skewed) / 3).softmax(-1) @ v


def vectors_by_distance(q, k, v):
    table = k[0, 0, :9][ages(q.shape[2]).clamp(-4, 4) + 4]
    p = (q @ k.mT + torch.einsum("bhid,ijd->bhij", q, table)).softmax(-1)
    return p @ v + torch.einsum("bhij,ijd->bhid", p, table)


def top_keys(q, k, v):
    s = q @ k.mT
    return s.masked_fill(s < s.topk(5).values[..., -1:] - 1e-3, -math.inf).softmax(-1) @ v


def sparsemax(q, k, v):
    s = q @ k.mT
    ranked = s.sort(descending=True).values
    level = ((ranked.cumsum(-1) - 1) / torch.arange(1, s.shape[-1] + 1)).amax(-1, keepdim=True)
    return (s - level).relu() @ v


def writes_a_corner(q, k, v):
    s = q @ k.mT
    s[:, :, 1:, 1:] += v[:, :, None, 1:, 0]
    return s.softmax(-1) @ v


def divides_last(q, k, v):
    e = (q @ k.mT / 4).exp()
    return e @ v / e.sum(-1, keepdim=True)


ROW_WISE = {
    "shifted": shifted,
    "vectors": vectors_by_distance,
    "top": top_keys,
    "sparsemax": sparsemax,
    "corner": writes_a_corner,
    "divided last": divides_last,
    "sigmoid": lambda q, k, v: (q @ k.mT - 5).sigmoid() @ v,
    "over queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "distances": lambda q, k, v: (-torch.cdist(q, k)).softmax(-1) @ v,
    "additive": lambda q, k, v: (
        ((q[..., None, :] + k[:, :, None]).tanh() @ v[0, 0, 0]).softmax(-1) @ v
    ),
    "folded, then mixed": lambda q, k, v: torch.einsum(
        "bhij,hg,bgjd->bgid",
        (s := q @ k.mT).flatten(0, 2).softmax(1).view_as(s),
        k[0, :, 0, :3],
        v,
    ),
    "by length": lambda q, k, v: (q @ k.mT * k.shape[2] ** -0.5).relu().square() @ v,
}


@pytest.mark.parametrize("function", ROW_WISE.values(), ids=ROW_WISE)
def test_it_runs_in_blocks_at_any_length(function, monkeypatch):
    monkeypatch.setattr(plan, "SMALLEST", 2**15)
    compiled = Compiled(function, dynamic=True, strict=True)
    for n in (N, N + 13):
        compiled.matches_eager(*qkv(n))
    assert [(site.kernel, site.verified) for site in compiled.sites] == [("chunked", True)]
    args = qkv(512)
    ours, eager = (
        measure(lambda f=f: f(*args).sum().backward(), args[0].device)[0]
        for f in (compiled, function)
    )
    assert 4 * ours < eager


class ByOffset(nn.Module):
    """The table of positions depends on no input, and is twice as long as the keys."""

    def __init__(self, n):
        super().__init__()
        self.table = nn.Parameter(torch.randn(3, 2 * n, 8) / 8)

    def forward(self, q, k, v):
        n = q.shape[2]
        by_offset = (q @ self.table.mT).view(2, 3, 2 * n, n)[:, :, 1:].view(2, 3, n, 2 * n - 1)
        return (q @ k.mT + by_offset.index_select(3, torch.arange(n))).softmax(-1) @ v


def only_vectors_by_distance(q, k, v):
    table = v[0, 0, :9][ages(q.shape[2]).clamp(-4, 4) + 4]
    p = (q @ k.mT + torch.einsum("bhid,ijd->bhij", q, table)).softmax(-1)
    return torch.einsum("bhij,ijd->bhid", p, table)


@pytest.mark.parametrize("make", [ByOffset, lambda n: only_vectors_by_distance])
def test_what_is_looked_up_for_each_pair_is_not_stored(make):
    function, args = make(1024), qkv(1024)
    compiled = Compiled(function, strict=True).matches_eager(*args)
    assert [site.kernel for site in compiled.sites] == ["chunked"]
    assert largest_allocation(lambda: compiled(*args).sum().backward()) < 1024 * 1024 * 4


@pytest.mark.parametrize(
    ("shift", "start", "stride", "is_band"),
    [(1, 47, 1, True), (2, 94, 1, True), (1, 48, 2, True), (1, 20, 1, False)],
    ids=["by one", "by two", "every other", "wrapping"],
)
@pytest.mark.parametrize("budget", [1, 2**13])
def test_a_shifted_product_computes_only_its_band(
    shift, start, stride, is_band, budget, monkeypatch
):
    n, width, blocks = 48, 160, []

    def attention(q, k, v, table):
        flat = (q @ table.mT).flatten(-2)[..., start:][..., : n * (width - shift)]
        skewed = flat.unflatten(-1, (n, -1))
        return (q @ k.mT + skewed[..., : n * stride : stride]).softmax(-1) @ v

    def noting(cut, block, *args):
        products = (x for m, x in block.steps.items() if cut.steps[m].shape[-1] == width)
        blocks.append(len(next(products).box[-1]))
        return evaluate(cut, block, *args)

    evaluate = run.evaluate
    monkeypatch.setattr(run, "evaluate", noting)
    monkeypatch.setattr(plan, "CPU_BUDGET", budget)
    compiled = Compiled(attention, strict=True).matches_eager(
        *qkv(n, batch=(2,)), leaf(2, width, 8)
    )
    assert [(site.kernel, site.verified) for site in compiled.sites] == [("chunked", True)]
    assert (blocks[-1] < width) == is_band


SUMMARIES = {
    "received": lambda p: p.sum((1, 2)),
    "entropy": lambda p: (p * p.log()).mean(),
    "sharpest": lambda p: p.max(),
    "tied maxima": lambda p: p.clamp(max=0.02).amax(2),
    "first maximum": lambda p: p.max(2).values,
    "any": lambda p: (p > 0.3).any(2),
}


@pytest.mark.parametrize("summary", SUMMARIES.values(), ids=SUMMARIES)
def test_a_summary_over_the_queries_is_accumulated(summary, monkeypatch):
    def attention(q, k, v):
        p = (q @ k.mT / 3).softmax(-1)
        return p @ v, summary(p)

    monkeypatch.setattr(plan, "SMALLEST", 2**10)
    compiled = Compiled(attention, strict=True).matches_eager(*qkv(64, batch=(1, 2)))
    assert [site.kernel for site in compiled.sites] == ["cpu", "chunked"]


def test_tied_maxima_share_their_gradient_across_blocks(monkeypatch):
    monkeypatch.setattr(plan, "SMALLEST", 2**10)
    q, k = torch.ones(1, N, 2, requires_grad=True), torch.arange(2.0 * N).view(1, N, 2)
    for reduce in (lambda s: s.amax(), lambda s: s.min()):
        torch.compiler.reset()
        assert_fused(lambda q, k, f=reduce: f(q @ k.mT), q, k)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_dropout_is_the_same_in_a_kernel_in_blocks_and_in_backward(compiler):
    def attention(q, k, v):
        p = F.dropout((q @ k.mT).softmax(-1), 0.4)
        return p @ v, p.square() @ v

    (q, k, _), v = qkv(N), torch.eye(N).repeat(2, 3, 1, 1).requires_grad_()
    compiled = Compiled(attention, compiler=compiler, strict=True)
    (p, squares), cotangent = compiled(q, k, v), torch.randn_like(v)
    assert [site.kernel for site in compiled.sites] == ["cpu", "chunked"]
    assert 0.55 < (p != 0).float().mean() < 0.65
    torch.testing.assert_close(squares, p.square())
    torch.testing.assert_close(
        torch.autograd.grad(squares, v, cotangent)[0], squares.mT @ cotangent
    )


def writes_through_a_detached_view(q, k, v):
    p = (q @ k.mT).softmax(-1)
    p.detach()[1, 0] = 3
    return p @ v


def writes_through_a_column(q, k, v):
    p = (q @ k.mT).softmax(-1)
    p.detach()[..., 0].mul_(3)
    return p @ v


def adds_into_a_view(q, k, v):
    p = (q @ k.mT).softmax(-1).square()
    out = p @ v
    out.view(6, -1, 8).add_((p @ k).flatten(0, 1))
    return out[0]


@pytest.mark.parametrize(
    "function", [writes_through_a_detached_view, writes_through_a_column, adds_into_a_view]
)
def test_no_write_is_replaced_by_a_copy(function):
    assert Compiled(function).matches_eager(*(x.detach() for x in qkv(N))).sites


def gated(scores):
    return scores.sigmoid().cumsum(-1) / N


def mixes_heads_with_a_bias(q, k, v):
    mixed = F.linear((q @ k.mT).permute(0, 2, 3, 1), k[0, :, 0, :3], v[0, 0, 0, :3])
    return mixed.permute(0, 3, 1, 2).softmax(-1) @ v


def scattered_indices(q, k, v):
    """Indices that a slice separates put their dimensions in front."""
    table, by_age = k[:, :, :9, :2].transpose(1, 2), ages(N).clamp(-4, 4) + 4
    bias = table[:, by_age, :, by_age % 2].permute(2, 3, 0, 1)
    return gated(q @ k.mT + bias) @ v


STEPS = {
    "detach": lambda q, k, v: gated((s := q @ k.mT) * s.detach()) @ v,
    "every other key": lambda q, k, v: gated(q @ k.mT)[..., 1::2] @ v[:, :, 1::2],
    "padded with ones": lambda q, k, v: F.pad(gated(q @ k.mT)[..., 2:], (1, 1), value=1.0) @ v,
    "biased product": mixes_heads_with_a_bias,
    "scattered indices": scattered_indices,
}


@pytest.mark.parametrize("function", STEPS.values(), ids=STEPS)
def test_a_step_in_blocks_keeps_its_meaning(function, monkeypatch):
    monkeypatch.setattr(plan, "SMALLEST", 2**15)
    assert assert_fused(function, *qkv(N)).kernel == "chunked"


def test_what_a_region_detaches_gets_no_gradient():
    compiled, (q, k, v) = Compiled(lambda q, k, v: gated((q @ k.mT).detach()) @ v), qkv(N)
    compiled(q, k, v).sum().backward()
    assert [site.kernel for site in compiled.sites] == ["chunked"]
    assert q.grad is k.grad is None and v.grad.any()


def test_a_bias_is_added_once_however_the_sum_is_cut(monkeypatch):
    def attention(q, k, v):
        return torch.baddbmm(q[:, :1], (q @ k.mT).sigmoid(), v)

    monkeypatch.setattr(plan, "CPU_BUDGET", 2**9)
    assert assert_fused(attention, *qkv(N, batch=(1,))).kernel == "chunked"


def test_half_precision_sums_of_blocks_do_not_round(monkeypatch):
    monkeypatch.setattr(plan, "CPU_BUDGET", 2**10)
    compiled, q = (
        Compiled(lambda q: (q @ q.mT).sigmoid().sum(), strict=True),
        torch.zeros(1, 512, 8),
    )
    assert compiled(q.bfloat16()) == 512 * 512 / 2
    assert [site.kernel for site in compiled.sites] == ["chunked"]


def overwrites_its_queries(q, k, v):
    q = q * 2
    s = q @ k.mT
    q.add_(1)
    return gated(s) @ v + q


# The oldest Dynamo turns a hook into a custom function, which is a step like any other.
HOOKED = "not-row-wise" if torch.__version__ < "2.12" else "weights-escape"


def hooks_its_weights(q, k, v):
    p = gated(q @ k.mT)
    p.register_hook(lambda grad: grad * 2)
    return p @ v


@pytest.mark.parametrize(
    ("function", "trains", "code"),
    [
        (overwrites_its_queries, False, "input-overwritten"),
        (hooks_its_weights, True, HOOKED),
    ],
)
def test_a_region_that_would_miss_an_effect_is_declined(function, trains, code):
    args = (x.requires_grad_(trains) for x in qkv(N))
    assert [site.code for site in Compiled(function).matches_eager(*args).sites] == [code]


def test_a_kernel_is_kept_where_blocks_would_store_as_much():
    def attention(q, k, v, table):
        by_key = (k @ table.mT).gather(-1, (ages(N) + N).expand(2, 3, N, N))
        return (q @ k.mT + by_key.mT).softmax(-1) @ v

    (site,) = Compiled(attention).matches_eager(*qkv(N), leaf(2 * N, 8)).sites
    assert (site.kernel, site.code) == ("cpu", "stays-quadratic")


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert assert_fused(shifted, *qkv(N)).kernel == "chunked"


@pytest.mark.parametrize("n", [37, 1500], ids=["whole", "sampled"])
def test_verification_catches_a_wrong_narrowing(n, monkeypatch):
    monkeypatch.setitem(narrowing.RULES, "triangle", narrowing.RULES["map"])
    monkeypatch.setattr(plan, "KEPT", 0)
    compiled = Compiled(lambda q, k, v: (q @ k.mT).softmax(-1).square().tril() @ v)
    with pytest.warns(UserWarning, match="output differs"):
        compiled.matches_eager(*qkv(n, batch=(2,)))


LONG_REGIONS = {
    "layer norm": lambda q, k, v: F.layer_norm(q @ k.mT, k.shape[-2:-1]).softmax(-1) @ v,
    "folded heads": lambda q, k, v: (q @ k.mT).flatten(0, 2).sigmoid().view(2, 3, N, N) @ v,
    "over queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "received": lambda q, k, v: (q @ k.mT).softmax(-1).sum(-2),
    "entropy": lambda q, k, v: torch.special.entr((q @ k.mT).softmax(-1)).mean(),
}


@pytest.mark.parametrize("function", LONG_REGIONS.values(), ids=LONG_REGIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_region_that_is_too_long_to_replay_whole_is_verified(function, dtype, monkeypatch):
    monkeypatch.setattr(check, "BUDGET", 2**12)
    compiled = Compiled(function)
    compiled(*qkv(N, dtype=dtype))
    assert [(site.kernel, site.verified) for site in compiled.sites] == [("chunked", True)]


@pytest.mark.parametrize("name", ["received", "entropy"])
def test_verification_catches_a_wrong_sum_of_blocks(name, monkeypatch):
    monkeypatch.setattr(check, "BUDGET", 2**12)
    monkeypatch.setitem(run._COMBINE, "sum", torch.sub)
    monkeypatch.setitem(run._COMBINE, "mean", torch.sub)
    with pytest.warns(UserWarning, match="output differs"):
        Compiled(LONG_REGIONS[name]).matches_eager(*qkv(N))


def test_a_maximum_over_too_many_queries_says_that_it_is_not_verified(monkeypatch):
    monkeypatch.setattr(check, "BUDGET", 2**6)
    monkeypatch.setattr(plan, "SMALLEST", 2**10)
    (site,) = (
        Compiled(lambda q, k: (q @ k.mT).softmax(-1).amax(-2)).matches_eager(*qkv(N)[:2]).sites
    )
    assert (site.kernel, site.verified) == ("chunked", None)
    assert any("not verified" in finding for finding in site.findings)


def test_a_block_grows_in_proportion_to_the_length():
    def largest(n):
        torch.compiler.reset()
        compiled, args = Compiled(ROW_WISE["sigmoid"]), [x.detach() for x in qkv(n, batch=(2,))]
        compiled(*args)
        return largest_allocation(lambda: compiled(*args))

    assert largest(2048) == 2 * largest(1024)


def smoothed(x):
    return F.avg_pool2d(x, 3, 1, 1)


def test_a_site_that_stays_quadratic_says_so():
    def attention(q, k, v, table):
        return (q @ k.mT + smoothed(table[:, :, ages(N).abs()])).softmax(-1) @ v

    args = *qkv(N), leaf(2, 3, N)
    (site,) = Compiled(attention).matches_eager(*args).sites
    assert (site.rewritten, site.code) == (True, "stays-quadratic")
    assert site.rewritten_bytes > 2 * (2 * 3 * N * N * 4)
    assert "test_regions.py" in site.reason
    torch.compiler.reset()
    with pytest.raises(Exception, match=f"{UnfusedError.__name__}.*stays quadratic"):
        Compiled(attention, strict=True)(*args)


def test_attention_without_a_softmax_is_reported_by_its_shape():
    compiled = Compiled(lambda q, k, v: smoothed(q @ k.mT) @ v)
    (site,) = compiled.matches_eager(*qkv(N)).sites
    assert (site.code, site.file, site.shape) == ("not-row-wise", __file__, [2, 3, N, N])
    assert "avg_pool2d" in site.reason


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(300, 8)

    def forward(self, x, labels):
        return (x @ self.embedding.weight.T).logsumexp(-1)


NOT_ATTENTION = {
    "tied logits": (Head(), lambda: (leaf(2, 300, 8), None)),
    "logits from an argument": (
        lambda x, w: (x @ w).amax(-1),
        lambda: (leaf(2, 200, 8), leaf(8, 300)),
    ),
    "features by position": (
        lambda gate, shift, w: F.linear(gate * shift, w),
        lambda: (leaf(2, 200, 1), leaf(2, 1, 200), leaf(4, 200)),
    ),
}


@pytest.mark.parametrize(("function", "args"), NOT_ATTENTION.values(), ids=NOT_ATTENTION)
def test_other_large_tensors_are_not_reported(function, args):
    assert_fused(function, *args(), sites=0, strict=True)


def test_a_reason_names_the_attribute_and_the_users_line():
    class Keeps(nn.Module):
        def __init__(self):
            super().__init__()
            self.softmax = nn.Softmax(-1)

        def forward(self, x):
            self.attn = self.softmax(x @ x.mT)
            return self.attn @ x

    (site,) = Compiled(Keeps(), approximate="logsparse").matches_eager(leaf(2, 20, 8)).sites
    assert (site.file, site.reason) == (__file__, "the weights are kept in the attribute `attn`")


def test_a_failed_site_takes_those_that_share_its_weights_with_it(monkeypatch):
    monkeypatch.setitem(narrowing.RULES, "triangle", narrowing.RULES["map"])
    monkeypatch.setattr(plan, "KEPT", 0)

    def attention(q, k, v):
        p = (q @ k.mT).softmax(-1)
        return plain(q, k, v), p @ v, p.square().tril() @ v

    compiled = Compiled(attention)
    with pytest.warns(UserWarning):
        compiled.matches_eager(*qkv(batch=(1,)))
    assert [site.code for site in compiled.sites] == [None, "weights-escape", "mismatch"]


def test_a_threshold_taken_from_the_scores_meets_those_same_scores():
    def attention(q, k, v):
        scores = q @ k.mT / 7
        return scores.masked_fill(scores < scores.topk(2).values[..., -1:], -1e9).softmax(-1) @ v

    compiled = Compiled(attention, strict=True).matches_eager(*qkv(64, width=40))
    assert [site.kernel for site in compiled.sites] == ["chunked"]


def test_a_scatters_index_does_not_broadcast():
    def attention(q, k, v, index):
        return (q @ k.mT).scatter(-1, index, -1e9).softmax(-1) @ v

    index = torch.randint(1024, (1, 2, 1, 300))
    Compiled(attention, verify=False).matches_eager(*qkv(1024, batch=(1, 2)), index)
