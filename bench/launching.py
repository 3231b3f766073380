"""What the Triton kernels cost the host: the time of a call, and compilations. Needs no GPU.

    python -m bench.launching

Triton's real launcher runs over a driver that does nothing, so its own time is left out.
"""

import timeit
from collections.abc import Callable, Iterator
from functools import partial
from time import thread_time

import torch
import triton
import triton.language as tl
from tabulate import tabulate

from attn_rewrite import flash_attention
from attn_rewrite.kernels.triton import flash, prepass
from bench.variants import problem_of
from tests.kernels import driver

LENGTHS = range(1, 301)
_empty = partial(torch.empty, dtype=torch.bfloat16)
_attend = partial(flash_attention, kernel="triton")


@triton.jit
def trivial(source, target, n):
    tl.store(target, tl.load(source) + n)


def _decode(n: int) -> None:
    _attend(_empty(2, 8, 1, 64), _empty(2, 2, n, 64), _empty(2, 2, n, 64), causal=True)


def _train(stored: bool, n: int) -> None:
    q, k, v = (_empty(2, 12, n, 64, requires_grad=True) for _ in "qkv")
    mask = torch.empty(2, 1, n, n, dtype=torch.bool) if stored else None
    out = _attend(q, k, v, mask=mask, causal=not stored)
    out.backward(torch.empty_like(out))


SWEEPS = {
    "decoding": _decode,
    "causal training": partial(_train, False),
    "training with a stored mask": partial(_train, True),
}


def compilations() -> dict[str, int]:
    counts = {}
    for name, step in SWEEPS.items():
        with driver.card("sm_90"), driver.counted() as names:
            for n in LENGTHS:
                step(n)
        counts[name] = len(names)
    return counts


def _seconds(call: Callable[[], object]) -> float:
    call()
    return min(timeit.repeat(call, timer=thread_time, repeat=15, number=100)) / 100


def host_times() -> Iterator[dict[str, object]]:
    """Through the registered ops, as compiled code calls them."""
    ops, x = torch.ops.attn_rewrite, torch.empty(4)
    unit = _seconds(lambda: trivial[(1,)](x, x, 3))
    for variant, length in (
        ("causal", 128),
        ("causal", 1024),
        ("stored mask", 128),
        ("decoding", 2048),
    ):
        given = problem_of(variant, torch.bfloat16, 64, length, "cpu", batch=(1, 4))
        p = prepass.with_block_map(given)
        inputs = "triton", p.spec.literal, p.q, p.k, p.v, None, list(p.operands), [], []
        out, statistics = flash.forward(p)
        calls = {
            "forward": partial(ops.attention.default, *inputs),
            "backward": partial(ops.attention_backward.default, *inputs, out, statistics, out, []),
            "pre-pass": None if p is given else partial(prepass.with_block_map, given),
        }
        if variant == "decoding":  # its backward sums on the device, which here is the host
            calls["backward"] = None
        times = {name: call and _seconds(call) / unit for name, call in calls.items()}
        yield {"work": variant, "length": length, **times}


def main() -> None:
    print(f"Triton {triton.__version__}\n\nHost time, in launches of a trivial kernel\n")
    with driver.card("sm_90"):
        print(tabulate(list(host_times()), "keys", "github", ".1f"))
    print(f"\nCompilations over lengths {LENGTHS[0]} to {LENGTHS[-1]}\n")
    print(tabulate(compilations().items(), ["work", "kernels"], "github"))


if __name__ == "__main__":
    main()
