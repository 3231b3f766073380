"""A model with its inputs: at any length, on real tensors or fake ones."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from attn_rewrite.entry.fuse import unfuse
from attn_rewrite.inspection.replica import Blank, captured, recaptured, replicate, tensors_in
from attn_rewrite.internals import dispatch
from attn_rewrite.report.units import format_shape
from attn_rewrite.spec.expr import dtype_name

Axes = Mapping[str, tuple[int, ...]]  # by input: those that run along the sequence
SHARED_WEIGHTS = 2**30  # parameters beyond this size are read in place, not copied


class InspectionError(ValueError):
    """What was asked for cannot be done. The message names the cause and the remedy."""


@dataclass(frozen=True)
class Call:
    """A private copy of a workload, ready to run."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: dict[str, Tensor]
    train: bool

    @property
    def resident_bytes(self) -> int:
        storages = [x.untyped_storage() for x in self.tensors.values() if x.layout == torch.strided]
        return sum({id(storage): storage.nbytes() for storage in storages}.values())

    def forward(self, through: Callable[..., Any] | None = None) -> dict[str, Tensor]:
        """The result's tensors, by path. `through` is a compiled `invoke`."""
        stance = contextlib.nullcontext() if through else torch.compiler.set_stance("force_eager")
        with torch.set_grad_enabled(self.train), stance:
            result = (through or invoke)(self.model, self.args, self.kwargs)
        return {path: x for path, x in tensors_in({"output": result}).items() if torch.is_tensor(x)}

    def backward(self, outputs: list[Tensor], cotangents: list[Tensor]) -> dict[str, Tensor]:
        """Gradients by name. One that the outputs do not depend on is left out."""
        leaves = {name: x for name, x in self.tensors.items() if x.requires_grad}
        if not outputs or not leaves:
            return {}
        torch.autograd.backward(outputs, cotangents)
        found = {name: x.grad for name, x in leaves.items() if x.grad is not None}
        for x in leaves.values():
            x.grad = None
        return found

    def step(self, through: Callable[..., Any] | None = None) -> dict[str, Tensor]:
        """Forward, and in training backward from the first output that has a gradient."""
        outputs = self.forward(through)
        first = [x for x in outputs.values() if x.requires_grad and self.train][:1]
        self.backward(first, [torch.ones_like(x) for x in first])
        return {name: x.detach() for name, x in outputs.items()}


def invoke(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


@dataclass(frozen=True)
class Workload:
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device  # where it runs here
    train: bool = False  # with gradients
    mode: bool | None = None  # for Module.train(); None keeps each module's own
    axes: Axes = field(default_factory=dict)
    resized: int | None = None
    batch: int | None = None  # in place of the first size of each input that has the first's

    @property
    def name(self) -> str:
        return getattr(self.model, "__name__", type(self.model).__name__)

    @cached_property
    def inputs(self) -> dict[str, Tensor | Blank]:
        names = [p.name for p in parameters_of(self.model) if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"input {n}" for n in range(len(names), len(self.args))]
        return tensors_in(dict(zip(names, self.args, strict=False)) | self.kwargs)

    @cached_property
    def state(self) -> dict[str, Tensor | Blank]:
        return tensors_in(captured(self.model) or self.model)

    @property
    def has_values(self) -> bool:
        everything = *self.state.values(), *self.inputs.values()
        return not any(isinstance(x, Tensor) and x.is_meta for x in everything)

    @property
    def length(self) -> int | None:
        sizes = (self.shape(name)[axes[0]] for name, axes in self.axes.items() if axes)
        return next(sizes, None)

    def at(self, length: int | None) -> "Workload":
        return self if length == self.length else replace(self, resized=length)

    def shape(self, name: str) -> tuple[int, ...]:
        """Axes that run along the sequence keep their proportions, as an image's sides do."""
        sizes, axes = list(self.inputs[name].shape), self.axes.get(name, ())
        first = next(x.shape[0] for x in self.inputs.values() if len(x.shape)) if sizes else None
        if self.batch and sizes[:1] == [first] and 0 not in axes:
            sizes[0] = self.batch
        for axis in axes if self.resized else ():
            given = next(self.inputs[x].shape[own[0]] for x, own in self.axes.items() if own)
            sizes[axis] = max(1, sizes[axis] * (self.resized or 0) // given)
        return tuple(sizes)

    @property
    def first_shape(self) -> list[int]:
        """Of the first input that has a length, or else of the first."""
        names = [name for name, axes in self.axes.items() if axes] or list(self.inputs)
        return list(self.shape(names[0])) if names else []

    def describe_inputs(self) -> list[str]:
        return [
            f"{name} {format_shape(self.shape(name))} {dtype_name(x.dtype)}"
            for name, x in self.inputs.items()
        ]

    def instantiate(self, fake: bool = False) -> Call:
        """With `fake`, call this under a fake tensor mode."""
        weights = sum(x.nbytes for x in self.state.values() if isinstance(x, nn.Parameter))
        learns = any(getattr(x, "requires_grad", False) for x in self._everything.values())
        # A model that is already on the GPU may keep some tensors on the CPU on purpose.
        homes = {x.device for x in self.state.values() if isinstance(x, Tensor)}
        placed = self.device.type == "cuda" and self.device in homes
        copies: dict[int, Tensor] = {}
        for name, x in self._everything.items():
            if id(x) in copies:
                continue
            given = name.removeprefix("input:")
            shape = self.shape(given) if given != name else tuple(x.shape)
            shared = isinstance(x, nn.Parameter) and weights > SHARED_WEIGHTS
            device = x.device if placed and isinstance(x, Tensor) else self.device
            made = _empty(x, shape, device) if fake else _filled(x, shape, device, shared)
            if isinstance(x, nn.Parameter):
                made = nn.Parameter(made, x.requires_grad)
            elif self.train and made.is_floating_point():
                lone = not learns and given != name and not is_mask(given, x)
                made.requires_grad_(lone or getattr(x, "requires_grad", False))
            copies[id(x)] = made

        whole = self.model, captured(self.model), self.args, self.kwargs
        model, outer, args, kwargs = replicate(whole, copies)
        for module in (getattr(model, "__self__", model), *outer.values()):
            if isinstance(module, nn.Module):
                unfuse(module)  # what `fuse` has changed is not the original
                if self.mode is not None:
                    module.train(self.mode)
        named = {k.removeprefix("input:"): copies[id(x)] for k, x in self._everything.items()}
        return Call(recaptured(model, outer), args, kwargs, named, self.train)

    @cached_property
    def _everything(self) -> dict[str, Tensor | Blank]:
        return self.state | {f"input:{name}": x for name, x in self.inputs.items()}

    @contextlib.contextmanager
    def seeded(self) -> Iterator[None]:
        """The same random numbers on every run, and none taken from the user's stream."""
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), torch.inference_mode(False):
            torch.default_generator.manual_seed(0)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(0)
            yield


def parameters_of(model: Any) -> list[inspect.Parameter]:
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except (TypeError, ValueError):
        return []
    return list(signature.parameters.values())


def is_mask(name: str, x: Tensor | Blank) -> bool:
    return x.dtype == torch.bool or "mask" in name.lower()


def _compact(x: Tensor) -> Tensor:
    """One entry of each axis along which `x` is only broadcast."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def _empty(x: Tensor | Blank, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if isinstance(x, Blank) or x.shape != shape or x.layout != torch.strided:
        return torch.empty(shape, dtype=x.dtype, device=device)
    with dispatch.real_tensors():
        like = torch.empty_like(_compact(x.detach()), device="meta")
    made = torch.empty_strided(like.shape, like.stride(), dtype=x.dtype, device=device)
    return made if like.shape == shape else made.expand(shape)


def _filled(
    x: Tensor | Blank, shape: tuple[int, ...], device: torch.device, shared: bool
) -> Tensor:
    if isinstance(x, Blank):
        return x.fill(shape).to(device, x.dtype)
    x = x.detach()
    if x.layout != torch.strided:
        return x.to(device, copy=True)
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:  # cut short, or repeated
            x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
    made = _compact(x).to(device, copy=not shared)
    return made if made.shape == shape else made.expand(shape)
