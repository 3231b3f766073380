"""Handing recordings to the pass as FX graphs, once for each structure."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from attn_rewrite.deferred.recipe import Step, ordered
from attn_rewrite.deferred.tensor import Leaves
from attn_rewrite.graph.nodes import MODES, RECORDED
from attn_rewrite.internals import ambient, symbolics
from attn_rewrite.options import Options, is_named
from attn_rewrite.recording.templates import Template, taken_apart
from attn_rewrite.recording.tensor import Source
from attn_rewrite.report.report import Report
from attn_rewrite.rewriting import Rewriting

STRUCTURES, VARIANTS = 128, 8  # kept at most: in all, and of each structure
_TAKE_TENSORS = ("mul", "div", "truediv", "true_divide", "add", "sub")  # in place of a float


class _Recording:
    """The steps behind a result, taken apart into a structure, numbers and tensors."""

    def __init__(self, root: Step, leaves: Leaves) -> None:
        self.steps = ordered(root)
        places = {step: n for n, step in enumerate(self.steps)}
        self.tensors = [leaves[step] for step in self.steps if step.function is None]
        self.calls: dict[Step, tuple[Template, list[Step], range]] = {}
        self.numbers: list[Any] = [size for x in self.tensors for size in x.shape]
        parts: list[Hashable] = [torch.get_default_dtype(), *map(_layout, self.tensors)]
        for step in self.steps:
            if step.function is not None:
                template, operands, numbers = taken_apart(step.args, step.kwargs, Step)
                own = range(len(self.numbers), len(self.numbers) + len(numbers))
                self.calls[step], self.numbers = (template, operands, own), self.numbers + numbers
                parts.append(
                    (step.function, template, *map(places.get, operands), step.modes, step.origin)
                )
        self.structure = tuple(parts)

    def may_vary(self, n: int) -> bool:
        """A size or an index beyond 1 can be a symbol, and a float in arithmetic a tensor."""
        if isinstance(self.numbers[n], int):
            return self.numbers[n] > 1
        step = next(step for step, (_, _, own) in self.calls.items() if n in own)
        name = getattr(step.function, "__name__", "").strip("_")
        return name in _TAKE_TENSORS and not step.kwargs

    def inputs(self, varying: Sequence[int]) -> list[Any]:
        numbers = (self.numbers[n] for n in varying)
        given = (
            x if isinstance(x, int) else torch.tensor(x, dtype=torch.float64, device="cpu")
            for x in numbers
        )
        return [*given, *self.tensors]

    def fakes(self, varying: Sequence[int], symbols: symbolics.Symbols) -> list[Any]:
        """As `inputs`, under the fake mode of `symbols`."""
        numbers = list(self.numbers)
        for n in varying:
            is_size = isinstance(numbers[n], int)
            numbers[n] = (
                symbols.new(numbers[n])
                if is_size
                else torch.empty((), dtype=torch.float64, device="cpu")
            )
        sizes = iter(numbers)
        tensors = [_fake(x, [next(sizes) for _ in x.shape]) for x in self.tensors]
        return [*(numbers[n] for n in varying), *tensors]

    def graph(self, varying: Sequence[int], module: str) -> GraphModule:
        graph, numbers = Graph(), list(self.numbers)
        for n in varying:
            numbers[n] = graph.placeholder(f"number_{n}")
        leaves = (step for step in self.steps if step.function is None)
        made: dict[Step, Node] = {x: graph.placeholder(f"input_{n}") for n, x in enumerate(leaves)}
        for step, (template, operands, own) in self.calls.items():
            given = [numbers[n] for n in own]
            if not any(x.form.dtype.is_floating_point and x.form.shape for x in operands):
                # A float64 tensor would then decide the result's type, as a Python float does not.
                for place, n in enumerate(own):
                    if n in varying and isinstance(self.numbers[n], float):
                        given[place] = graph.call_method("to", (numbers[n], step.form.dtype))
            args, kwargs = template.filled([made[x] for x in operands], given)
            node = made[step] = graph.call_function(_callable(step), args, kwargs)
            node.meta |= {RECORDED: True, MODES: step.modes, "nn_module_stack": {"": (module, "")}}
            if step.origin:
                node.meta["stack_trace"] = 'File "{}", line {}'.format(*step.origin)
        graph.output(made[self.steps[-1]])
        return GraphModule(torch.nn.Module(), graph)


@dataclass(frozen=True)
class _Variant:
    numbers: Sequence[Any]  # those that it was made for
    varying: Sequence[int]  # and the positions of those that may differ
    accepts: Callable[[Sequence[int]], bool]  # the varying integers
    run: Callable[..., Tensor] | None

    def serves(self, numbers: Sequence[Any]) -> bool:
        pairs = enumerate(zip(numbers, self.numbers, strict=True))
        fixed = all(a == b or n in self.varying for n, (a, b) in pairs)
        return fixed and self.accepts([x for n in self.varying if isinstance(x := numbers[n], int)])


@dataclass
class Rewriter:
    options: Options
    report: Report
    _variants: OrderedDict[Hashable, list[_Variant]] = field(default_factory=OrderedDict)
    _lock: Any = field(default_factory=threading.RLock)

    def __call__(self, root: Step, leaves: Leaves, source: Source) -> Tensor | None:
        recording = _Recording(root, leaves)
        key = recording.structure, is_named(source.module, self.options.logsparse_modules)
        with self._lock:
            variants = self._variants[key] = self._variants.pop(key, [])
            variant = next((x for x in variants if x.serves(recording.numbers)), None)
            if variant is None:
                variants.append(variant := self._rewritten(recording, variants, source))
                del variants[:-VARIANTS]
                while len(self._variants) > STRUCTURES:
                    self._variants.popitem(last=False)
        return variant.run(*recording.inputs(variant.varying)) if variant.run else None

    def _rewritten(self, recording: _Recording, known: list[_Variant], source: Source) -> _Variant:
        """The lengths are symbols from the start, and any other number once it has changed."""
        varying = [
            n
            for n, x in enumerate(recording.numbers)
            if (isinstance(x, int) and x in source.birth[:2])
            or any(x != v.numbers[n] for v in known)
            if recording.may_vary(n)
        ]
        rewriting, variant = self._tried(recording, varying, source)
        if varying and any(site.code == "trace-failed" for site in rewriting.report.sites):
            rewriting, variant = self._tried(recording, [], source)  # some step takes no symbol
        self.report.sites += rewriting.report.sites
        rewriting.announce()
        return variant

    def _tried(
        self, recording: _Recording, varying: list[int], source: Source
    ) -> tuple[Rewriting, _Variant]:
        symbols, graph = symbolics.Symbols(), recording.graph(varying, source.module)
        with ambient.neutral(), symbols.mode:
            fakes = recording.fakes(varying, symbols)
        with ambient.tracing():
            rewriting = Rewriting(graph, fakes, self.options, defers=False)
            rewriting.try_on(recording.inputs(varying))
            result = rewriting.result(owns_inputs=True)
        run = result.forward if rewriting.candidates else None
        return rewriting, _Variant(recording.numbers, varying, symbols.guards(), run)


def _layout(x: Tensor) -> Hashable:
    strides = x.stride()
    order = sorted(range(x.dim()), key=lambda dim: (x.shape[dim] > 1, -strides[dim]))
    return x.dtype, x.device, x.requires_grad, *order, *(step == 0 for step in strides)


def _fake(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """Dense, with `x`'s order in memory."""
    held = [size if step else 1 for size, step in zip(shape, x.stride(), strict=True)]
    order = sorted(range(x.dim()), key=lambda dim: -x.stride()[dim])
    fake = torch.empty_permuted(held, order, dtype=x.dtype, device=x.device)
    return fake.expand(shape).detach().requires_grad_(x.requires_grad)


def _callable(step: Step) -> Callable[..., Tensor]:
    """A function that FX can name, whatever kind of callable the step has."""
    function, modes = step.function, step.modes
    assert function is not None

    def call(*args: Any, **kwargs: Any) -> Tensor:
        if modes == ambient.Modes.current():
            return function(*args, **kwargs)
        with modes.entered():
            return function(*args, **kwargs)

    call.__name__ = getattr(function, "__name__", "step").partition(".")[0].strip("_")
    return call
