"""Exported programs: rewritten, saved, and loaded by this release or a later one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import attn_rewrite
from attn_rewrite.spec import attention
from tests.support import ages, largest_allocation, qkv, run


class Model(nn.Module):
    """One site for a kernel, and one that runs in blocks."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.register_buffer("slope", torch.tensor(0.1))

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        age = ages(x.shape[1])
        x = (q @ k.mT - self.slope * age).masked_fill(age < 0, -1e9).softmax(-1) @ v
        return {"out": (x @ k.mT).softmax(-1).square() @ v}


def rewritten(model):
    x = torch.randn(2, 40, 8)
    return attn_rewrite.rewrite(export(model, (x,), dynamic_shapes=[{1: Dim("n", min=4)}]), [x])


def test_it_keeps_its_names_and_its_dynamic_shapes():
    model, x = Model(), torch.randn(2, 1000, 8)
    program, report = rewritten(model)
    assert [(site.kernel, site.verified) for site in report.sites] == [
        ("cpu", True),
        ("chunked", True),
    ]
    assert program.state_dict.keys() == model.state_dict().keys()
    assert "'auto'" in program.graph_module.code
    module = program.module()
    got, want = module(x)["out"], model(x)["out"]
    assert_close(got, want)
    pairs = (got, module), (want, model)
    assert_close(
        *(torch.autograd.grad(y.sum(), m.qkv.weight) for y, m in pairs), rtol=1e-3, atol=1e-3
    )
    assert largest_allocation(lambda: module(x)) < 2 * 1000**2


def test_it_loads_in_a_new_process_after_a_plain_import(tmp_path):
    model, x = Model(), torch.randn(2, 70, 8)
    torch.export.save(rewritten(model)[0], tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "call.pt")
    program = (
        "import attn_rewrite, sys, torch\n"
        "x, want = torch.load(sys.argv[1] + '/call.pt')\n"
        "model = torch.export.load(sys.argv[1] + '/model.pt2').module()\n"
        "torch.testing.assert_close(model(x), want)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


@pytest.mark.slow
def test_through_aot_inductor(tmp_path):
    model, x = Model(), torch.randn(2, 70, 8)
    path = str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(rewritten(model)[0], package_path=path)
    assert_close(torch._inductor.aoti_load_package(path)(x), model(x))


@pytest.mark.parametrize("version", range(2, attention.VERSION + 1))
def test_a_program_that_each_version_saved(version):
    program = torch.export.load(Path(__file__).parent / "saved" / f"version{version}.pt2")
    model, x = Model(), torch.randn(2, 70, 8)
    model.load_state_dict(program.state_dict)
    assert_close(program.module()(x), model(x))


def test_a_program_from_a_newer_release_says_so():
    program, _ = rewritten(Model())
    for node in program.graph.find_nodes(
        op="call_function", target=torch.ops.attn_rewrite.attention.default
    ):
        node.update_arg(1, node.args[1].replace(f"[{attention.VERSION},", "[99,", 1))
    with pytest.raises(ValueError, match="newer release of attn_rewrite: upgrade"):
        program.module()(torch.randn(2, 9, 8))


def weights(q, k):
    return (q @ k.mT).softmax(-1)


def shifted(q, k, v):
    scores = nn.functional.pad(q @ k.mT, (1, 0)).flatten(-2)[..., : q.shape[2] * k.shape[2]]
    return scores.unflatten(-1, (q.shape[2], k.shape[2])).softmax(-1) @ v


ON_EMPTY_AXES = {
    "fused": (lambda q, k, v: weights(q, k) @ v, "cpu"),
    "by rows": (lambda q, k, v: weights(q, k).square() @ v, "chunked"),
    "reshaped": (shifted, "chunked"),
    "summed": (lambda q, k, v: weights(q, k).sum(-2), "chunked"),
    "averaged": (lambda q, k, v: weights(q, k).square().mean((0, 2)), "chunked"),
}


@pytest.mark.parametrize("name", ON_EMPTY_AXES)
def test_any_axis_may_be_empty(name):
    function, kernel = ON_EMPTY_AXES[name]

    class Function(nn.Module):
        def forward(self, q, k, v):
            return function(q, k, v)

    def inputs(batch=2, heads=3, queries=200, keys=210):
        return qkv(queries, batch=(batch, heads))[0], *qkv(keys, batch=(batch, heads))[1:]

    shapes = [dict.fromkeys(range(3), Dim.AUTO)] * 3
    program = export(Function(), inputs(), dynamic_shapes=shapes)
    program, report = attn_rewrite.rewrite(program, inputs())
    assert [site.kernel for site in report.sites] == [kernel]
    module = program.module(check_guards=False)
    for axis in ("batch", "heads", "queries", "keys"):
        args = inputs(**{axis: 0})
        assert_close(run(module, module, args), run(function, function, args), equal_nan=True)


def test_a_plain_module_is_told_what_to_call():
    with pytest.raises(TypeError, match=r"attn_rewrite\.fuse\(model\)"):
        attn_rewrite.rewrite(Model(), [torch.randn(2, 9, 8)])
