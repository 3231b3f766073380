"""`fuse`: as right as eager, wherever the model's modules are called."""

import copy
import gc
import pickle
import threading
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attn_rewrite
from tests.support import Fused, largest_allocation, leaf, plain, qkv

N = 512
SCORES = 2 * 3 * N * N * 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(24, 72)

    def attend(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 3, 8)).permute(2, 0, 3, 1, 4)
        return x + plain(q, k, v).transpose(1, 2).flatten(2)

    def forward(self, x):
        return self.attend(x)


class Scriptable(nn.Module):
    def forward(self, x):
        return (x @ x.transpose(1, 2) / 3).softmax(-1) @ x


def is_linear(work, scores=SCORES):
    work()
    return largest_allocation(work) < scores / 2


def assert_fused(function, *args, **options):
    fused = Fused(function, strict=True, **options).matches_eager(*args)
    assert {site.verified for site in fused.sites} == {True}
    assert is_linear(lambda: fused(*args))
    return fused


def branches(s):
    return s.masked_fill_(s.isnan(), 0) if (s > 0).any().item() else s


def writes_through_a_view(s):
    folded = s.view(6, N, N)
    folded[1:, 3:].mul_(0.5)
    s[..., 0] = 1
    return folded.view_as(s) + s


def overwrites_its_bias(s):
    bias = torch.linspace(0, 3, N)
    alias = bias.numpy()
    s = s + bias
    alias[:] = 0
    return s


def changes_modes(s):
    with torch.no_grad():
        shift = s * 0.5
    with torch.autocast("cpu", torch.bfloat16):
        return s + shift * 1


def builds_a_mask_from_the_scores(s):
    positions = torch.arange(N)
    return s + s.new_zeros(()).type_as(s) + (positions[:, None] < positions).expand_as(s) * -1e4


STEPS = [
    branches,
    writes_through_a_view,
    overwrites_its_bias,
    changes_modes,
    builds_a_mask_from_the_scores,
]


@pytest.mark.parametrize("step", STEPS)
def test_python_between_the_products(step):
    assert_fused(lambda q, k, v: step(q @ k.mT).softmax(-1) @ v, *qkv(N))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad


def reads_then_writes(s):
    half = s[:1]
    s.detach().numpy()
    half.mul_(3)
    return s


UNFOLLOWED = {
    "custom function": Reversed.apply,
    "random": lambda s: s + 0 * torch.rand_like(s),
    "read, then written through a view": reads_then_writes,
    "written without autograd": lambda s: (s.data.mul_(2), s)[1],
    "written through a detached view": lambda s: (s.detach()[1, 0].fill_(3), s)[1],
    "written at random through a view": lambda s: (s[0].bernoulli_(1.0), s)[1],
    "selected": lambda s: s * s[s > 0].mean(),
}


@pytest.mark.parametrize("step", UNFOLLOWED.values(), ids=UNFOLLOWED)
def test_what_it_cannot_follow_runs_as_written(step):
    Fused(lambda q, k, v: step(q @ k.mT / 3).softmax(-1) @ v).matches_eager(*qkv(N))


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert_fused(plain, *qkv(N))


def test_inference_mode():
    with torch.inference_mode():
        assert_fused(plain, *(torch.randn(2, 3, N, 8) for _ in "qkv"))


def test_other_draws_keep_their_order():
    def noisy(q, k, v):
        s = q @ k.mT + torch.randn(N)
        before = torch.rand(1)
        return s.softmax(-1) @ v + before, torch.rand(1)

    args, fused = qkv(N), Fused(noisy)
    results = [(torch.manual_seed(1), f(*args))[1] for f in (fused, noisy)]
    assert_close(*results)
    assert fused.sites[0].verified


def by_hook(out, weights):
    seen = []
    weights.register_hook(lambda grad: seen.append(grad) or grad * 2)
    out.square().sum().backward()
    return seen[0]


def by_retaining(out, weights):
    weights.retain_grad()
    out.square().sum().backward()
    return weights.grad


def by_asking(out, weights):
    return torch.autograd.grad(out.square().sum() + weights.square().sum(), weights)[0]


def by_naming(out, weights):
    out.square().sum().backward(inputs=[weights])
    return weights.grad


def by_node_hook(out, weights):
    seen = []
    weights.grad_fn.register_hook(lambda inputs, outputs: seen.extend((*inputs, *outputs)))
    out.square().sum().backward()
    return seen


@pytest.mark.parametrize("saliency", [by_hook, by_node_hook, by_retaining, by_asking, by_naming])
def test_the_gradient_of_the_weights(saliency):
    def attention(q, k, v):
        weights = (q @ k.mT / 3).softmax(-1)
        return (weights * 2).flatten(0, 1) @ v.flatten(0, 1), weights

    found, fused = [], Fused(attention)
    for f in (fused, attention):
        torch.manual_seed(0)
        args = qkv(N)
        found.append([saliency(*f(*args)), *(x.grad for x in args)])
    assert_close(*found, rtol=1e-3, atol=1e-4)
    assert fused.sites[0].verified


def test_a_second_derivative():
    def penalty(f):
        (grad,) = torch.autograd.grad(f(*args).square().sum(), args[0], create_graph=True)
        return torch.autograd.grad(grad.square().sum(), args)

    args = qkv(N)
    assert_close(penalty(Fused(plain)), penalty(plain), rtol=1e-3, atol=1e-3)


def test_transforms_run_as_written():
    args = qkv(600, batch=(2,))
    assert_close(torch.vmap(attn_rewrite.fuse(plain))(*args), plain(*args))


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(self.attend, x, use_reentrant=False)


class Reentrant(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=True)


@pytest.mark.parametrize("kind", [Checkpointed, Reentrant])
def test_a_backward_that_recomputes(kind):
    model, x = kind(), leaf(2, N, 24)
    model(x).square().sum().backward()
    want, x.grad = x.grad, None
    attn_rewrite.fuse(model, strict=True)(x).square().sum().backward()
    assert_close(x.grad, want, rtol=1e-3, atol=1e-4)
    assert is_linear(lambda: model(x).sum().backward())


def test_the_module_is_as_before_and_can_be_unfused():
    model, x, calls = Block(), torch.randn(2, N, 24), []
    model.register_forward_hook(lambda *_: calls.append(1))
    names, want = list(model.state_dict()), model(x)
    assert attn_rewrite.fuse(attn_rewrite.fuse(model)) is model
    assert (type(model), list(model.state_dict())) == (Block, names)
    assert is_linear(lambda: assert_close(model(x), want))
    assert len(calls) == 3
    assert attn_rewrite.unfuse(model) is model
    assert not is_linear(lambda: model(x))
    assert vars(model).keys() == vars(Block()).keys()
    assert attn_rewrite.unfuse(attn_rewrite.fuse(plain)) is plain


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_fused_and_its_own(copied):
    model, x = attn_rewrite.fuse(Block()), torch.randn(2, N, 24)
    want, twin = model(x), copied(model)
    nn.init.zeros_(model.qkv.weight)
    assert is_linear(lambda: assert_close(twin(x), want))
    assert not is_linear(lambda: attn_rewrite.unfuse(twin)(x))
    assert is_linear(lambda: model(x))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_other_models_are_left_alone_even_after_an_error(error):
    class Fails(nn.Module):
        def forward(self):
            raise error

    with pytest.raises(error):
        attn_rewrite.fuse(Fails())()
    assert not torch.overrides._get_current_function_mode_stack()
    q, k, _ = qkv(N)
    assert type(q @ k.mT) is torch.Tensor


def test_after_an_error_the_scores_are_not_computed():
    def fails(q, k):
        scores = q @ k.mT
        raise ValueError(scores.shape)

    def work():
        with pytest.raises(ValueError):
            attn_rewrite.fuse(fails)(*qkv(N)[:2])

    assert is_linear(work)


def test_a_users_mode_and_default_device_are_undisturbed():
    class Counts(torch.overrides.TorchFunctionMode):
        products = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.products += func is torch.Tensor.matmul
            return func(*args, **(kwargs or {}))

    fused, args = Fused(plain), qkv(N)
    with torch.device("cpu"), Counts() as counts:
        got = fused(*args)
    assert_close(got, plain(*args))
    assert (counts.products, fused.sites[0].verified) == (2, True)
    assert not torch.overrides._get_current_function_mode_stack()


def test_a_replica_runs_its_own_parameters():
    model, x = attn_rewrite.fuse(Block()), torch.randn(2, N, 24)
    replica, other = model._replicate_for_data_parallel(), Block()
    replica._modules["qkv"] = other.qkv
    want = other(x)
    assert is_linear(lambda: assert_close(replica(x), want))


def test_a_fused_model_is_freed_without_the_collector():
    model = attn_rewrite.fuse(Block())
    for _ in range(2):
        model(torch.randn(2, N, 24))
    gc.collect()
    gc.disable()
    try:
        model(x := torch.randn(2, N, 24))
        references = weakref.ref(model), weakref.ref(x)
        del model, x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_fused_model_can_be_scripted_traced_and_exported():
    model, x = attn_rewrite.fuse(nn.Sequential(Scriptable(), nn.ReLU())), torch.randn(2, N, 8)
    want = model(x)
    assert_close(torch.jit.script(model)(x), want)
    assert_close(torch.jit.trace(model, x)(x), want)
    assert_close(torch.export.export(model, (x,)).module()(x), want)
    assert_close(torch.fx.symbolic_trace(model)(x), want)
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), want)


def test_a_trace_neither_guards_on_its_sizes_nor_teaches_it_anything():
    fused, x = Fused(Scriptable()), torch.randn(2, N, 8)
    length = torch.export.Dim("length", min=4)
    program = torch.export.export(fused.call, (x,), dynamic_shapes=[{1: length}])
    assert_close(program.module()(x[:, :9]), fused.function(x[:, :9]))
    for _ in range(3):
        torch.export.export(fused.call, (x,))
        fused(x.to("meta"))
    assert [site.verified for site in fused.matches_eager(x).sites] == [True]


def test_a_wrapper_of_a_fused_function_is_kept():
    frozen = torch.no_grad()(attn_rewrite.fuse(plain))
    assert not attn_rewrite.fuse(frozen)(*qkv()).requires_grad
    assert attn_rewrite.unfuse(frozen) is frozen


def test_a_pickle_by_an_earlier_release_is_still_fused():
    model = torch.load(Path(__file__).parent / "saved" / "hooked.pt", weights_only=False)
    x = torch.randn(N, 2, 8)
    want = attn_rewrite.unfuse(copy.deepcopy(model))(x, x, x)[0]
    assert_close(model(x, x, x)[0], want)
    assert is_linear(lambda: assert_close(model(x, x, x)[0], want), 2 * 2 * N * N * 4)
    assert not model._forward_pre_hooks


def test_threads():
    model, x, results = Block(), torch.randn(2, N, 24), []
    want, fused = model(x), Fused(model)
    threads = [threading.Thread(target=lambda: results.append(fused(x))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(results, [want] * 3)
    assert [site.verified for site in fused.sites] == [True]


def test_small_scores_and_excluded_modules_run_as_they_are():
    model = nn.Sequential(Block(), Block())
    assert Fused(model).matches_eager(leaf(2, 64, 24)).sites == []
    sites = Fused(model, exclude="0").matches_eager(leaf(2, N, 24)).sites
    assert [(site.module, site.file.endswith("support.py")) for site in sites] == [("1", True)]


def test_a_new_length_or_temperature_costs_no_new_match():
    def attention(q, k, v, temperature):
        b, h, n, _ = q.shape
        s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(b, h, n, n) / temperature
        return s.softmax(-1) @ v

    fused = Fused(attention)
    for n in (N, N + 7, 2 * N):
        fused.matches_eager(*qkv(n), 2.0)
    assert len(fused.sites) == 1
    for temperature in (2.5, 3.0, 3.5):
        fused.matches_eager(*qkv(N), temperature)
    assert [site.verified for site in fused.sites] == [True, True]


def test_pytorchs_own_attention_where_it_stores_its_scores():
    assert_fused(lambda q, k, v: F.scaled_dot_product_attention(q, k, v[..., :4]), *qkv(N))


def test_with_torch_compile_each_takes_what_the_other_leaves():
    class Hidden(Block):
        @torch.compiler.disable
        def forward(self, x):
            return self.attend(x)

    model, x = nn.Sequential(Block(), Hidden()), leaf(2, N, 24)
    want, fused = model(x), Fused(model)
    before = len(attn_rewrite.compiled_report().sites)
    both = torch.compile(model, backend="attn_rewrite", options={"compiler": "aot_eager"})
    assert is_linear(lambda: assert_close(both(x), want))
    captured = attn_rewrite.compiled_report().sites[before:]
    assert [[site.verified for site in sites] for sites in (captured, fused.sites)] == [[True]] * 2


@pytest.mark.parametrize("fuses_first", [True, False])
def test_with_a_module_that_compiles_itself(fuses_first):
    model, x = nn.Sequential(Block()), torch.randn(2, N, 24)
    want = model(x)
    steps = [
        attn_rewrite.fuse,
        lambda m: m.compile(backend="attn_rewrite", options={"compiler": "aot_eager"}),
    ]
    for step in steps if fuses_first else reversed(steps):
        step(model)
    assert is_linear(lambda: assert_close(model(x), want))
    assert is_linear(lambda: attn_rewrite.unfuse(model)(x))  # it is still compiled


def test_compiled_code_inside_a_fused_call_is_one_graph():
    inner = torch.compile(lambda x: Scriptable()(x.sin()), backend="aot_eager", fullgraph=True)
    fused, x = Fused(lambda x: plain(inner(x), x, x)), torch.randn(2, N, 8)
    with torch._dynamo.config.patch(recompile_limit=2):
        for _ in range(4):
            fused.matches_eager(x)
    assert [site.verified for site in fused.sites] == [True]


def test_the_backend_warns_once_when_it_runs_out_of_recompiles():
    def cached(q, k, v):
        return plain(q, k, v)

    options = {"compiler": "aot_eager"}
    compiled = torch.compile(cached, backend="attn_rewrite", dynamic=False, options=options)
    limit = torch._dynamo.config.patch(recompile_limit=1)
    with (
        limit,
        pytest.warns(attn_rewrite.UnfusedWarning, match="'cached'.*recompile limit") as seen,
    ):
        for n in (5, 6, 7):
            compiled(*qkv(n))
    assert [x.category for x in seen].count(attn_rewrite.UnfusedWarning) == 1


def test_only_a_model_can_be_fused():
    with pytest.raises(TypeError, match="a module or a function"):
        attn_rewrite.fuse(Block)


def test_positions_that_count_are_known_as_distances(monkeypatch):
    def attention(q, k, v, position):
        return (q @ k.mT - (position[:, None] - position).abs() / 9).softmax(-1) @ v

    specs, fused = [], Fused(attention, strict=True)
    monkeypatch.setattr("attn_rewrite.kernels.ops.check_bounds", lambda p: specs.append(p.spec))
    for position in torch.arange(N), torch.arange(N).flip(0) % 7:
        fused.matches_eager(*qkv(N), position)
    assert ["age" in spec.score.ops for spec in dict.fromkeys(specs)] == [True, False]


def biased(q, k, v, bias):
    p = (q @ k.mT + bias).softmax(-1)
    return p @ v, p


def test_a_varying_float_does_not_widen_integers():
    def attention(q, k, v, table, step):
        distance = (torch.arange(N)[:, None] - torch.arange(N)).abs()
        p = (q @ k.mT + table[(distance * step).long()]).softmax(-1)
        return p @ v, (p * (distance / step)).sum(-1)

    fused = Fused(attention, strict=True)
    for step in 0.5, 0.25, 0.7, 0.35, 0.1:
        fused.matches_eager(*qkv(N), leaf(N), step)
    assert len(fused.sites) == 4  # two results, each matched for the first step and for any


def test_a_shared_copy_of_a_bias_follows_its_mode_and_its_history():
    fused, args, bias = Fused(biased, strict=True), qkv(N), leaf(N, N) * 1
    with torch.inference_mode():
        kept = [fused(*args, bias.detach())]
    fused(*args, bias.detach())[0].sum().backward()
    kept.append(fused(*args, bias))
    bias.detach_().requires_grad_()
    got, want = (torch.autograd.grad(f(*args, bias)[0].sum(), bias) for f in (fused, biased))
    assert_close(got, want)


def test_batched_gradients():
    fused, args, cotangents = Fused(plain), qkv(N), torch.randn(2, 2, 3, N, 8)
    got, want = (
        torch.autograd.grad(f(*args), args, cotangents, is_grads_batched=True)
        for f in (fused, plain)
    )
    assert [site.code for site in fused.sites] == [None, "second-derivative"]
    assert_close(got, want)


def test_dropout_in_place_changes_the_weights():
    def attention(q, k, v):
        p = (q @ k.mT / 3).softmax(-1)
        F.dropout(p, 0.25, inplace=True)
        return p @ v

    fused, ones = Fused(attention, strict=True), torch.ones(1, 2, N, 8)
    kept = fused(ones, ones, ones) * 0.75  # of each row's equal weights
    assert kept.mean() == pytest.approx(0.75, abs=0.01)
    assert kept.std() == pytest.approx((0.75 * 0.25 / N) ** 0.5, rel=0.2)
    assert [site.verified for site in fused.sites] == [True]


def test_logits_are_not_recorded():
    weight, seen = nn.Parameter(torch.randn(N, 8)), []
    Fused(lambda x: seen.append(type(x @ weight.T)))(torch.randn(2, N, 8))
    assert seen == [torch.Tensor]
