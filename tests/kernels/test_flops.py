"""`FlopCounterMode` counts for fused attention what it counts for eager's."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from attn_rewrite import flash_attention, logsparse_attention, rewrite
from tests.support import WAYS, Fused, ages, leaf, plain, qkv


def causal(q, k, v):
    return (q @ k.mT).masked_fill(ages(q.shape[-2], k.shape[-2]) < 0, -1e9).softmax(-1) @ v


def no_softmax(q, k, v):
    return (q @ k.mT).relu().square() @ v


def frozen_scores(q, k, v):
    return (q @ k.mT).relu().square().detach() @ v


def mixed_heads(q, k, v):
    scores = torch.einsum("bhij,hg->bgij", q @ k.mT, v[0, :, 0, :3])
    return F.dropout(scores.softmax(-1), 0.1) @ v


def inputs():
    return *qkv(90, 70)[:2], leaf(2, 3, 70, 12)


def counted(function, *args):
    """Forward's FLOPs, those of forward and backward, and which of our ops had some."""
    with FlopCounterMode(display=False) as counter:
        out = function(*args)
        forward = counter.get_total_flops()
        out.sum().backward()
    names = map(str, counter.get_flop_counts()["Global"])
    ours = {name.partition(".")[2] for name in names if name.startswith("attn_rewrite")}
    return forward, counter.get_total_flops(), ours


SITE, REGION = ({f"{op}_forward", f"{op}_backward"} for op in ("attention", "chunked"))


@pytest.mark.parametrize(
    ("function", "ops"),
    [
        (plain, SITE),
        (causal, SITE),
        (no_softmax, REGION),
        (frozen_scores, REGION),
        (mixed_heads, REGION),
    ],
)
def test_under_fuse(function, ops):
    args, fused = inputs(), Fused(function, at_any_size=True)
    want = (*counted(function, *args)[:2], ops)
    assert counted(fused, *args) == want  # the first call, whose verification must not count
    assert counted(fused, *args) == want


@pytest.mark.parametrize("function", [flash_attention, logsparse_attention])
def test_the_public_functions_with_grouped_heads(function):
    q, k, v = leaf(2, 6, 90, 8), *inputs()[1:]
    want = counted(plain, q, *(x.repeat_interleave(2, 1) for x in (k, v)))
    assert counted(function, q, k, v) == (*want[:2], SITE)


def test_a_rewritten_graph():
    args = inputs()
    rewritten, _ = rewrite(make_fx(causal)(*args), args)
    assert counted(rewritten, *args) == (*counted(causal, *args)[:2], SITE)


def test_compiled():
    args, compiled = inputs(), WAYS["compile"](causal)
    compiled(*args)
    assert counted(compiled, *args)[:2] == counted(causal, *args)[:2]


@pytest.mark.parametrize("first", ["attn_rewrite", "torch.utils.flop_counter"])
def test_either_may_be_imported_first(first):
    program = (
        f"import sys, {first}\n"
        f"assert 'triton' not in sys.modules or '{first}' != 'attn_rewrite'\n"
        "import attn_rewrite, torch.utils.flop_counter as counter\n"
        "print(sum('attn_rewrite' in str(op) for op in counter.flop_registry))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "4", done.stderr
