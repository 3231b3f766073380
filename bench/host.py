"""What `fuse` costs the host, beside its targets. Uses the GPU if there is one.

    python -m bench.host

The models are narrow, so that Python and dispatch take most of the time. Without a GPU, Triton's
real launcher runs over a driver that does nothing, so no kernel's own work is counted either way.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from tabulate import tabulate
from torch import Tensor

import attn_rewrite
from bench import measure, models
from bench.work import Work

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
NARROW = {"n_embd": 32, "n_head": 2, "n_inner": 8, "vocab_size": 1000}
NARROW |= {"bos_token_id": 0, "eos_token_id": 0}
SHALLOW, DEEP = 2, 12  # layers

Call = Callable[[], Any]
Line = tuple[str, str, str, bool]  # what was measured, its value, its target, and whether it is met


def host_seconds(call: Call) -> float:
    """The CPU time of one call, without the wait for the device. It counts autograd's thread."""
    getattr(torch, DEVICE).synchronize()
    start = time.process_time()
    call()
    return time.process_time() - start


def interleaved(calls: list[Call], rounds: int) -> list[list[float]]:
    """For each round, the seconds of each call, once all are warm."""
    for call in calls * measure.WARM_CALLS:
        call()
    return [[host_seconds(call) for call in calls] for _ in range(rounds)]


def no_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
    """Stands for attention at almost no cost, and passes a gradient to all three inputs."""
    return torch.addcmul(v, q, k).transpose(1, 2), None


def gpt2(layers: int, attention: str, longest: int) -> torch.nn.Module:
    config = transformers.GPT2Config(n_layer=layers, n_positions=longest, use_cache=False, **NARROW)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention)
    return model.to(DEVICE, DTYPE).eval()


def fused_gpt2(layers: int, longest: int) -> torch.nn.Module:
    # The stand-in driver computes nothing, so there is nothing to verify.
    options = {} if DEVICE == "cuda" else {"kernel": "triton", "verify": False}
    return attn_rewrite.fuse(gpt2(layers, "eager", longest), **options)


def step_of(model: torch.nn.Module, length: int, train: bool) -> Call:
    tokens = torch.randint(1000, (1, length), device=DEVICE)
    work = Work(lambda x: model(x)[0], (tokens,), parameters=tuple(model.parameters()))
    return partial(measure.step, work.function, work, train)


@contextlib.contextmanager
def fused_kernels_only_launched() -> Iterator[None]:
    """Keep the kernels' work off the host, and raise if the block rewrites no attention."""
    known = len(attn_rewrite.compiled_report().sites)
    with contextlib.ExitStack() as stack:
        if DEVICE == "cpu":
            from tests.kernels import driver

            stack.enter_context(driver.card("sm_90"))
        yield
    if not any(site.rewritten for site in attn_rewrite.compiled_report().sites[known:]):
        raise SystemExit("Nothing was fused: try a greater --length.")


def added_to_a_layer(length: int, train: bool, rounds: int) -> Line:
    """A fused layer less one without attention, so eager's own attention calls count against us."""
    stacks = [fused_gpt2(layers, length) for layers in (SHALLOW, DEEP)]
    stacks += [gpt2(layers, "none", length) for layers in (SHALLOW, DEEP)]
    with fused_kernels_only_launched():
        times = interleaved([step_of(model, length, train) for model in stacks], rounds)
    added = statistics.median(
        (fused_deep - fused_shallow) - (bare_deep - bare_shallow)
        for fused_shallow, fused_deep, bare_shallow, bare_deep in times
    )
    ms = 1e3 * added / (DEEP - SHALLOW)
    name = f"added to a layer, {'training' if train else 'inference'}"
    return name, f"{ms:.2f} ms", "at most 0.3 ms", ms <= 0.3


def new_length(length: int, rounds: int) -> Line:
    """The first call at each length, over a later call at that same length."""
    lengths = range(length, length + measure.WARM_CALLS + rounds)
    model, ratios = fused_gpt2(DEEP, lengths[-1]), []
    with fused_kernels_only_launched():
        for n in lengths:
            step = step_of(model, n, train=False)
            first, *_, last = (host_seconds(step) for _ in range(measure.WARM_CALLS))
            ratios.append(first / last)
    ratio = statistics.median(ratios[measure.WARM_CALLS :])
    return "a new length over a known one", f"{ratio:.2f}x", "at most 1.5x", ratio <= 1.5


def speed_beside_eager(name: str, work: Work, rounds: int) -> Line:
    steps = [partial(measure.step, call, work, False) for call in (work.function, work.fused)]
    speed = statistics.median(eager / fused for eager, fused in interleaved(steps, rounds))
    return name, f"{speed:.2f}x eager", "at least 0.95x", speed >= 0.95


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.host", description=__doc__)
    parser.add_argument("--rounds", type=int, default=41, help="turns that each model takes")
    parser.add_argument(
        "--length", type=int, default=4096 if DEVICE == "cuda" else 512, help="long enough to fuse"
    )
    options = parser.parse_args()
    length, rounds = options.length, options.rounds
    torch.set_num_threads(1)  # idle threads spin, which CPU time would count
    torch.set_flush_denormal(True)  # the stand-in driver leaves results unset
    transformers.AttentionInterface.register("none", no_attention)
    short = models.transformer("gpt2", DEEP, 1, 32, DTYPE, DEVICE, **NARROW)
    decoding = models.decoding(DEEP, 16, DTYPE, DEVICE, **NARROW)
    lines = [
        added_to_a_layer(length, False, rounds),
        added_to_a_layer(length, True, rounds),
        new_length(length, rounds),
        speed_beside_eager(f"{DEEP} layers at length 32", short, rounds),
        speed_beside_eager(f"{DEEP} layers decoding", decoding, rounds),
    ]
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "a stand-in driver"
    print(f"Narrow GPT-2 on {device}, torch {torch.__version__}, fused at length {length}\n")
    rows = [(*cells, "yes" if met else "NO") for *cells, met in lines]
    print(tabulate(rows, ["host time", "median", "target", "met"], "github"))


if __name__ == "__main__":
    main()
