"""The public entry points: `inspect`, `assert_equivalent`, and `Inspector` to give them options."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from attn_rewrite.inspection import equivalence, lazy
from attn_rewrite.inspection.study import Study
from attn_rewrite.inspection.workload import InspectionError, Workload
from attn_rewrite.internals import dynamo
from attn_rewrite.options import Options
from attn_rewrite.report.report import Report
from attn_rewrite.report.units import parse_bytes


def inspect(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Report on `model(*args, **kwargs)`: its attention sites, their errors, and its peak memory.

    The model is not changed. `print` the report, or read its fields. For options see `Inspector`.
    """
    return Inspector().inspect(model, *args, **kwargs)


def assert_equivalent(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Assert that attention is rewritten, and that outputs and gradients agree with eager's.

    The model is not changed. For options see `Inspector`.
    """
    __tracebackhide__ = True
    return Inspector().assert_equivalent(model, *args, **kwargs)


class Inspector:
    """Holds the options, so that every argument of its methods can go to the model.

    train: with or without gradients, in that mode. By default `inspect` follows the model's mode
        and `assert_equivalent` compares gradients in any mode; under `no_grad` neither does.
    device: where to run, by default where the tensors are. For an absent GPU, `inspect` predicts.
    lengths: other lengths at which to give the peaks.
    budget: bytes, or a size such as "24GB", for which to find the longest input that fits.
    measure: if false, every peak is predicted.
    tolerance: for `assert_equivalent`, relative to a tensor's largest magnitude.
    progress: called with a few words as each slow step begins.
    options: the backend's, such as `approximate="logsparse"` or `strict=True`.
    """

    def __init__(
        self,
        *,
        train: bool | None = None,
        device: str | torch.device | None = None,
        lengths: Sequence[int] = (),
        budget: int | str | None = None,
        measure: bool = True,
        tolerance: float | None = None,
        progress: Callable[[str], None] = lambda step: None,
        **options: Any,
    ) -> None:
        self.train, self.lengths, self.measure = train, tuple(lengths), measure
        self.tolerance, self.progress = tolerance, progress
        self.device = None if device is None else torch.device(device)
        self.budget = parse_bytes(budget) if isinstance(budget, str) else budget
        self.options = Options.parse({"compiler": "aot_eager"} | options)
        self._compiles = "compiler" in options
        if any(not isinstance(length, int) or length < 1 for length in self.lengths):
            raise InspectionError(f"lengths must be positive integers, not {list(lengths)}")

    def inspect(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
        workload = self._workload(model, args, kwargs)
        target = workload.device.type
        if not _is_present(workload.device):
            workload = replace(workload, device=torch.device("cpu"))
        study = Study(
            workload,
            target,
            replace(self.options, strict=False),
            self.progress,
            measures=self.measure,
            compiles=self._compiles,
        )
        return study.run(self.lengths, self.budget)

    def assert_equivalent(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
        __tracebackhide__ = True
        workload = self._workload(model, args, kwargs)
        if not _is_present(workload.device) or not workload.has_values:
            raise InspectionError("comparing results needs real tensors on a device that is here")
        if self.train is None:
            workload = replace(workload, train=torch.is_grad_enabled())
        return equivalence.check(workload, self.options, self.tolerance)

    def _workload(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Workload:
        if isinstance(model, type) or not callable(model):
            raise InspectionError(f"the model must be a module or a function, not {model!r}")
        model = dynamo.uncompiled(model)
        model = lazy.initialised(model, args, kwargs) if lazy.has_lazy_weights(model) else model
        found = Workload(model, args, kwargs, torch.device("cpu"))
        tensors = [x for x in (*found.inputs.values(), *found.state.values()) if torch.is_tensor(x)]
        placed = (x.device for x in tensors if x.device.type not in ("cpu", "meta"))
        device = self.device or next(placed, found.device)
        if device.type not in ("cpu", "cuda"):
            raise InspectionError(f"the device must be cpu or cuda, not {device.type}")
        train = self.train if self.train is not None else _would_train(model, tensors)
        return replace(found, device=device, train=train, mode=self.train)


def _would_train(model: Any, tensors: Sequence[Tensor]) -> bool:
    owner = getattr(model, "__self__", model)
    in_training = owner.training if isinstance(owner, nn.Module) else True
    return in_training and torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _is_present(device: torch.device) -> bool:
    return device.type != "cuda" or (device.index or 0) < torch.cuda.device_count()
