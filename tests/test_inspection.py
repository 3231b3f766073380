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
def test_any_number_of_calls_leave_the_users_compilations_alone(tool):
    graphs = []
    model = Broken(16, 16)
    theirs = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    x, known = torch.randn(2, 8, 16), len(attn_rewrite.compiled_report().sites)
    theirs(x)
    for length in range(9, 19):  # more than Dynamo's limit on recompiling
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


def test_attention_that_dynamo_does_not_capture_is_counted():
    hidden = torch.compiler.disable(attend)
    report = attn_rewrite.inspect(lambda x: attend(hidden(hidden(x))), torch.randn(2, 32, 16))
    assert len(report.sites) == 1 and "2 softmax calls ran outside" in str(report)


def test_the_length_is_told_from_equal_sizes():
    model, x, mask = StandardAttention(64, 2), torch.randn(64, 64, 64), torch.ones(64, 64).bool()
    found = with_length(Workload(model, (x, mask), {}, torch.device("cpu")))
    assert found.axes == {"x": (1,), "padding_mask": (1,)}
