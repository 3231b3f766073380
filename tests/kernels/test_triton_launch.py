"""What the Triton kernels skip, and how they are launched."""

import gc
import math
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.multiprocessing.reductions import StorageWeakRef

from attn_rewrite.kernels import keeping, ops
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.schedule.band import far_diagonals
from attn_rewrite.kernels.triton import division, tiles
from attn_rewrite.kernels.triton import kernel as registered
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.expr import AGE, load
from tests.kernels import reference
from tests.kernels.cases import CASES, HEAD, HINT, SCALED, add, powers_of_two, t5_bucket
from tests.kernels.test_equivalence import assert_agree, check, run
from tests.support import Compiled, qkv

pytest.importorskip("triton")
from triton.runtime.errors import OutOfResources

from attn_rewrite.kernels.triton import checksum, descriptors, flash, launch, prepass, script

pytestmark = pytest.mark.usefixtures("small_tiles", "quick_interpreter")


@pytest.fixture
def launches(monkeypatch):
    """Each launch's kernel name, grid and last argument, which is the plan."""
    seen, original = [], script.launcher

    def recording(kernel, grid, arguments, options):
        run, entry = original(kernel, grid, arguments, options), (kernel.fn.__name__, grid)
        return lambda *given: (seen.append((*entry, given[-1])), run(*given))

    monkeypatch.setattr(script, "launcher", recording)
    return seen


@pytest.mark.parametrize(
    ("name", "key", "query"),
    [
        ("causal", 0.99, 0.1),
        ("window", 0.01, 0.99),
        ("padding", 0.99, 0.5),
        ("stored_causal", 0.99, 0.1),
        ("logsparse", 0.28, 0.99),
        ("logsparse_stored", 0.28, 0.99),
    ],
)
def test_hidden_blocks_are_never_read(name, key, query, triton_device):
    """NaN in a key or a query would reach any row whose block met it, as 0 * NaN."""
    length = 150 if triton_device == "cpu" else 1500
    problem = replace(CASES[name], queries=length, keys=length).problem(triton_device)
    if name == "logsparse_stored":
        problem = replace(problem, spec=replace(problem.spec, diagonals=(*HINT, 256, 512, 1024)))
    key, query = int(key * length), int(query * length)
    grad_out = problem.new_output().normal_()
    clean = run("triton", problem, grad_out)

    planted = problem.v.clone()
    planted[0, :, key] = math.nan
    results = run("triton", replace(problem, v=planted), grad_out)
    for result in "out", "q":
        assert torch.equal(results[result][0, :, query], clean[result][0, :, query])

    grad_out[0, :, query] = math.nan
    results = run("triton", problem, grad_out)
    assert torch.equal(results["v"][0, :, key], clean["v"][0, :, key])


def test_a_changed_mask_takes_effect_at_once(triton_device):
    problem = CASES["logsparse_stored"].problem(triton_device)
    ops.attend("triton", problem)
    problem.operands[0].data[90:, 3] = True
    check("triton", problem)


def test_buckets_have_eagers_edges(launches, triton_device):
    bias = load(0, torch.float32, t5_bucket(AGE, limit=128), HEAD)
    case = replace(CASES["t5_buckets"], score=add(SCALED, bias), queries=9, keys=140)
    check("triton", case.problem(triton_device), case.wanted, [reference.eager])
    assert any(table.by_torch for table in launches[-1][2].program.tables)


def test_few_queries_split_the_keys(launches, triton_device):
    check("triton", replace(CASES["decoding"], keys=600).problem(triton_device))
    assert [name for name, _, _ in launches[:2]] == ["attend", "combine"]
    assert launches[0][1][1] > 1


@pytest.mark.parametrize("processors", [1, 1000])
def test_grouped_heads_are_summed_in_the_kernel_or_after_it(processors, monkeypatch, triton_device):
    family = tiles.card_of(torch.device(triton_device)).family
    monkeypatch.setattr(tiles, "card_of", lambda _: tiles.Card(family, processors))
    check("triton", CASES["grouped_heads"].problem(triton_device))


@pytest.mark.parametrize("name", ["grouped_heads", "left_padding", "stored_starved", "heads_last"])
def test_tensor_descriptors(name, launches, monkeypatch, triton_device):
    if tiles.card_of(torch.device(triton_device)).family != "sm_90":
        pytest.skip("needs Hopper")
    monkeypatch.setattr(descriptors, "MIN_PAIRS", 1)
    check("triton", replace(CASES[name], dtype=torch.float16, width=24).problem(triton_device))
    assert launches[-1][2].uses_tma


def test_tiles_shrink_until_they_fit_and_stay_shrunk(monkeypatch, triton_device):
    tried, original = [], script.launcher

    def short_of_memory(kernel, grid, arguments, options):
        if hasattr(plan := arguments[-1], "own"):
            tried.append(plan)
            if plan.own > 16:
                raise OutOfResources(2, 1, "shared memory")
        return original(kernel, grid, arguments, options)

    monkeypatch.setattr(script, "launcher", short_of_memory)
    monkeypatch.setattr(launch, "_replacements", {})
    problem = CASES["stored_causal"].problem(triton_device)
    check("triton", problem)
    tried.clear()
    script._scripts.clear()
    ops.attend("triton", problem)
    assert len(tried) == 1


def test_few_shrunk_tiles_are_remembered(monkeypatch, triton_device):
    original = script.launcher

    def short_of_memory(kernel, grid, arguments, options):
        if getattr(arguments[-1], "own", 0) > 16:
            raise OutOfResources(2, 1, "shared memory")
        return original(kernel, grid, arguments, options)

    monkeypatch.setattr(script, "launcher", short_of_memory)
    monkeypatch.setattr(launch, "_replacements", dict.fromkeys(range(1024)))
    check("triton", replace(CASES["causal"], queries=20, keys=20).problem(triton_device))
    assert 0 < len(launch._replacements) < 1024


def test_tiles_that_fault_are_never_launched(launches, monkeypatch, triton_device):
    if tiles.card_of(torch.device(triton_device)).family != "sm_90":
        pytest.skip("needs Hopper")
    monkeypatch.setattr(tiles, "choose", lambda *_, **__: tiles.Tiles(64, 16, 1, 8))
    monkeypatch.setattr(launch, "_replacements", {})
    check("triton", replace(CASES["causal"], width=128, value_width=128).problem(triton_device))
    assert {plan.own for _, _, plan in launches} == {32}


def test_grouped_heads_decode_in_one_block(launches, triton_device):
    case = replace(CASES["grouped_heads"], queries=1, keys=40)
    problem = case.problem(triton_device)
    check("triton", problem)
    assert launches[0][2].packed
    assert launches[0][1][0] == math.prod(problem.k.shape[:-2]) < math.prod(problem.batch)


def test_layers_and_backward_share_one_pre_pass(launches, triton_device):
    def layers(q, k, v, mask):
        for scale in (0.1, 0.2, 0.3):
            q = (q @ k.mT * scale).masked_fill(mask[None, :40, :40], -math.inf).softmax(-1) @ v
        return q

    args = [x.detach().to(triton_device).requires_grad_() for x in qkv(40, batch=(2,))]
    args.append(torch.ones(50, 50, dtype=torch.bool, device=triton_device).triu(1))
    fused = Compiled(layers, kernel="triton", strict=True).matches_eager(*args)
    launches.clear()
    fused(*args).sum().backward()
    assert [name for name, _, _ in launches].count("classify_panels") == 1


def test_a_script_serves_other_tensors_and_keeps_none(triton_device):
    problem = replace(CASES["causal"], queries=40, keys=40).problem(triton_device)
    same = problem.q.clone()
    ops.attend("triton", replace(problem, q=same, k=same))
    gone = StorageWeakRef(same.untyped_storage())
    del same
    gc.collect()
    assert gone.expired()
    ops.attend("triton", replace(problem, k=problem.k.contiguous()))
    assert len(script._scripts) == 1
    check("triton", problem)


def test_cohorts_cover_a_batch_that_they_do_not_divide(monkeypatch, triton_device):
    monkeypatch.setattr(division, "cohort", lambda problem: 2)
    check("triton", replace(CASES["causal"], batch=(1, 5)).problem(triton_device))


def test_both_checksums_agree(triton_device):
    words = torch.randint(-(2**31), 2**31, (5001,), dtype=torch.int32)
    found = checksum.checksum(words.to(triton_device), keeping._MIXERS)
    assert found.item() == keeping._checksum(words).item()


def far_apart(x, axis):
    """`x` in sparsely used storage, with offsets along `axis` that pass 2^31."""
    strides = list(x.stride())
    strides[axis] = 16 * (2**27 // (x.shape[axis] - 2) + 1)
    # Only the pages that are written take memory on a CPU.
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)


@pytest.mark.parametrize(
    ("name", "axis"), [("q", -2), ("k", -1), ("v", -2), ("v", 0), ("operand", 0), ("operand", 1)]
)
def test_offsets_past_31_bits(name, axis, triton_device):
    case = replace(CASES["stored_causal"], batch=(3, 1), queries=20, keys=20)
    near = case.problem(triton_device)
    if name == "operand":
        far = replace(near, operands=[far_apart(near.operands[0], axis)])
    else:
        far = replace(near, **{name: far_apart(getattr(near, name), axis)})
    grad_out = near.new_output().normal_()
    assert_agree(run("triton", far, grad_out), reference.eager(near, grad_out, ()), case.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["left_padding", "stored_starved", "t5_buckets", "logsparse"])
def test_cuda_graph_capture(name):
    case = CASES[name]
    problem = case.problem("cuda", stretch=5)
    grad_out = problem.new_output().normal_()

    def step():
        mapped = prepass.with_block_map(problem)
        out, statistics = flash.forward(mapped)
        return out, flash.backward(mapped, out, statistics, grad_out, case.wanted).k

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    problem.q.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step())


def test_far_diagonals():
    def far(rule, length):
        age = torch.arange(1 - length, length, dtype=torch.int32)
        return far_diagonals(age[rule(age)])

    assert far(powers_of_two, 1000) == (128, 256, 512)
    assert far(lambda age: powers_of_two(age.abs()), 300) == (-256, -128, 128, 256)
    assert far(lambda age: age >= 0, 1000) == ()
    assert far(lambda age: age % 3 == 0, 1000) == ()
    assert far(lambda age: age > 5000, 1000) == ()
    assert far(lambda age: age % 100 == 0, 10_000) == ()  # more than a kernel takes


def test_obstacles(monkeypatch):
    def obstacle(device="cpu", dtype=torch.float32, width=64):
        q = torch.empty(1, 8, width, dtype=dtype, device=device)
        return registered.obstacle(Problem(Attention(SCALED, CASES["plain"].weight), q, q, q))

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert obstacle() is None
    assert "float64" in obstacle(dtype=torch.float64)
    assert "257" in obstacle(width=257)
    assert "NVIDIA" in obstacle("meta")
    monkeypatch.delenv("TRITON_INTERPRET")
    assert "TRITON_INTERPRET=1" in obstacle()
    with FakeTensorMode(shape_env=ShapeEnv()):
        assert obstacle("cuda") is None
