"""Each call follows the `sdpa_kernel` context that it runs in. Eager's own ignores it."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attn_rewrite import flash_attention
from attn_rewrite.kernels import sdpa
from attn_rewrite.kernels.kernel import Speed
from attn_rewrite.kernels.registry import KERNELS
from attn_rewrite.kernels.triton import tiles
from tests.support import Compiled, Fused, ages, assert_close, qkv

FLASH, MATH, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION
FORWARD = "aten::_scaled_dot_product_flash_attention_for_cpu"
PYTORCHS = {FORWARD, f"{FORWARD}_backward"}
OURS = {"attn_rewrite::attention_forward", "attn_rewrite::attention_backward"}


def causal(q, k, v):
    return (q @ k.mT / 3).masked_fill(ages(q.shape[-2]) < 0, -math.inf).softmax(-1) @ v


def by_name(**options):
    return partial(flash_attention, causal=True, scale=1 / 3, **options)


WAYS = {
    "compile": partial(Compiled, causal),
    "fuse": partial(Fused, causal, at_any_size=True),
    "function": by_name,
    "compiled function": lambda **options: torch.compile(by_name(**options), backend="aot_eager"),
}


def kernels_run(attention, forward=None, backward=None):
    """The attention ops in one step, with only the given backend on in each pass."""
    args = qkv()
    with torch.profiler.profile() as profile:
        with nullcontext() if forward is None else sdpa_kernel(forward):
            out = attention(*args)
        with nullcontext() if backward is None else sdpa_kernel(backward):
            gradients = torch.autograd.grad(out.square().sum(), args)
    want = causal(*args)
    wanted = want, *torch.autograd.grad(want.square().sum(), args)
    for a, b in zip((out, *gradients), wanted, strict=True):
        assert_close(a, b, 1e-5)
    names = {event.name() for event in profile.profiler.kineto_results.events()}
    return {name for name in names if name in OURS or name.startswith("aten::_scaled_dot_product")}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The CPU takes a GPU's route: PyTorch's public call, wherever that would be fused."""
    leading = sdpa.KERNEL._replace(
        obstacle=sdpa.backend_obstacle,
        speed=lambda problem: Speed.VENDOR,
        composite=sdpa.through_public_call,
    )
    monkeypatch.setitem(KERNELS, "sdpa", leading)
    monkeypatch.setattr(tiles, "is_present", lambda device: True)
    sdpa._asked.cache_clear()
    yield
    sdpa._asked.cache_clear()


@pytest.mark.parametrize("way", WAYS)
def test_on_a_cpu_backward_matches_its_forward(way):
    attention = WAYS[way](kernel="sdpa")
    kernels_run(attention)  # compiles and verifies
    assert kernels_run(attention, forward=MATH) == OURS
    assert kernels_run(attention, backward=MATH) == OURS | PYTORCHS


@pytest.mark.parametrize("way", WAYS)
def test_on_a_gpus_route_scores_are_never_stored(way, as_on_a_gpu):
    attention = WAYS[way]()
    assert kernels_run(attention) == PYTORCHS
    for allowed in MATH, CUDNN:  # the second leaves a CPU no kernel at all
        assert kernels_run(attention, forward=allowed) == OURS
    assert kernels_run(attention, forward=FLASH, backward=MATH) == PYTORCHS
    assert kernels_run(attention) == PYTORCHS


@pytest.mark.parametrize("way", ["compile", "function", "compiled function"])
def test_a_first_call_in_a_context_decides_nothing_for_later_ones(way, as_on_a_gpu):
    attention = WAYS[way]()
    assert kernels_run(attention, forward=MATH) == OURS
    assert kernels_run(attention) == PYTORCHS


@pytest.mark.parametrize("allowed", [MATH, CUDNN], ids=["math", "none"])
@pytest.mark.parametrize("inner", [causal, by_name()], ids=["written out", "by name"])
def test_a_context_inside_compiled_code(inner, allowed, as_on_a_gpu):
    def attention(*args):
        with sdpa_kernel(allowed):
            return inner(*args)

    compiled = Compiled(attention).matches_eager(*qkv())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert kernels_run(compiled) >= OURS  # and not the math kernel's steps
