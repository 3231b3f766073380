import pytest
import torch
import torch.nn.functional as F
from torch import nn

from attn_rewrite import Inspector, assert_equivalent
from attn_rewrite.kernels.problem import Gradients
from attn_rewrite.kernels.tiled import kernel as tiled
from examples.standard_attention import StandardAttention
from tests.support import break_kernels


@pytest.fixture
def x():
    return torch.randn(2, 32, 16)


def break_kernel(monkeypatch, side):
    def forward(problem):
        out, statistics = tiled.forward(problem)
        out[1, 0, 5, 3] += 1
        return out, statistics

    def backward(*args):
        d = tiled.backward(*args)
        return Gradients(d.q, d.k, 1.5 * d.v, d.sink, d.operands)

    break_kernels(monkeypatch, **{side: {"forward": forward, "backward": backward}[side]})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_training_model_with_dropout_passes(x, dtype):
    report = assert_equivalent(StandardAttention(16, 2).to(dtype), x.to(dtype))
    assert "dropout" in report.sites[0].recognised and report.output_error is not None


def test_a_wrong_site_is_named_with_its_error_and_position(x, monkeypatch):
    break_kernel(monkeypatch, "forward")
    pattern = r"0 \(.*standard_attention.py:\d+\).*output differs by \d.\de.\d\d at \[1, 0, 5, 3\]"
    with pytest.raises(AssertionError, match=pattern):
        assert_equivalent(nn.Sequential(StandardAttention(16, 2)), x)


@pytest.mark.parametrize(("side", "name"), [("forward", "output"), ("backward", "the gradient of")])
def test_the_whole_model_is_compared_too(x, monkeypatch, side, name):
    break_kernel(monkeypatch, side)
    with pytest.raises(AssertionError, match=rf"^{name}.* differs by .* at \[.*\n.*attention.py"):
        Inspector(verify=False).assert_equivalent(StandardAttention(16, 2).eval(), x)


def test_a_function_has_the_gradients_of_its_inputs_compared(x, monkeypatch):
    break_kernel(monkeypatch, "backward")
    with pytest.raises(AssertionError, match="the gradient of v differs"):
        Inspector(verify=False).assert_equivalent(lambda q, v: (q @ q.mT).softmax(-1) @ v, x, x + 1)


def test_a_model_without_attention_fails(x):
    with pytest.raises(AssertionError, match="no attention was found"):
        assert_equivalent(nn.Linear(16, 16), x)


def test_declined_sites_fail_if_all_are_or_under_strict(x):
    def weights(x):
        return (x @ x.mT).softmax(-1).cumsum(-2) @ x

    def both(x):
        return weights((x @ x.mT / 4).softmax(-1) @ x)

    with pytest.raises(AssertionError, match=r"1 of 1 sites were not rewritten:\n.*cumsum"):
        assert_equivalent(weights, x)
    assert [site.rewritten for site in assert_equivalent(both, x).sites] == [True, False]
    with pytest.raises(AssertionError, match="1 of 2 sites"):
        Inspector(strict=True).assert_equivalent(both, x)


def test_dropout_that_cannot_be_turned_off_is_said_so(x):
    report = assert_equivalent(lambda x: F.dropout((x @ x.mT).softmax(-1)) @ x, x)
    assert report.sites[0].verified and "Only the sites" in str(report)
