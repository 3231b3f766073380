"""One call of the model, original or rewritten: measured on real tensors or predicted on fakes."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from attn_rewrite.entry.fuse import fused
from attn_rewrite.inspection.capture import Capture, compiled, silenced
from attn_rewrite.inspection.workload import Workload
from attn_rewrite.internals import dispatch, dynamo
from attn_rewrite.options import Options
from attn_rewrite.report.data import SiteReport
from attn_rewrite.report.memory.ledger import Ledger
from attn_rewrite.report.memory.measure import measure
from attn_rewrite.report.report import Report


class NeedsValuesError(RuntimeError):
    """Fake tensors could not run the model, where real ones might."""


@dataclass(frozen=True)
class Run:
    peak: int  # in bytes, weights and inputs included
    sites: list[SiteReport] = field(default_factory=list)
    outputs: dict[str, Tensor] = field(default_factory=dict)  # of a real run, on the CPU
    random: bool = False  # whether a real run drew random numbers
    graphs: int = 0  # into how many Dynamo cut the model
    whole: bool = True  # whether Dynamo captured all of it in one
    seconds: float | None = None  # of a real run
    guessed: bool = False  # whether a fake run branched on values
    calls: int = 0  # how many ops it made
    sizes: list[int] = field(default_factory=list)  # and what they allocated


def measured(
    workload: Workload, capture: Capture | None = None, fuses: Options | None = None
) -> Run:
    """The model compiled by a `capture`, or under `fuse` with some options, or as it is."""
    with workload.seeded(), _through(capture) as through:
        call, sites, pieces = workload.instantiate(), [], 0
        breaks = dynamo.break_count()
        if capture:
            call.step(through)
            sites, pieces = list(capture.report.sites), capture.graphs
        elif fuses:
            call = replace(call, model=fused(call.model, fuses, Report()))
            call.step()
        for _ in range(3):  # a model that caches things compiles again, which is not its peak
            graphs, state = capture and capture.graphs, random_state(workload.device)
            peak, outputs = measure(lambda: call.step(through), workload.device)
            if graphs == (capture and capture.graphs):
                break
        random = state != random_state(workload.device)
        seconds = _fastest(lambda: call.step(through), workload.device)
    outputs = {name: x.cpu() for name, x in outputs.items()}
    whole = pieces == 1 and breaks == dynamo.break_count()
    return Run(call.resident_bytes + peak, sites, outputs, random, pieces, whole, seconds)


def _fastest(step: Callable[[], object], device: torch.device) -> float:
    """Of up to five calls, within about a quarter of a second."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.25:
        start = time.perf_counter()
        step()
        getattr(torch, device.type).synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def predicted(workload: Workload, target: str, capture: Capture | None = None) -> Run:
    """As `measured`, for a device of the kind `target`, and without taking any memory."""
    ledger = Ledger(target)
    stands_in = target != workload.device.type and workload.train
    device_rules = _FusedDropout if stands_in else contextlib.nullcontext

    def backend(module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        graph = None

        # Dynamo has a fake mode of its own, so the pass waits until the ledger's is back.
        def run(*inputs: Any) -> Any:
            nonlocal graph
            assert capture
            with device_rules():
                if graph is None:
                    with ledger.paused(), dispatch.real_tensors():
                        graph = capture(module, inputs)
                return graph(*inputs)

        return run

    with workload.seeded(), _faking(ledger), _through(capture and backend) as through, ledger:
        with ledger.paused():
            call = workload.instantiate(fake=True)
        if capture:
            call.step(through)
            sites = list(capture.report.sites)
            gc.collect()
        before = ledger.live
        ledger.restart()
        with contextlib.nullcontext() if capture else device_rules():
            call.step(through)
    peak = call.resident_bytes + ledger.peak - before
    return Run(
        peak,
        sites if capture else [],
        graphs=capture.graphs if capture else 0,
        guessed=ledger.guessed,
        calls=ledger.calls,
        sizes=ledger.sizes,
    )


def random_state(device: torch.device) -> list[bytes]:
    gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *gpu)]


def _through(backend: Any) -> contextlib.AbstractContextManager[Any]:
    return compiled(backend) if backend else contextlib.nullcontext()


@contextlib.contextmanager
def _faking(ledger: Ledger) -> Iterator[None]:
    """Tell the limits of fake tensors from the model's errors, and keep both out of the log."""
    try:
        with silenced(dispatch.FakeTensorMode.__module__):
            yield
    except Exception as error:
        check_failed = ledger.guessed and isinstance(error, AssertionError | ValueError)
        if check_failed or dispatch.is_fake_limit(error):
            raise NeedsValuesError(f"fake tensors cannot run the model: {error}") from error
        raise


class _FusedDropout(TorchFunctionMode):
    """CUDA's fused attention takes dropout at no cost in memory, where the CPU's gives up."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            position = 4
        elif func is F.multi_head_attention_forward and not kwargs.get("need_weights", True):
            position = 10
        else:
            return func(*args, **kwargs)
        if len(args) > position:
            return func(*args[:position], 0.0, *args[position + 1 :], **kwargs)
        return func(*args, **kwargs | {"dropout_p": 0.0})
