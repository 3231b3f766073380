"""On peaked weights, verification passes sound kernels and still catches faulty ones.

ATTN_REWRITE_SEEDS=start:stop tries more inputs: every fourth seed, on each site.
"""

import dataclasses
import random

import pytest
import torch

from attn_rewrite import trial
from attn_rewrite.kernels.cpu import kernel as cpu
from attn_rewrite.verify.check import check
from tests.graph.programs import SEEDS
from tests.support import Compiled, ages, break_kernels, leaf, qkv

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def unscaled(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def causal(q, k, v):
    return (q @ k.mT / 3).masked_fill(ages(q.shape[-2]) < 0, -1e4).softmax(-1) @ v


def with_table(q, k, v, table):
    bias = table[ages(q.shape[-2], k.shape[-2]).clamp(-2, 2) + 2]
    return (q @ k.mT * 0.7 + bias).softmax(-1) @ v


# The function, and its queries, keys and width
SITES = {
    "small": (unscaled, 12, 12, 8),
    "two_queries": (unscaled, 2, 40, 64),
    "wide": (unscaled, 70, 70, 128),
    "causal": (causal, 70, 70, 32),
    "table": (with_table, 5, 33, 16),
}


def checker(monkeypatch, name, dtype, kernel):
    """Trace a site once. Returns a function that verifies it on inputs of size `gain`."""
    function, queries, keys, width = SITES[name]
    args = qkv(queries, keys, (2,), width, dtype)
    if function is with_table:
        args += (leaf(5, dtype=dtype),)
    calls = []
    monkeypatch.setattr(trial, "check", lambda *args: calls.append(args) or check(*args))
    compiled = Compiled(function, kernel=kernel)
    compiled(*args)
    assert [site.verified for site in compiled.sites] == [True]
    ((fusion, values, *rest),) = calls

    def verdict(seed, gain, keys_are_queries=False):
        torch.manual_seed(seed)
        peaked = {node: torch.randn(x.shape) * gain for node, x in values.items()}
        if keys_are_queries and queries == keys:  # every row is then one-hot
            (term,) = fusion.site.terms
            peaked[term.k.node] = peaked[term.q.node].mT
        return check(fusion, {node: x.to(dtype) for node, x in peaked.items()}, *rest)

    return verdict


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "kernel"), [*((name, "auto") for name in SITES), ("small", "sdpa"), ("table", "tiled")]
)
def test_no_false_alarm(monkeypatch, name, kernel, dtype):
    verdict = checker(monkeypatch, name, dtype, kernel)
    verdicts = {}
    for seed in SEEDS[::4]:
        rng = random.Random(seed)
        verdicts[seed] = verdict(seed, 2 ** rng.uniform(0, 4), keys_are_queries=rng.random() < 0.4)
    assert {seed: str(x.difference) for seed, x in verdicts.items() if not x.passed} == {}


def test_no_false_alarm_on_triton(monkeypatch):
    """It recomputes weights from one logsumexp, which is coarse beside scores in the thousands."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("CPU tensors need the interpreter")
    verdict = checker(monkeypatch, "two_queries", torch.float32, "triton")
    assert [seed for seed in SEEDS[::20] if not verdict(seed, gain=12).passed] == []


def scaled_output(size):
    def forward(problem):
        out, statistics = cpu.forward(problem)
        return out * (1 + size), statistics

    return {"forward": forward}


def scaled_gradient(of):
    def fault(size):
        def backward(*args):
            grads = cpu.backward(*args)
            return dataclasses.replace(grads, **{of: getattr(grads, of) * (1 + size)})

        return {"backward": backward}

    return fault


def wrong_row_term(size):
    """The very error that rounding is allowed to make, only larger."""
    return {"backward": lambda problem, out, *rest: cpu.backward(problem, out * (1 + size), *rest)}


FAULTS = {
    "output": scaled_output,
    "dq": scaled_gradient("q"),
    "dk": scaled_gradient("k"),
    "dv": scaled_gradient("v"),
    "row_term": wrong_row_term,
}


in_the_cpu_kernel = pytest.mark.skipif(bool(cpu.host_obstacle()), reason="needs the CPU kernel")


@in_the_cpu_kernel
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("dtype", "gain", "size"), [(torch.float32, 6, 2e-3), (torch.float16, 2, 0.1)]
)
def test_a_planted_fault_is_caught(monkeypatch, fault, dtype, gain, size):
    verdict = checker(monkeypatch, "causal", dtype, "cpu")
    break_kernels(monkeypatch, **FAULTS[fault](size))
    assert [seed for seed in range(10) if verdict(seed, gain).passed] == []


@in_the_cpu_kernel
@pytest.mark.parametrize("fault", ["output", "dv", "row_term"])  # dQ and dK are zero here
def test_a_planted_fault_is_caught_on_one_hot_rows(monkeypatch, fault):
    verdict = checker(monkeypatch, "small", torch.float32, "cpu")
    break_kernels(monkeypatch, **FAULTS[fault](2e-3))
    assert [seed for seed in range(10) if verdict(seed, 6, keys_are_queries=True).passed] == []
