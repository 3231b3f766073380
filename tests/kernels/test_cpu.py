"""The CPU kernel: its layouts, its targets, its threads, and the memory that it touches."""

import math
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from attn_rewrite import flash_attention
from attn_rewrite.kernels.cpu import launch, plan, target
from attn_rewrite.kernels.cpu.build import build, generate
from attn_rewrite.kernels.cpu.target import Target
from attn_rewrite.kernels.ops import attend
from attn_rewrite.kernels.registry import choose
from attn_rewrite.spec.expr import KEY, QUERY, load
from tests.kernels import reference
from tests.kernels.cases import (
    BF16,
    CASES,
    F16,
    F32,
    I64,
    SCALED,
    add,
    channels_first,
    heads_last,
)
from tests.kernels.guarded import guard
from tests.kernels.test_equivalence import check, run

pytestmark = pytest.mark.skipif(not target.host().is_supported, reason="needs AVX2 or NEON")

AVX2 = Target(target.host().triple, "haswell", frozenset({"avx2", "fma", "f16c"}))
AMX = Target("x86_64-unknown-linux-gnu", "sapphirerapids", AVX2.features | {"amx-bf16"})
NEON = Target("aarch64-unknown-linux-gnu", "neoverse-n1", frozenset({"neon"}))
NEON_BF16 = Target(NEON.triple, "neoverse-v1", frozenset({"neon", "bf16"}))
VARIED = [
    *("bfloat16", "odd_widths", "left_padding_half", "stored_additive", "softcap", "t5_buckets"),
    *("gathered_table", "dropout", "decoding", "logsparse_composed"),
]


@pytest.fixture
def planning(monkeypatch):
    """Changes the planner's constants, and the threads that it plans for."""

    def change(threads=1, **constants):
        for name, value in constants.items():
            monkeypatch.setattr(plan, name, value)
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        plan.plan_of.cache_clear()

    yield change
    plan.plan_of.cache_clear()


EAGERLY = {"THREAD_WORK": 1, "SPLIT_WORK": 0, "TASKS_PER_THREAD": 0, "SMALL_COPIES": 0}


@pytest.mark.parametrize("few", [0, math.inf], ids=["blocks", "rows"])
@pytest.mark.parametrize("name", CASES)
def test_each_layout_in_bounds_with_keys_split(name, few, planning, monkeypatch):
    case = CASES[name]
    for threads, at_end in (1, True), (5, False):
        with monkeypatch.context() as patch:
            planning(threads, FEW_QUERIES=few, **EAGERLY)
            guard(patch, at_end)
            check("cpu", case.problem(), case.wanted, [reference.numpy_float64])


def seeds():
    return range(*map(int, os.environ.get("ATTN_REWRITE_SEEDS", "0:24").split(":")))


@pytest.mark.parametrize("seed", seeds())
def test_random_extents(seed, planning, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    names = ["causal", "window", "learned_bias", "left_padding", "sink", "dropout", "logsparse"]
    case = CASES[rng.choice(names)]
    lengths = [1, 2, 7, 15, 16, 17, 63, 64, 65, 127, 129, 200, 333]
    case = replace(
        case,
        queries=(queries := rng.choice(lengths)),
        keys=rng.choice([n for n in lengths if n >= queries]),
        width=rng.choice([3, 16, 40, 80, 130]),
        value_width=rng.choice([1, 17, 48, 64, 144]),
        dtype=rng.choice([F32, F32, BF16, F16]),
        k_batch=tuple(rng.choice([1, n]) for n in case.batch),
        alter=rng.choice([case.alter, heads_last, channels_first]),
    )
    constants = EAGERLY if rng.random() < 0.5 else {"THREAD_WORK": 1}
    planning(rng.choice([1, 2, 7]), PANEL_BYTES=rng.choice([1, 2**19]), **constants)
    guard(monkeypatch, at_end=rng.random() < 0.7)
    problem = case.problem()
    check("cpu", replace(problem, q=problem.q / case.width**0.25), case.wanted, [reference.eager])


def test_a_wild_index_stays_in_bounds(monkeypatch):
    case = replace(
        CASES["plain"],
        score=add(SCALED, load(0, F32, load(1, I64, QUERY, KEY))),
        operands=lambda *shape: [torch.zeros(9), torch.randint(-(2**62), 2**62, shape)],
    )
    guard(monkeypatch, at_end=True)
    problem = case.problem()
    out, statistics = launch.forward(problem)
    gradients = launch.backward(problem, out, statistics, torch.ones_like(out), [0])
    torch.testing.assert_close(out, flash_attention(problem.q, problem.k, problem.v))
    assert gradients.operands[0].isfinite().all()


@pytest.mark.skipif(target.host().is_arm, reason="needs AVX2")
@pytest.mark.parametrize("name", VARIED)
def test_on_avx2(name, monkeypatch):
    monkeypatch.setattr(target, "host", lambda: AVX2)
    guard(monkeypatch, at_end=True)
    check("cpu", CASES[name].problem(), CASES[name].wanted)


def assemblies(problem, wanted, processor, monkeypatch):
    """Of forward and backward, which do not run."""
    found = []

    def compile_only(plan, tensors):
        module, _ = generate(launch._prepared(plan, tensors)[0].variant)
        found.append(target.assembly(module, processor))

    monkeypatch.setattr(target, "host", lambda: processor)
    monkeypatch.setattr(launch, "_run", compile_only)
    out, statistics = launch.forward(problem)
    launch.backward(problem, out, statistics, out, wanted)
    return found


@pytest.mark.parametrize(
    ("processor", "name", "instruction"),
    [
        (NEON, "stored_additive", "fmla"),
        (NEON, "bfloat16", "fmla"),
        (NEON, "logsparse_composed", "fmla"),
        (NEON_BF16, "bfloat16", "bfdot"),
    ],
)
def test_it_compiles_for_arm(processor, name, instruction, monkeypatch):
    case = CASES[name]
    forward, backward = assemblies(case.problem(), case.wanted, processor, monkeypatch)
    assert instruction in forward and instruction in backward
    assert "__trunc" not in forward + backward  # a helper that the process need not have


def test_lengths_and_strides_cost_no_compilation():
    def attend(batch, n, transposed=False):
        q = torch.randn(batch, n, 3, 24, requires_grad=True).transpose(1, 2)
        q = q if transposed else q.contiguous()
        flash_attention(q, q, q, causal=True, softcap=7.0).sum().backward()

    attend(1, 20)
    before = build.cache_info().misses
    for args in (2, 33), (1, 64, True), (3, 700):
        attend(*args)
    assert build.cache_info().misses == before


@pytest.mark.parametrize(("queries", "backward"), [(4096, False), (4096, True), (1, False)])
def test_one_head_fills_the_threads(queries, backward, planning):
    planning(threads=16)
    case = replace(CASES["plain"], queries=queries, keys=2**16, width=128, value_width=128)
    assert launch.plan_for(case.problem(), () if backward else None).threads == 16


def test_callers_on_several_threads_get_the_same_bits():
    case = replace(CASES["learned_bias"], batch=(4, 2), queries=200, keys=300, width=20)
    problem = case.problem()
    grad_out = problem.new_output().normal_()

    def results(_):
        torch.set_num_threads(2)
        return run("cpu", problem, grad_out, case.wanted)

    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(4) as pool:  # the first calls compile at once, too
            first, *others = pool.map(results, range(12))
    finally:
        torch.set_num_threads(threads)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    torch.testing.assert_close(first["out"], attend("tiled", problem))


@pytest.mark.parametrize(
    ("name", "changes", "kernel"),
    [
        ("plain", {"dtype": BF16}, "sdpa"),
        ("plain", {"dtype": BF16, "queries": 1}, "cpu"),
        ("plain", {}, "cpu"),
        ("softcap", {"dtype": BF16}, "cpu"),
    ],
)
def test_amx_is_left_to_pytorch(name, changes, kernel, monkeypatch):
    monkeypatch.setattr(target, "host", lambda: AMX)
    assert choose("auto", replace(CASES[name], **changes).problem()) == kernel


def test_without_llvmlite_the_tiled_kernel_serves():
    program = (
        "import sys; sys.modules['llvmlite'] = None\n"
        "import torch, attn_rewrite\n"
        "f = lambda q: (q @ q.mT).tanh().softmax(-1) @ q\n"
        "torch.compile(f, backend='attn_rewrite', options={'compiler': 'aot_eager'})"
        "(torch.randn(2, 9, 4))\n"
        "print(*((site.kernel, site.verified) for site in attn_rewrite.compiled_report().sites))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "('tiled', True)", done.stderr


@pytest.mark.parametrize(("queries", "keys"), [(64, 2**14), (1, 2**14), (2**14, 64)])
def test_long_sums_of_equal_terms_do_not_drift(queries, keys):
    """As over the blank part of an image. Added one at a time, they are off by 2e-4."""
    q, k, v = (torch.randn(1, 2, 1, 32).repeat(1, 1, n, 1) for n in (queries, keys, keys))
    k[:, :, 0] *= 1.1
    v.requires_grad_()
    got = flash_attention(q, k, v)
    want = (q.double() @ k.double().mT / 32**0.5).softmax(-1) @ v.double()
    torch.testing.assert_close(got, want.float(), rtol=2e-5, atol=0)
    gradients = (torch.autograd.grad(x.sum(), v) for x in (got, want))
    torch.testing.assert_close(*gradients, rtol=2e-5, atol=0)


def test_tasks_that_share_a_bias_never_add_to_one_entry(planning):
    planning(4)
    q, bias = (torch.randn(shape, requires_grad=True) for shape in ((4, 2, 128, 16), (128,)))
    plans, run_plan = [], launch._run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_run", lambda *args: (plans.append(args[0]), run_plan(*args)))
        flash_attention(q, q, q, bias=bias).sum().backward()
    ((shape, _),) = plans[-1].gradients.values()
    assert [*shape[:2]] == plans[-1].division.parallel == [4, 2]
