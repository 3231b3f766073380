import copy
import threading

import pytest
import torch
from torch import nn

import attn_rewrite
from attn_rewrite import Inspector
from attn_rewrite.inspection import study
from attn_rewrite.inspection.length import with_length
from attn_rewrite.inspection.workload import InspectionError, Workload
from examples.standard_attention import StandardAttention

BOTH = pytest.mark.parametrize("tool", [attn_rewrite.inspect, attn_rewrite.assert_equivalent])


def attend(x):
    return (x @ x.mT / 4).softmax(-1) @ x


class Restless(nn.Module):
    """Writes to everything that it can reach."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 16, max_norm=0.5)
        self.norm, self.attention = nn.BatchNorm1d(24), StandardAttention(16, 2)
        self.lock, self.last = threading.Lock(), None

    def forward(self, ids, shift):
        self.last = self.norm(self.embed(ids) + shift.mul_(2))
        return self.attention(self.last)


class Broken(nn.Linear):
    """Has a graph break, so that Dynamo caches on this very code."""

    def forward(self, x):
        x = super().forward(x)
        print(end="")
        return attend(x)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(300, 16)

    def forward(self, x):
        return attend(x + self.table(torch.arange(x.shape[1], device=x.device)))


def test_arguments_go_to_the_model_whatever_their_names():
    def function(x, *, model, train):
        return attend(x[:, : model + train])

    report = attn_rewrite.inspect(function, torch.randn(2, 64, 16), model=20, train=4)
    assert report.sites[0].shape == [2, 24, 24] and report.sites[0].verified
    assert "1 of 1 site rewritten" in str(report)


@pytest.mark.slow
def test_the_mode_follows_the_model_unless_it_is_given():
    model, x = StandardAttention(16, 2), torch.randn(2, 32, 16)
    assert "dropout" in attn_rewrite.inspect(model, x).sites[0].recognised
    assert "dropout" not in Inspector(train=False).inspect(model, x).sites[0].recognised
    assert not attn_rewrite.inspect(torch.compile(model.eval()), x).setup.train


@BOTH
@pytest.mark.parametrize("through_closure", [False, True])
def test_nothing_of_the_users_changes(tool, through_closure):
    model, ids, shift = Restless(), torch.randint(10, (2, 24)), torch.ones(16)
    model.norm.weight.grad = torch.ones(24)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = tool((lambda *args: model(*args)) if through_closure else model, ids, shift)
    assert report.sites[0].verified
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [x.grad.sum() for x in model.parameters() if x.grad is not None] == [24]
    assert model.training and model.last is None and shift.eq(1).all()
    assert torch.equal(random, torch.get_rng_state())


@BOTH
@pytest.mark.slow
def test_any_number_of_calls_leave_the_users_compilations_alone(tool):
    graphs = []
    model = Broken(16, 16)
    theirs = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    x, known = torch.randn(2, 8, 16), len(attn_rewrite.compiled_report().sites)
    theirs(x)
    with torch._dynamo.config.patch(recompile_limit=2):
        for length in range(9, 12):  # more than that limit
            assert tool(model, torch.randn(2, length, 16)).sites[0].verified
        theirs(x)
        assert len(graphs) == 2
        theirs(x.requires_grad_())
    assert len(graphs) > 2
    assert len(attn_rewrite.compiled_report().sites) == known


@BOTH
def test_inference_mode(tool):
    with torch.inference_mode():
        assert tool(StandardAttention(16, 2).eval(), torch.randn(2, 32, 16)).sites[0].verified


def test_what_does_not_fit_is_never_run(monkeypatch):
    lengths, measured = [], study.measured
    monkeypatch.setattr(study, "room", lambda device: 2**20)
    monkeypatch.setattr(
        study, "measured", lambda w, *x: lengths.append(w.length) or measured(w, *x)
    )
    report = attn_rewrite.inspect(attend, torch.randn(2, 1024, 16))
    assert set(lengths) == {128} and not report.memory.measured
    assert report.sites[0].verified and "at length 128" in str(report)


def test_a_model_without_weights_is_predicted_and_not_verified():
    with torch.device("meta"):
        model, x = StandardAttention().eval(), torch.empty(8, 4096, 512)
    report = attn_rewrite.inspect(model, x)
    assert report.memory.original_bytes == pytest.approx(8512 * 2**20, rel=0.01)
    assert report.memory.rewritten_bytes < report.memory.original_bytes / 20
    assert (report.sites[0].rewritten, report.sites[0].verified) == (True, None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_absent_gpu_is_predicted_for():
    report = Inspector(device="cuda").inspect(StandardAttention(16, 2), torch.randn(2, 256, 16))
    assert report.setup.device == "cuda" and not report.memory.measured
    assert report.memory.original_bytes > 5 * report.memory.rewritten_bytes
    assert report.sites[0].verified


@pytest.mark.slow
def test_the_models_own_limit_bounds_the_plan():
    inspector = Inspector(train=False, budget="1GB", lengths=[64, 301])
    report = inspector.inspect(Positions(), torch.randn(2, 32, 16))
    assert (report.budget.rewritten_length, report.budget.model_limit) == (300, 300)
    assert [peaks.length for peaks in report.lengths] == [64]
    assert "holds 300 positions" in str(report)
    with pytest.raises(InspectionError, match="too long"):
        attn_rewrite.inspect(Positions(), torch.randn(2, 301, 16))


def test_checks_on_values_are_taken_to_pass():
    def guarded(x):
        assert x.isfinite().all() and not x.isnan().any()
        return attend(x)

    report = Inspector(measure=False).inspect(guarded, torch.randn(2, 2048, 16))
    assert report.memory.original_bytes == pytest.approx(2 * 2 * 4 * 2048**2, rel=0.02)
    assert report.sites[0].verified and "checks to pass" in str(report)


@pytest.mark.slow
def test_a_model_that_reads_values_is_extrapolated():
    def guarded(x):
        return attend(x) if x.abs().max().item() < 100 else x

    report = Inspector(lengths=[2**20]).inspect(guarded, torch.randn(2, 512, 16))
    assert report.memory.measured and report.sites[0].verified
    assert report.lengths[0].original_bytes == pytest.approx(2 * 2 * 4 * 2**40, rel=0.1)
    assert report.lengths[0].rewritten_bytes < 2**33 and "extrapolated" in str(report)


def test_a_stock_module_is_not_located_in_our_own_code():
    x = torch.randn(32, 2, 16)
    (site,) = attn_rewrite.inspect(nn.MultiheadAttention(16, 2), x, x, x).sites
    assert "workload.py" not in f"{site.location} {site.reason}"


class Recompute(torch.autograd.Function):
    """A repository's own checkpoint, which Dynamo cannot trace."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            out = ctx.block(x := ctx.x.detach().requires_grad_())
        return None, *torch.autograd.grad(out, x, grad)


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = StandardAttention(16, 2).eval()

    def forward(self, x):
        return Recompute.apply(self.block, x)


def test_attention_that_runs_outside_the_graphs_is_a_site():
    model, x = Recomputed(), torch.randn(2, 512, 16, requires_grad=True)
    report = attn_rewrite.inspect(model, x)
    assert (report.sites[-1].code, report.sites[-1].module) == ("outside-graph", "block")
    assert 4 * report.fuse_bytes < report.memory.rewritten_bytes
    assert report.usage == "model = attn_rewrite.fuse(model)"
    assert "not by attention" not in str(report)
    with pytest.raises(AssertionError, match="outside any graph"):
        Inspector(strict=True).assert_equivalent(model, x[:, :20].detach().requires_grad_())


def test_time_is_measured_with_memory_and_the_report_ends_with_code():
    report = Inspector(lengths=[2**20], kernel="tiled").inspect(attend, torch.randn(2, 64, 16))
    assert report.memory.original_seconds > 0 < report.memory.rewritten_seconds
    assert report.lengths[0].original_seconds is None
    assert str(report).endswith("""backend="attn_rewrite", options={'kernel': 'tiled'})""")


def test_the_peak_is_said_to_lie_elsewhere_only_if_it_does():
    def wide(x):
        return attend(x).repeat(1, 1, 4096).sum()

    assert "not by attention" in str(attn_rewrite.inspect(wide, torch.randn(2, 64, 16)))


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(3, 16, 8, 8)

    def forward(self, image):
        return attend(self.embed(image).flatten(2).mT)


def latents(image):
    pixels = image.flatten(1, 2)
    return (torch.ones(5, 3) @ pixels.mT).softmax(-1) @ pixels


def pairs(z):
    return (z @ z.mT + z[..., 0].unsqueeze(1)).softmax(-1) @ z


@pytest.mark.parametrize(
    ("model", "given", "scaled"),
    [
        (Patches(), (2, 3, 64, 96), (2, 3, 128, 192)),
        (pairs, (1, 24, 24, 8), (1, 128, 128, 8)),
        (latents, (2, 48, 48, 3), (2, 128, 128, 3)),
    ],
)
def test_axes_that_belong_together_are_scaled_together(model, given, scaled):
    found = with_length(Workload(model, (torch.randn(given),), {}, torch.device("cpu")))
    assert found.at(128).first_shape == list(scaled)


def test_lazy_modules_are_initialised_in_a_copy():
    model = nn.Sequential(nn.LazyLinear(16), StandardAttention(16, 2))
    assert attn_rewrite.inspect(model, torch.randn(2, 32, 5)).sites[0].verified
    assert model[0].has_uninitialized_params()


def test_what_another_thread_compiles_meanwhile_is_kept():
    graphs = []
    theirs = torch.compile(lambda x: x.sin(), backend=lambda g, _: graphs.append(g) or g)

    @torch.compiler.disable
    def meanwhile():
        if not graphs and torch._dynamo.config.recompile_limit > 100:
            (thread := threading.Thread(target=theirs, args=[torch.ones(2)])).start()
            thread.join()

    attn_rewrite.assert_equivalent(lambda x: (meanwhile(), attend(x))[1], torch.randn(2, 8, 16))
    assert len(graphs) == 1
    theirs(torch.ones(2))
    assert len(graphs) == 1


def test_the_length_is_told_from_equal_sizes():
    model, x, mask = StandardAttention(64, 2), torch.randn(64, 64, 64), torch.ones(64, 64).bool()
    found = with_length(Workload(model, (x, mask), {}, torch.device("cpu")))
    assert found.axes == {"x": (1,), "padding_mask": (1,)}
