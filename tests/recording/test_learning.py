"""`fuse` gives up where it gains nothing, says so if that was attention, and tries again."""

import gc
import math
import types
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import _get_current_function_mode_stack as modes

import attn_rewrite
from attn_rewrite.recording import outcomes, places, rewriter
from tests.support import Fused, largest_allocation, leaf, peak, plain, qkv

N = 512


def is_deferred(x):
    return type(x) is not torch.Tensor


def test_a_place_whose_scores_are_always_read_runs_eagerly_and_is_reported():
    deferred = []

    def attention(q, k, v, reads):
        weights = (q @ k.mT).softmax(-1)
        deferred.append(is_deferred(weights))
        return weights @ v, weights.tolist()[0][0][0][0] if reads[0] else None

    fused, args, reads = Fused(attention), qkv(N, batch=(1, 1)), [True]
    for _ in range(4):
        fused(*args, reads)
    assert deferred == [True, True, False, False]
    assert [site.code for site in fused.sites] == [None, "weights-escape"]
    assert "tolist (test_learning.py:" in fused.sites[1].reason
    fused(*qkv(2 * N, batch=(1, 1)), [False])
    assert deferred[-1]  # a longer input is tried at once


def test_it_tries_again_after_a_rest():
    deferred, reads = [], iter([True] * 2 + [False] * 99)

    def attention(q, k, v):
        deferred.append(is_deferred(scores := q @ k.mT))
        return (scores.numpy() if next(reads) else None), scores.softmax(-1) @ v

    fused, args = Fused(attention), torch.randn(3, 1, N, 8)
    for _ in range(places.SHORTEST_REST + 6):
        fused(*args)
    assert deferred.count(False) == places.SHORTEST_REST
    assert deferred[-3:] == [True] * 3


def test_one_layers_hook_does_not_cost_the_others_their_saving():
    class Layer(nn.Module):
        is_hooked = False

        def forward(self, x):
            weights = (x @ x.mT).softmax(-1)
            self.was_deferred = is_deferred(weights)
            if self.is_hooked:
                weights.register_hook(lambda grad: None)
            return weights @ x

    model = nn.Sequential(Layer(), Layer())
    model[1].is_hooked, fused = True, Fused(model)
    for _ in range(4):
        fused(leaf(2, N, 8))
    assert [layer.was_deferred for layer in model] == [True, False]
    assert [(site.module, site.rewritten) for site in fused.sites] == [("0", True), ("1", False)]


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


UNRECORDED = {
    "noise": lambda s: s + torch.randn_like(s),
    "batch norm": lambda s: F.batch_norm(s, None, None, training=True),
    "a custom function": Doubled.apply,
    "out": lambda s: torch.mul(s.detach(), 2, out=torch.empty(0)),
}


@pytest.mark.parametrize("step", UNRECORDED.values(), ids=UNRECORDED)
def test_attention_that_runs_as_written_fails_strict_every_time(step):
    fused = Fused(lambda q, k, v: step(q @ k.mT).softmax(-1) @ v, strict=True)
    for _ in range(4):
        with pytest.raises(attn_rewrite.UnfusedError, match="needed whole"):
            fused(*qkv(N))
    assert [(site.code, site.shape) for site in fused.sites] == [("weights-escape", [2, 3, N, N])]


SCHEDULES = {
    "dropout": lambda s, x: F.dropout(s.softmax(-1), x),
    "in place": lambda s, x: s.div_(x).softmax(-1),
    "numpy": lambda s, x: (s * numpy.float32(x)).softmax(-1),
    "nan": lambda s, x: (s * x).masked_fill(s > 1e6, float("nan")).softmax(-1),
}


@pytest.mark.parametrize("weights", SCHEDULES.values(), ids=SCHEDULES)
def test_a_scheduled_number_costs_two_matches(weights):
    def attention(q, k, v, x):
        torch.manual_seed(1)
        return weights(q @ k.mT, x) @ v

    fused, args = Fused(attention, strict=True), qkv(N)
    results = [fused(*args, 0.5 - step / 50) for step in range(6)]
    assert [site.verified for site in fused.sites] == [True, True]
    torch.testing.assert_close(results[-1], Fused(attention)(*args, 0.4), rtol=1e-4, atol=1e-4)


def test_a_number_that_cannot_vary_ends_the_matching(monkeypatch):
    monkeypatch.setattr(rewriter, "MOST_VARIANTS", 2)
    fused = Fused(lambda q, k, v, fill: (q @ k.mT).clamp(min=fill).softmax(-1) @ v)
    for fill in range(1, 7):
        fused.matches_eager(*qkv(N), -fill / 2)
    assert [site.code for site in fused.sites] == [None, None, "keeps-changing"]


def test_a_new_length_runs_nothing_on_fake_tensors(monkeypatch):
    def attention(q, k, v, offsets):
        b, h, n, _ = q.shape
        shifted = F.pad(q @ offsets[..., : 2 * n - 1], (1, 0)).view(b, h, 2 * n, n)[:, :, 1:]
        scores = q @ k.mT + shifted.view(b, h, n, 2 * n - 1)[..., :n]
        return scores.softmax(-1) @ v

    outcomes._variants.cache_clear()  # other tests may have used up the variants of these calls
    fused, offsets = Fused(attention, strict=True), torch.randn(3, 8, 2 * N)
    for n in 300, 301, 303:
        fused.matches_eager(*qkv(n), offsets)
    matches = len(fused.sites)
    monkeypatch.setattr(outcomes, "_on_fakes", None)
    for n in 302, 317, 400:
        fused.matches_eager(*qkv(n), offsets)
    assert len(fused.sites) == matches <= 2


class Watchful(nn.Module):
    """Notes whether each call ran under the mode."""

    def __init__(self, body):
        super().__init__()
        self.body, self.was_watched = body, []

    def forward(self, *args):
        self.was_watched.append(bool(modes()))
        return self.body(*args)


def test_the_mode_is_on_only_where_it_has_found_something():
    attention, other = Watchful(lambda x: plain(x, x, x)), Watchful(torch.sin)
    model = attn_rewrite.fuse(nn.Sequential(attention, other))
    for n in 20, 20, 20, N, N, N, 20:
        model(torch.randn(2, n, 8))
    assert attention.was_watched == [True, True, False, True, True, True, False]
    assert other.was_watched == [True, True, False, True, True, False, False]


def test_attention_whose_length_its_arguments_do_not_tell_is_always_watched():
    class Graph:
        def __init__(self, n):
            self.x = torch.randn(2, n, 8)

    fused = Fused(lambda graph, time: plain(graph.x, graph.x, graph.x) + time)
    for n in 20, 20, 20, N:
        fused(Graph(n), torch.ones(1))
    assert [site.verified for site in fused.sites] == [True]


def test_attention_over_a_cache_that_the_module_keeps_is_always_watched():
    class Streams(nn.Module):
        cache = torch.zeros(2, 0, 8)

        def forward(self, x):
            self.cache = torch.cat([self.cache, x], 1)
            return plain(x, self.cache, self.cache)

    fused = Fused(Streams())
    for _ in range(7):
        fused(torch.randn(2, 140, 8))
    assert [site.verified for site in fused.sites] == [True]


@pytest.mark.parametrize(("strict", "idle", "calls"), [(False, 1, 2), (False, 4, 8), (True, 4, 5)])
def test_attention_that_begins_late_is_found(strict, idle, calls):
    steps = iter(range(calls))
    fused = Fused(lambda x: x if next(steps) < idle else plain(x, x, x), strict=strict)
    for _ in range(calls):
        fused(torch.randn(2, N, 8))
    assert [site.verified for site in fused.sites] == [True]


def test_a_classifiers_softmax_does_not_keep_the_mode_on():
    head = nn.Linear(8, 10)
    module = Watchful(lambda batch: head(batch.x).log_softmax(-1))
    attn_rewrite.fuse(module)
    for _ in range(3):
        module(types.SimpleNamespace(x=torch.randn(32, 8)))
    assert module.was_watched == [True, True, False]


def test_weights_that_are_logged_after_backward_stay_fused():
    def attention(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    fused = Fused(attention)
    for _ in range(4):
        out, weights = fused(*qkv(N))
        assert is_deferred(weights)
        out.sum().backward()
        weights.detach().numpy()


def test_a_layer_of_experts_runs_exactly_as_written():
    up, down = nn.Parameter(torch.randn(4, 16, N)), nn.Parameter(torch.randn(4, N, 16))

    def experts(x):
        torch.manual_seed(0)
        return F.dropout(F.gelu(x @ up), 0.1) @ down, F.gelu(x @ up) @ down

    fused, x = Fused(experts), torch.randn(4, 2 * N, 16)
    torch.testing.assert_close(fused(x), experts(x), rtol=0, atol=0)
    assert fused.sites == []


def test_a_variable_made_from_a_factory_learns():
    def perturbation():
        return torch.autograd.Variable(torch.zeros(3, N, N), requires_grad=True)

    x = attn_rewrite.fuse(perturbation)()
    x.sum().backward()
    assert x.grad.all()


def test_a_transform_over_stored_weights():
    def attention(q, k, v):
        out, pull_back = torch.func.vjp(lambda w: w @ v, (q @ k.mT).softmax(-1))
        return pull_back(out)[0].sum(-1)

    Fused(attention).matches_eager(*qkv(N))


def test_a_switch_from_pytorchs_kernel_to_hand_written_attention_is_seen():
    module = Watchful(lambda x: F.scaled_dot_product_attention(x, x, x))
    fused, x = Fused(module), torch.randn(2, 2, N, 8)
    for _ in range(3):
        fused(x)
    module.body = lambda x: plain(x, x, x)
    fused(x)
    assert [site.verified for site in fused.sites] == [True]


def recurrence(q, k, v):
    state, outputs = torch.zeros(16, 128, 128), []
    for t in range(12):
        state = 0.9 * state + k[t, :, :, None] * v[t, :, None, :]
        outputs.append(q[t, :, None] @ state)
    return torch.stack(outputs)


def sinkhorn(q, k, v):
    x = q.flatten(0, 1)[:, :8].repeat(3, 1)[None]
    kernel, u = (x @ x.mT / 8).exp(), torch.ones_like(x[..., :1])
    for _ in range(10):
        u = 1 / (kernel @ (1 / (kernel.mT @ u)))
    return u


def tiles(q, k, v):
    image = torch.zeros(3, N, N)
    for row in range(0, N, 16):
        image[:, row : row + 16, :128] += q[:3]
    return image


@pytest.mark.parametrize("loop", [recurrence, sinkhorn, tiles])
def test_a_loop_ends_up_with_no_mode_and_no_recording(loop):
    module = Watchful(loop)
    fused, args = Fused(module), torch.randn(3, 12, 16, 128).unbind()
    for _ in range(5):
        fused.matches_eager(*args)
    assert fused.call.was_watched[-1] == any(site.rewritten for site in fused.sites)
    assert peak(lambda: fused(*args)) <= 1.05 * peak(lambda: loop(*args))


def residual(q, k, v):
    scores = 0
    for _ in range(8):
        scores = q @ k.mT / 8 + scores
        q = F.layer_norm(scores.softmax(-1) @ v + q, (8,))
    return q


def dropped_and_read(q, k, v):
    weights = F.dropout((q @ k.mT).softmax(-1), 0.1)
    return weights @ v + weights.tolist()[0][0][0][0]


@pytest.mark.parametrize("function", [residual, dropped_and_read])
def test_once_warm_it_takes_no_more_memory_than_eager(function):
    fused, args = Fused(function), qkv(N, batch=(1, 1))
    for _ in range(3):
        fused(*args).sum().backward()
    ours, eager = (peak(lambda f=f: f(*args).sum().backward()) for f in (fused, function))
    assert ours <= 1.05 * eager


def test_a_recipe_does_not_grow_across_calls():
    class Accumulates(nn.Module):
        total = 0

        def forward(self, q, k, v):
            weights = (q @ k.mT).softmax(-1)
            self.total = self.total + weights.detach()
            return weights @ v

    model, args = Accumulates(), qkv(N)
    fused = Fused(model)
    for _ in range(6):
        fused.matches_eager(*args)
    assert not is_deferred(model.total)
    torch.testing.assert_close(model.total, fused.function.total)


def test_only_weights_outlive_the_call_as_deferred_tensors():
    def attention(q, k, v):
        future = torch.ones(N, N, dtype=torch.bool).triu(1)
        weights = (q @ k.mT).masked_fill(future, -math.inf).softmax(-1)
        return weights @ v, weights, future, k @ q.mT

    assert [*map(is_deferred, Fused(attention)(*qkv(N)))] == [False, True, False, False]


def test_the_first_call_leaves_no_tensor_behind():
    def attention(q, k, v):
        scores = (q @ k.mT).masked_fill(torch.ones(N, N, dtype=torch.bool).triu(1), -9)
        kept.append(weakref.ref(scores))
        return torch.cat([scores, scores], -1).softmax(-1)[..., :N] @ v

    kept, fused = [], Fused(attention, strict=True)
    gc.disable()
    try:
        fused(*qkv(N))
        assert kept[0]() is None
    finally:
        gc.enable()


def repeated_padding(q, k, v, padding, index, table):
    hidden = padding[:, None].expand(-1, N, -1).repeat(3, 1, 1).view(2, 3, N, N)
    return (q @ k.mT).masked_fill(hidden, -1e9).softmax(-1) @ v


def expanded_padding(q, k, v, padding, index, table):
    mask = padding[:, None, None].expand(2, 1, N, N).to(q.dtype)
    return (q @ k.mT + mask * -1e4).softmax(-1) @ v


def looked_up_flat(q, k, v, padding, index, table):
    bias = table[index.view(-1)].view(N, N, 3).permute(2, 0, 1).contiguous()
    return (q @ k.mT + bias).softmax(-1) @ v


def looked_up_by_head(q, k, v, padding, index, table):
    return (q @ k.mT + table.T[:, index]).softmax(-1) @ v


def shifted(q, k, v, padding, index, table):
    r = q @ v.mT
    r = torch.cat([torch.zeros_like(r[..., :1]), r], -1).view(2, 3, N + 1, N)[:, :, 1:]
    return (q @ k.mT + r).softmax(-1) @ v


def sigmoid_loss(q, k, v, padding, index, table):
    logits = q.flatten(0, 2)[: 2 * N] @ k.flatten(0, 2)[: 2 * N].T * table[0, 0]
    return -F.logsigmoid((2 * torch.eye(2 * N) - 1) * logits).sum() / N


def listed_einsum(q, k, v, padding, index, table):
    weights = torch.einsum("bhid,bhjd->bhij", [q, k]).softmax(-1)
    return torch.einsum("bhij,bhjd->bhid", [weights, v])


SAVINGS = [repeated_padding, expanded_padding, looked_up_flat, looked_up_by_head]


@pytest.mark.parametrize("function", [*SAVINGS, shifted, sigmoid_loss, listed_einsum])
def test_nothing_pairwise_is_stored(function):
    args = *qkv(N), torch.rand(2, N) < 0.2, torch.randint(50, (N, N)), leaf(50, 3)
    fused = Fused(function, strict=True).matches_eager(*args)
    assert {site.verified for site in fused.sites} == {True}
    assert largest_allocation(lambda: fused(*args).sum().backward()) < N * N * 4
