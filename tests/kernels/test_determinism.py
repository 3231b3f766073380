"""Under `torch.use_deterministic_algorithms`, results repeat bit for bit."""

import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch

from attn_rewrite import flash_attention, logsparse_attention
from attn_rewrite.kernels import sdpa
from attn_rewrite.kernels.registry import KERNELS, choose
from attn_rewrite.kernels.triton import tiles
from tests.kernels import test_choice
from tests.kernels.cases import CASES
from tests.kernels.test_equivalence import check, run
from tests.support import Compiled, Fused, ages, assert_close, largest_allocation, leaf, qkv

pytestmark = pytest.mark.usefixtures("small_tiles", "quick_interpreter")


@contextmanager
def deterministic(warn_only=False):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture
def shuffled_programs(monkeypatch):
    """Triton's interpreter runs a launch's programs in a new order each time, as a GPU does."""
    builder = pytest.importorskip("triton.runtime.interpreter").interpreter_builder
    set_size, set_position, order = builder.set_grid_dim, builder.set_grid_idx, []

    def shuffle(x, y, z):
        order[:] = torch.randperm(x).tolist()
        set_size(x, y, z)

    monkeypatch.setattr(builder, "set_grid_dim", shuffle)
    monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: set_position(order[x], y, z))


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def biased(q, k, v, bias):
    return (q @ k.mT * 0.3 + bias).softmax(-1) @ v


def by_name(function, q, k, v, bias, **options):
    return function(q, k, v, bias=bias, scale=0.3, **options)


def gradients(attention, args):
    return torch.autograd.grad(attention(*args).square().sum(), args)


def repeats(step):
    first = step()
    return all(all(map(torch.equal, first, step())) for _ in range(2))


WAYS = {
    "compile": lambda: Compiled(biased, kernel="triton"),
    "fuse": lambda: Fused(biased, at_any_size=True, kernel="triton"),
    "flash": lambda: partial(by_name, flash_attention, kernel="triton"),
    "logsparse": lambda: partial(by_name, logsparse_attention, kernel="triton"),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_switch_acts_after_the_first_call(way, triton_device, shuffled_programs):
    args = [x.detach().to(triton_device).requires_grad_() for x in (*qkv(20, batch=(3,)), leaf(20))]
    step = partial(gradients, WAYS[way](), args)
    usual = step()
    with deterministic():
        assert repeats(step)
        for got, want in zip(step(), usual, strict=True):
            assert_close(got, want, 1e-5)


def test_warn_only_repeats_and_is_silent_even_if_set_after_forward(
    triton_device, shuffled_programs
):
    args = [x.detach().to(triton_device).requires_grad_() for x in (*qkv(20, batch=(3,)), leaf(20))]
    loss = by_name(flash_attention, *args, kernel="triton").square().sum()
    step = partial(torch.autograd.grad, loss, args, retain_graph=True)
    assert loss.is_cuda or not repeats(step)  # or these tests could not fail
    with deterministic(warn_only=True), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert repeats(step)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.wanted])
def test_tritons_gradients_stay_right(name, triton_device):
    pytest.importorskip("triton")
    with deterministic():
        check("triton", CASES[name].problem(triton_device), CASES[name].wanted)


def test_tritons_backward_stores_no_scores():
    case = replace(CASES["t5_buckets"], queries=600, keys=600)
    problem = case.problem()
    saved = *KERNELS["tiled"].forward(problem), problem.new_output().normal_(), case.wanted
    with deterministic():
        largest = largest_allocation(lambda: KERNELS["triton"].backward(problem, *saved))
    assert largest < problem.q.shape[:-1].numel() * problem.keys  # one byte for each score


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        *(("cpu", x) for x in ("t5_buckets", "learned_scale_and_key_bias", "grouped_heads")),
        ("sdpa", "plain"),
        ("tiled", "t5_buckets"),
    ],
)
def test_threads_of_a_cpu(kernel, name, four_threads):
    case = replace(CASES[name], queries=600, keys=600)
    problem = case.problem()
    grad_out = problem.new_output().normal_()
    with deterministic():
        assert repeats(lambda: run(kernel, problem, grad_out, case.wanted).values())


def test_a_region_that_reads_a_table(four_threads):
    def attention(q, k, v, table):
        return (q @ k.mT + table[ages(400).abs() % 7]).relu().square() @ v

    fused, args = Compiled(attention), (*qkv(400, batch=(2,)), leaf(7))
    gradients(fused, args)
    assert [site.kernel for site in fused.sites] == ["chunked"]
    with deterministic():
        assert repeats(partial(gradients, fused, args))


@pytest.mark.parametrize(("capability", "kernel"), [((9, 0), "triton"), ((7, 5), "tiled")])
def test_under_warn_only_pytorchs_gpu_kernels_give_way(capability, kernel, monkeypatch):
    """They would only warn."""
    pytest.importorskip("triton")
    problem = test_choice.problem("causal", "cuda")
    monkeypatch.setattr(tiles, "is_present", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    monkeypatch.setattr(sdpa, "_asked", lambda *_: test_choice.CUDNN.value)
    assert choose("auto", problem) == "sdpa"
    with deterministic(warn_only=True):
        assert choose("auto", problem) == kernel
