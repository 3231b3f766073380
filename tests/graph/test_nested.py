"""Graphs that hold jagged nested tensors run as written, and their attention is declined."""

import pytest
import torch
import torch.nn.functional as F

from attn_rewrite.report.report import Report
from tests.support import Compiled, plain

WEIGHT, DENSE = torch.ones(8, 16).tril() / 16, torch.eye(200, 8).repeat(2, 1, 1)


def heads(x):
    return x.unflatten(-1, (2, 8)).transpose(1, 2)


def beside_dense_attention(x):
    return x * plain(DENSE, DENSE, DENSE).sum()


PROGRAMS = {
    "linear": (lambda x: F.linear(x, WEIGHT), 0),
    "residual": (lambda x: x + F.dropout(x.relu(), 0.0), 0),
    "softmax": (lambda x: x.softmax(-1), 0),
    # On a CPU, Dynamo leaves this call out of the graph.
    "sdpa": (lambda x: F.scaled_dot_product_attention(*[heads(x)] * 3).transpose(1, 2), 0),
    "by hand": (lambda x: plain(x.unflatten(-1, (2, 8)), *[x.unflatten(-1, (2, 8))] * 2), 1),
    "beside dense attention": (beside_dense_attention, 1),
}


@pytest.mark.parametrize(
    ("name", "compiler"), [*((name, "aot_eager") for name in PROGRAMS), ("linear", "inductor")]
)
def test_jagged_tensors(name, compiler):
    function, sites = PROGRAMS[name]
    x = torch.nested.nested_tensor([torch.randn(150, 16), torch.randn(90, 16)], layout=torch.jagged)
    compiled = Compiled(function, compiler=compiler)
    torch.testing.assert_close(compiled(x).unbind(), function(x).unbind(), atol=1e-4, rtol=1e-4)
    assert [site.code for site in compiled.sites] == ["unsupported-tensor"] * sites
    assert ("unsupported-tensor" in str(Report(sites=compiled.sites))) == bool(sites)


@pytest.mark.parametrize("name", ["linear", "by hand", "beside dense attention"])
def test_training_on_jagged_tensors(name):
    function, sites = PROGRAMS[name]
    values, offsets = torch.randn(240, 16, requires_grad=True), torch.tensor([0, 150, 240])

    def gradient(call):
        result = call(torch.nested.nested_tensor_from_jagged(values, offsets))
        return torch.autograd.grad(result.values().square().sum(), values)

    compiled = Compiled(function)
    torch.testing.assert_close(gradient(compiled), gradient(function), atol=1e-4, rtol=1e-4)
    assert [site.code for site in compiled.sites] == ["unsupported-tensor"] * sites
