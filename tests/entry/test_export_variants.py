"""Exported programs with more than a flat, pure graph. Each is rewritten, saved and unflattened."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.export import Dim, export, unflatten
from torch.testing import assert_close

import attn_rewrite
from tests.support import ages, leaf, plain, run

pytestmark = pytest.mark.filterwarnings("ignore:.*(LeafSpec|not writable|get_attr)")
LENGTH = {1: Dim("n", min=4)}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x, hidden=None):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = (q @ k.mT).masked_fill(ages(x.shape[1]) < 0, -1e9)
        if hidden is not None:
            scores = scores.masked_fill(hidden.expand_as(scores), -1e9)
        return scores.softmax(-1) @ v


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.attn, self.body = Attention(), body
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, **keywords):
        return self.body(self, x, **keywords)


def rewritten(program, *examples, sites=1):
    """The rewritten program, after a trip through a file."""
    program, report = attn_rewrite.rewrite(program, examples)
    assert [(site.rewritten, site.verified) for site in report.sites] == [(True, True)] * sites
    graphs = [x for x in program.graph_module.modules() if isinstance(x, torch.fx.GraphModule)]
    assert not any("softmax" in str(node.target) for x in graphs for node in x.graph.nodes)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def assert_alike(module, model, *args, tolerance=1e-4):
    """Results, whether they have gradients, those gradients, and the arguments afterwards."""
    got, want = run(module, module, args), run(model, model, args)
    assert [x.requires_grad for x in got[0]] == [x.requires_grad for x in want[0]]
    assert_close(got, want, atol=tolerance, rtol=tolerance)


def without_gradients(model, x):
    with torch.no_grad():
        y = model.attn(x)
    return y * x, y


def scores_without_gradients(model, x):
    with torch.no_grad():
        weights = (x @ x.mT).softmax(-1)
    return weights @ x


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = model.attn(x)
    return y, x @ x[0, :8]


def nested_modes(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = x @ x[0, :8] / 4
        with torch.autocast("cpu", enabled=False):
            z = model.attn(x)
    return y, z


def autocast_without_gradients(model, x):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        y = model.attn(x)
    return y * x, y


def mutating(model, x):
    model.calls.add_(1)
    x.mul_(0.5)
    y = model.attn(x * model.calls)
    x.add_(1)
    return y


def with_constants(model, x):
    return model.attn(x * torch.tensor([0.5] * 8)), 3, None, x


def mask_from_a_loop(model, x):
    hidden = torch.zeros(40, 40, dtype=torch.bool)
    for row in range(5, 11):
        hidden[row, row % 4] = True
    return model.attn(x, hidden)


def vmapped_mask(model, x):
    at = torch.arange(x.shape[1])
    return model.attn(
        x, torch.vmap(torch.vmap(lambda i, j: i > j + 9, (None, 0)), (0, None))(at, at)
    )


def in_a_branch_too(model, x):
    return model.attn(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))


def sizes_from_data(model, x):
    count = (x[0, :, 0] > 0).sum().item()
    torch._check(count >= 1)
    return model.attn(x) + torch.ones(count).sum() + x[x > 1].sum()


BODIES = [
    without_gradients,
    scores_without_gradients,
    under_autocast,
    nested_modes,
    autocast_without_gradients,
    with_constants,
    mask_from_a_loop,
    vmapped_mask,
    in_a_branch_too,
    sizes_from_data,
]


@pytest.mark.parametrize("body", BODIES)
def test_results_and_gradients(body):
    model, x = Model(body), leaf(2, 40, 8)
    program = rewritten(export(model, (x.detach(),)), x.detach())
    rounds = body in (under_autocast, autocast_without_gradients)
    assert_alike(program.module(), model, x, tolerance=6e-2 if rounds else 1e-4)


@pytest.mark.parametrize("body", [without_gradients, scores_without_gradients])
def test_rewriting_under_no_grad_keeps_the_gradients(body):
    model, x = Model(body), leaf(2, 40, 8)
    program = export(model, (x,), dynamic_shapes=[LENGTH])
    with torch.no_grad():
        program = rewritten(program, x)
    assert_alike(program.module(), model, leaf(2, 50, 8))


def test_exporting_and_rewriting_under_inference_mode():
    model = Model(without_gradients)
    with torch.inference_mode():
        x = torch.randn(2, 40, 8)
        program = rewritten(export(model, (x,)), x)
        assert_close(program.module()(x), model(x))


def test_a_block_that_turns_autocast_off_still_does():
    def in_float32(model, x):
        with torch.autocast("cpu", enabled=False):
            return model.attn(x)

    model, x = Model(in_float32), leaf(2, 40, 8)
    module = rewritten(export(model, (x,)), x).module()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(module(x), model(x))


@pytest.mark.parametrize("is_functional", [False, True])
def test_mutations(is_functional):
    model, x = Model(mutating), torch.randn(2, 40, 8)
    program = export(copy.deepcopy(model), (x.clone(),))
    before = x.clone()
    module = rewritten(program.run_decompositions({}) if is_functional else program, x).module()
    assert torch.equal(x, before)
    with torch.no_grad():
        for _ in range(2):
            assert_alike(module, model, x)
    assert module.calls == 2


def test_keyword_inputs_in_any_order():
    model = Model(lambda model, x, hidden, scale: model.attn(x * scale, hidden))
    x, hidden = torch.randn(2, 40, 8), torch.rand(2, 1, 40) > 0.8
    program = export(model, (x,), {"hidden": hidden, "scale": 0.5})
    module = rewritten(program, x, {"scale": 0.5, "hidden": hidden}).module()
    assert_close(module(x, hidden=hidden, scale=0.5), model(x, hidden=hidden, scale=0.5))


def test_effects_stay_in_order(capfd):
    def printing(model, x):
        torch.ops.aten._print("first")
        y = model.attn(x)
        torch.ops.aten._print("second")
        return y

    model, x = Model(printing), leaf(2, 40, 8)
    program = rewritten(export(model, (x,)).run_decompositions(), x)
    assert capfd.readouterr().out == ""
    assert_alike(program.module(), model, x)
    assert capfd.readouterr().out.split() == ["first", "second"] * 2


CALLERS = {
    "an input": (lambda model, x: model.attn(x) + 1, 1),
    "a mask": (lambda model, x: model.attn(x.sin(), hidden=ages(x.shape[1]) > 9), 1),
    "two calls": (lambda model, x: model.attn(model.attn(x.sin())), 2),
    "a site outside": (lambda model, x: plain(*[model.attn(x.sin())] * 3), 2),
    "no_grad": (without_gradients, 1),
}


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", CALLERS)
def test_a_preserved_signature(name, is_dynamic):
    body, sites = CALLERS[name]
    model, x = Model(body), leaf(2, 40, 8)
    shapes = [LENGTH] if is_dynamic else None
    program = export(model, (x,), dynamic_shapes=shapes, preserve_module_call_signature=("attn",))
    program = rewritten(program, x, sites=sites)
    x = leaf(2, 50, 8) if is_dynamic else x
    assert_alike(program.module(), model, x)
    module = unflatten(program)
    assert_alike(module, model, x)
    module.attn = model.attn = Attention()
    assert_alike(module, model, x)


class Weights(nn.Module):
    def forward(self, x):
        return (x @ x.mT).softmax(-1)


def test_weights_that_a_preserved_signature_returns_are_kept():
    model, x = Model(lambda model, x: model.attn(x) @ x), leaf(2, 40, 8)
    model.attn = Weights()
    program = export(model, (x,), preserve_module_call_signature=("attn",))
    program, report = attn_rewrite.rewrite(program, [x])
    assert not any(site.rewritten for site in report.sites)
    assert_alike(unflatten(program), model, x)


def test_a_program_with_no_preserved_signature_unflattens():
    model, x = Model(lambda model, x: model.attn(x, x[:, None, :, 0] > 1)), leaf(2, 40, 8)
    program = rewritten(export(model, (x,), dynamic_shapes=[LENGTH]), x)
    assert_alike(unflatten(program), model, leaf(2, 50, 8))


def test_a_transform_beside_the_attention():
    transform = torch.vmap(lambda x: x.cumsum(0) / 8)
    model, x = Model(lambda model, x: model.attn(transform(x))), leaf(2, 40, 8)
    program, report = attn_rewrite.rewrite(export(model, (x,)), [x])
    assert [site.verified for site in report.sites] == [True]
    assert_alike(program.module(), model, x)
