"""One row: every peer checked, then timed in turns."""

import statistics
import time
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

import attn_rewrite
from attn_rewrite.report.memory.measure import measure
from bench.limit import multiply_add_limit
from bench.work import Function, Work

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}  # of the error's norm to the result's
SAMPLE_SECONDS = 0.02  # quick calls are timed in bursts this long
WARM_CALLS = 4  # `fuse` learns from its first calls


def peers(work: Work, device: str, only: Collection[str] = ()) -> dict[str, Function]:
    build = partial(torch.compile, work.function, dynamic=False)
    found = {"eager": work.function, **work.ports, "inductor": build()}
    ours = build(backend="attn_rewrite", options={"strict": True})

    def noting_kernel(*args: Tensor) -> Tensor:
        out = ours(*args)
        work.kernel = work.kernel or attn_rewrite.compiled_report().sites[-1].kernel
        return out

    found["ours"] = noting_kernel
    # A module would be fused in place, for every peer.
    found["fuse"] = work.fused or attn_rewrite.fuse(partial(work.function), strict=True)
    if device == "cuda":
        found["triton"] = build(
            backend="attn_rewrite", options={"strict": True, "kernel": "triton"}
        )
    only = only or found.keys() - (set() if work.fused else {"fuse"})
    return {name: function for name, function in found.items() if name in only}


def row(
    work: Work, functions: dict[str, Function], train: bool, device: str, rounds: int
) -> dict[str, Any]:
    """By peer: the median and quartiles in ms and the peak in bytes, or why there are none."""
    results: dict[str, Any] = {}
    steps: dict[str, Callable[[], Any]] = {}
    reference = None
    for name, function in functions.items():
        call = partial(step, function, work, train)
        try:
            got = call()
            if name not in work.unchecked:
                reference = reference or got
                _check(work, got, reference)
            del got
            for _ in range(WARM_CALLS - 1):
                call()
            results[name] = {"peak": measure(call, torch.device(device))[0]}
        except Exception as error:
            exhausted = isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)
            results[name] = {"failed": "out of memory" if exhausted else str(error).strip()[:160]}
            continue
        steps[name] = call
    if "ours" in steps:
        results["ours"]["kernel"] = work.kernel
    del reference

    calls = {name: int(SAMPLE_SECONDS / seconds(call, device)) + 1 for name, call in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, call in steps.items():
            times[name].append(1e3 * seconds(call, device, calls[name]))
    for name, samples in times.items():
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        results[name] |= {"ms": round(median, 4), "quartiles": [round(low, 4), round(high, 4)]}
        if work.flops:  # backward has five products to forward's two
            results[name]["tflops"] = round(work.flops * (3.5 if train else 1) / median / 1e9, 4)
    return results


def seconds(call: Callable[[], Any], device: str, calls: int = 1) -> float:
    wait = getattr(torch, device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    wait()
    return (time.perf_counter() - start) / calls


def ceiling(dtype: torch.dtype, device: str) -> float:
    """In TFLOP/s: a CPU's multiply-add limit, or a GPU's rate on a large matrix product."""
    if device == "cpu":
        return round(multiply_add_limit(dtype), 4)
    n = 8192
    a = torch.randn(n, n, dtype=dtype, device=device)
    return round(2 * n**3 / min(seconds(lambda: a @ a, device) for _ in range(8)) / 1e12, 4)


def step(function: Function, work: Work, train: bool) -> list[Tensor]:
    with torch.set_grad_enabled(train):
        out = function(*work.args)
    if not train:
        return [out]
    sources = [x for x in (*work.args, *work.parameters) if x.requires_grad]
    cotangent = _cotangent(out.shape, out.dtype, out.device)
    return [out.detach(), *torch.autograd.grad(out, sources, cotangent, materialize_grads=True)]


@lru_cache(1)
def _cotangent(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.linspace(-1, 2, shape[-1], device=device).to(dtype).expand(shape).contiguous()


def _check(work: Work, got: list[Tensor], want: list[Tensor]) -> None:
    def norm(xs: Any) -> float:
        return sum(x.float().norm().item() ** 2 for x in xs) ** 0.5

    def distance(xs: list[Tensor], ys: list[Tensor]) -> float:
        return norm(x.float() - y for x, y in zip(xs, ys, strict=True))

    if work.without_dropout:  # streams differ, but each strays equally far from the mean
        mean = step(work.without_dropout, work, len(got) > 1)
        error, allowed = abs(distance(got, mean) / distance(want, mean) - 1), 0.1
    else:
        parts = [slice(1), slice(1, None)][: len(got)]  # the output, then all gradients
        error = max(distance(got[part], want[part]) / norm(want[part]) for part in parts)
        allowed = TOLERANCE[got[0].dtype]
    if not error <= allowed:
        raise ValueError(f"wrong result: relative error {error:.1e}")
