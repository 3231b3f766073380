"""The backend among the rest of torch.compile."""

import logging
import math
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import attn_rewrite
from attn_rewrite import UnfusedError
from attn_rewrite.internals import compilers
from attn_rewrite.kernels.registry import KernelUnavailableError
from tests.support import Compiled, ages, assert_fused, largest_allocation, leaf, plain, qkv


class Block(nn.Module):
    def __init__(self, dropout=0.0, scale=0.3):
        super().__init__()
        self.qkv, self.out, self.drop = nn.Linear(16, 48), nn.Linear(16, 16), nn.Dropout(dropout)
        self.scale = scale

    def forward(self, x, padding=None):
        b, n, _ = x.shape
        q, k, v = self.qkv(x).view(b, n, 3, 2, 8).permute(2, 0, 3, 1, 4)
        hidden = torch.ones(n, n, dtype=torch.bool, device=x.device).triu(1)
        hidden = hidden if padding is None else hidden | padding[:, None, None]
        weights = (q @ k.mT * self.scale).masked_fill(hidden, -1e4).softmax(-1)
        return self.out((self.drop(weights) @ v).transpose(1, 2).reshape(b, n, 16))


def padding(n):
    return torch.arange(n) >= torch.tensor([[n], [n // 2]])


@pytest.mark.parametrize("kernel", ["auto", "tiled", "sdpa", "triton"])
def test_through_inductor(kernel):
    if kernel == "triton":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("CPU tensors need the interpreter")
    site = assert_fused(Block(), leaf(2, 40, 16), padding(40), compiler="inductor", kernel=kernel)
    assert site.kernel == ("cpu" if kernel == "auto" else kernel)
    assert (site.file, site.shape) == (__file__, [2, 2, 40, 40])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("masked", [False, True])
def test_on_a_gpu(mode, dtype, masked):
    model = Block().to("cuda", dtype) if masked else plain
    compiled = Compiled(model, mode=mode)
    for _ in range(4):  # warm up, record, replay
        torch.compiler.cudagraph_mark_step_begin()
        args = (leaf(2, 300, 16),) if masked else qkv(300, width=64)
        args = [x.detach().to("cuda", dtype).requires_grad_() for x in args]
        compiled.matches_eager(*args, *[padding(300).cuda()] * masked)
    assert [site.verified for site in compiled.sites] == [True]


def test_modes_reach_inductor(monkeypatch):
    configs = []
    monkeypatch.setattr(
        compilers, "inductor", lambda graph, inputs, config: configs.append(config) or graph
    )
    assert_fused(plain, *qkv(), mode="reduce-overhead")
    assert configs == [{"triton.cudagraphs": True}]


def test_results_and_gradients_need_no_copy_for_their_consumers():
    compiled, x = Compiled(Block(), compiler="inductor"), leaf(2, 40, 16)
    _, codes = run_and_get_code(lambda: compiled(x).sum().backward())
    assert len(codes) == 2 and not any(
        "fused_clone" in code or "snapshot" in code for code in codes
    )


def test_inductor_never_gets_to_miscompile_a_declined_site():
    def over_queries(q, k, v):
        return (q @ k.transpose(-2, -1) / 4.0).softmax(-2) @ v

    with torch.no_grad():
        compiled = Compiled(over_queries, compiler="inductor", exclude="*").matches_eager(*qkv())
    assert [site.code for site in compiled.sites] == ["excluded"]


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_no_score_matrix_in_training(dropout):
    compiled, x = Compiled(Block(dropout)), leaf(2, 1024, 16)

    def step():
        compiled(x, padding(1024)).sum().backward()

    step()
    assert largest_allocation(step) <= 2 * 2 * 1024 * 1024 * 4 / 4


def test_a_sweep_of_lengths_compiles_no_more_often_than_eager_capture():
    model, counter = Block(), CompileCounterWithBackend("aot_eager")
    lengths = range(20, 120, 5)
    for n in lengths:
        torch.compile(model, backend=counter)(leaf(2, n, 16), padding(n))
    torch.compiler.reset()
    compiled = Compiled(model)
    for n in lengths:
        compiled.matches_eager(leaf(2, n, 16), padding(n))
    assert [site.verified for site in compiled.sites] == [True] * counter.frame_count


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_dynamic_shapes_follow_a_changed_scale(compiler):
    model = Block()
    compiled = Compiled(model, dynamic=True, compiler=compiler)
    with torch.no_grad():
        compiled.matches_eager(leaf(2, 30, 16)).matches_eager(leaf(3, 50, 16))
        assert len(compiled.sites) == 1
        model.scale = 0.9
        compiled.matches_eager(leaf(3, 50, 16))
    assert all(site.verified for site in compiled.sites)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_scale_that_depends_on_the_length_does_not_recompile(compiler):
    def attention(q, k, v):
        return (q @ k.mT * (k.shape[-2] ** 0.25 / 8)).softmax(-1) @ v

    compiled = Compiled(attention, dynamic=True, compiler=compiler)
    for n in (20, 30, 40):
        compiled.matches_eager(*qkv(n))
    assert [site.verified for site in compiled.sites] == [True]


RESIZED = {
    "half": lambda x: x[:, :, : int(x.shape[2] * 0.5)],
    "root": lambda x: x[:, :, : int(math.sqrt(x.shape[2]))],
    "strided": lambda x: x[:, :, ::2],
    "padded": lambda x: F.pad(x, (0, 0, 0, math.ceil(x.shape[2] / 4) * 4 - x.shape[2])),
}


@pytest.mark.parametrize("resize", RESIZED.values(), ids=RESIZED)
def test_lengths_derived_from_a_dynamic_one(resize):
    compiled = Compiled(lambda q, k, v: plain(q, resize(k), resize(v)), strict=True)
    for n in (13, 18, 27):
        compiled.matches_eager(*qkv(n))
    assert {site.verified for site in compiled.sites} == {True}


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_an_annealed_temperature_stops_recompiling(compiler):
    compiled = Compiled(lambda q, k, v, t: (q @ k.mT / t).softmax(-1) @ v, compiler=compiler)
    with torch.no_grad():
        for step in range(12):
            compiled.matches_eager(*qkv(), 2 + step / 7)
    assert [site.verified for site in compiled.sites] == [True] * 2


def test_integers_beyond_32_bits():
    def attention(q, k, v, times, limit):
        return (q @ k.mT).masked_fill(times[:, None] - times > limit, -math.inf).softmax(-1) @ v

    compiled = Compiled(attention, strict=True)
    for limit in (10, 20, 5 * 10**9, 7 * 10**9):
        compiled.matches_eager(*qkv(), torch.arange(37) * 10**9, limit)


@pytest.mark.parametrize("kernel", ["tiled", "triton"])
def test_float16_rows_that_starve_only_on_a_later_call(kernel):
    def attention(q, k, v, real):
        visible = real & torch.ones(200, 200, dtype=torch.bool, device=q.device).tril()
        mask = torch.zeros_like(visible, dtype=q.dtype).masked_fill(
            ~visible, torch.finfo(q.dtype).min
        )
        return (q @ k.mT * 0.125 + mask).softmax(-1) @ v

    if kernel == "triton":
        pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    compiled = Compiled(attention, kernel=kernel)
    args = [
        x.detach().to(device).requires_grad_() for x in qkv(200, batch=(1,), dtype=torch.float16)
    ]
    for padding in (0, 4):
        compiled.matches_eager(*args, torch.arange(200, device=device) >= padding)
    assert [(site.verified, site.recognised[-1]) for site in compiled.sites] == [
        (True, "causal, 50% dense")
    ]


@pytest.mark.parametrize("shape", [(0, 9, 16), (2, 0, 16), (2, 1, 16)])
def test_empty_and_single_inputs(shape):
    assert_fused(Block(), leaf(*shape), sites=0, strict=True)


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside):
    model = Block()

    def mixed(x):
        with torch.autocast("cpu", torch.bfloat16, enabled=True):
            y = model(x)
        return y if not inside else model(y.float())

    if inside:
        assert_fused(mixed, leaf(2, 40, 16), sites=2, tolerance=6e-2)
    else:
        with torch.autocast("cpu", torch.bfloat16):
            assert_fused(model, leaf(2, 40, 16))


@pytest.mark.parametrize("inside", [False, True])
def test_inference_mode(inside):
    if inside and torch.__version__ < "2.12":
        pytest.skip("stock Inductor and aot_eager crash on this too")
    model = Block()
    with torch.inference_mode(not inside):
        assert_fused(
            torch.inference_mode()(model.forward) if inside else model, torch.randn(2, 40, 16)
        )


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_checkpointing_recomputes_the_same_dropout(compiler):
    def attention(q, k, v):
        return F.dropout((q @ k.mT).masked_fill(ages(24) < 0, -1e9).softmax(-1), 0.4) @ v

    compiled = Compiled(
        lambda *x: checkpoint(attention, *x, use_reentrant=False), compiler=compiler
    )
    q, k, _ = qkv(24)
    v = torch.eye(24).repeat(2, 3, 1, 1).requires_grad_()  # so the output is the dropped weights
    out, cotangent = compiled(q, k, v), torch.randn_like(v)
    assert [site.verified for site in compiled.sites] == [True]
    assert 0.5 < (out != 0).sum() / (2 * 3 * 24 * 25 / 2) < 0.7
    torch.testing.assert_close(torch.autograd.grad(out, v, cotangent)[0], out.mT @ cotangent)


def test_checkpointing_still_saves_activations():
    model, x = nn.Sequential(Block(), nn.GELU(), Block()), leaf(2, 40, 16)

    def saved(function):
        compiled = Compiled(function).matches_eager(x)
        assert [site.verified for site in compiled.sites] == [True, True]
        out = compiled(x)
        return sum(t.numel() for t in out.grad_fn.saved_tensors)

    assert (
        saved(lambda x: checkpoint(model, x, use_reentrant=False).sin())
        < saved(lambda x: model(x).sin()) / 2
    )


def test_graph_breaks_between_sites():
    first, second = Block(), Block()

    def broken(x):
        x = first(x)
        torch._dynamo.graph_break()
        return second(x)

    assert_fused(broken, leaf(2, 40, 16), sites=2)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad


def test_a_custom_backward_beside_the_site_is_kept():
    assert_fused(lambda q, k, v: plain(Reversed.apply(q), k, v) + q, *qkv(), fullgraph=True)


def test_a_custom_backward_inside_the_site_is_kept():
    compiled = Compiled(lambda q, k, v: Reversed.apply(q @ k.mT).softmax(-1) @ v)
    (site,) = compiled.matches_eager(*qkv()).sites
    assert (site.code, "the custom function Reversed" in site.reason) == ("not-row-wise", True)


def test_a_hook_is_kept():
    def hooked(q, k, v):
        q.register_hook(lambda grad: grad * 3)
        return plain(q, k, v)

    assert_fused(hooked, *qkv())


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_data_dependent_numbers(compiler):
    def scaled(q, k, v, x):
        return (q @ k.mT * x.item()).softmax(-1) @ v

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = Compiled(scaled, fullgraph=True, compiler=compiler)
        for x in (0.5, 2.0):
            compiled.matches_eager(*qkv(), torch.tensor(x))
    assert [site.verified for site in compiled.sites] == [True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernal": "tiled"}, "nearest is 'kernel'"),
        ({"max_autotun": True}, "nearest is 'max_autotune'"),
        ({"kernel": "flash"}, "must be one of 'auto', 'triton'"),
        ({"verify": "no"}, "must be one of True, False"),
        ({"logsparse_window": 4}, "needs approximate"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        Compiled(plain, **options)(*qkv())


def test_a_forced_kernel_says_why_it_cannot_run():
    with pytest.raises(Exception, match=f"{KernelUnavailableError.__name__}.*dropout"):
        Compiled(Block(0.1), kernel="sdpa")(leaf(2, 40, 16))


def test_strict_raises_for_a_declined_site():
    with pytest.raises(Exception, match=f"{UnfusedError.__name__}.*cumsum"):
        Compiled(lambda q, k, v: (q @ k.mT).softmax(-1).cumsum(-2) @ v, strict=True)(*qkv())


def test_quiet_by_default_and_told_through_logging(caplog, recwarn):
    assert_fused(plain, *qkv())
    assert not [r for r in caplog.records if r.name == "attn_rewrite"]
    assert not [w for w in recwarn if "attn_rewrite" in w.filename]
    with caplog.at_level(logging.INFO, "attn_rewrite"):
        assert_fused(Block(), leaf(2, 40, 16))
    assert "cpu: scale, causal" in caplog.text


class Traceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.softmax = nn.Linear(8, 8), nn.Softmax(-1)
        self.register_buffer("hidden", ages(37) < 0)

    def forward(self, x):
        scores = self.project(x) @ x.transpose(-2, -1) / math.sqrt(8)
        return {"out": self.softmax(scores.masked_fill(self.hidden, -1e9)) @ x}


def test_the_pass_alone():
    model, x = Traceable(), leaf(2, 37, 8)
    graph, report = attn_rewrite.rewrite(torch.fx.symbolic_trace(model), [x])
    assert [site.verified for site in report.sites] == [True]
    assert "attn_rewrite.attention" in graph.code
    assert "softmax" not in graph.code
    model.hidden[:, 3] = True  # buffers and parameters are shared
    got, want = graph(x)["out"], model(x)["out"]
    torch.testing.assert_close(got, want)
    grads = [torch.autograd.grad(y.square().sum(), [x, model.project.weight]) for y in (got, want)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match="size"):
        graph(torch.randn(1, 74, 8))


def test_a_graph_without_softmax_is_untouched():
    graph = torch.fx.symbolic_trace(lambda x: x.relu())
    assert attn_rewrite.rewrite(graph, [torch.ones(3)])[0] is graph


PROGRAM = """
    import sys, torch
    scale, shift = float(sys.argv[1]), int(sys.argv[2])

    def attention(q):
        hidden = torch.zeros(40, 40, dtype=torch.bool)
        for i in range(8):
            hidden[i, (3 * i + shift) % 40] = True
        return (q @ q.mT * scale).masked_fill(hidden, -1e9).softmax(-1) @ q

    q = torch.randn(2, 40, 8)
    compiled = torch.compile(attention, backend="attn_rewrite", options={"strict": True})
    torch.testing.assert_close(compiled(q), attention(q))
    print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.slow
def test_a_warm_disk_cache_serves_only_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def hits(*args):
        command = [sys.executable, "-c", textwrap.dedent(PROGRAM), *args]
        return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    assert [hits("0.1", "0"), hits("0.1", "0"), hits("0.2", "0")] == [0, 1, 0]
    hits("0.1", "1")  # right with another mask, whether or not the code is reused
