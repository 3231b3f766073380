"""Handing recordings to the pass as FX graphs, once for each structure."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from attn_rewrite.deferred.steps import Node, Step, Values, nodes_behind
from attn_rewrite.deferred.templates import join_arguments
from attn_rewrite.graph.nodes import MODES, RECORDED
from attn_rewrite.internals import ambient, locks, symbolics
from attn_rewrite.kernels.dropout import seeded_dropout
from attn_rewrite.options import Options
from attn_rewrite.recording import allowed
from attn_rewrite.recording.calls import Write
from attn_rewrite.recording.launchers import launcher
from attn_rewrite.recording.places import Cause, Match, Origin, Place, call_cut_off
from attn_rewrite.recording.plans import Plan
from attn_rewrite.recording.variants import Variant, changed_positions
from attn_rewrite.report import describe
from attn_rewrite.report.data import SiteReport
from attn_rewrite.report.report import Report
from attn_rewrite.rewriting import Rewriting, announce
from attn_rewrite.spec.expr import dtype_name

# Nothing is evicted, since a checkpoint's recomputation must get its forward's answer.
MOST_STRUCTURES, MOST_VARIANTS = 512, 8
# These take a tensor in place of a float.
_TAKE_TENSORS = allowed.spellings(allowed.ARITHMETIC, "{} __{}__ {}_ __i{}__") | {seeded_dropout}


class Rewriter:
    def __init__(self, options: Options, report: Report) -> None:
        self.options, self.report = options, report
        self.plans: dict[Hashable, Plan | None] = {}
        self._variants: dict[Hashable, list[Variant[Match]]] = {}
        self._lock = locks.fork_safe_lock()

    def match(self, root: Node, inputs: Values, origin: Origin) -> Match:
        """The pass's way to compute `root` from tensors like `inputs`."""
        recipe = _Recipe(root, inputs)
        key = recipe.structure, origin.place.key
        with self._lock:
            known = self._variants.get(key, [])
            variant = next((x for x in known if x.serves(recipe.numbers)), None)
            if variant is None:
                is_full = not known and len(self._variants) >= MOST_STRUCTURES
                if is_full or len(known) >= MOST_VARIANTS:
                    return Match(None, keeps_changing=True)
                variant = call_cut_off(self._new_variant, recipe, known, origin)
                self._variants[key] = [*known, variant]
        match = variant.result
        if match.launch is None:
            return match
        return match._replace(
            launch=partial(match.launch, *recipe.varying_numbers(variant.varying))
        )

    def report_unfused(self, place: Place, shape: Any, dtype: Any, cause: Cause) -> None:
        """Report pairwise tensors that were stored, unless the pass has."""
        if place.is_reported:
            return
        site = SiteReport(place.module, place.file, place.line, list(shape), dtype_name(dtype))
        site.original_bytes = site.rewritten_bytes = math.prod(shape) * dtype.itemsize
        site.code, site.reason = cause
        if site not in self.report.sites:
            self.report.sites.append(site)
        place.has_failed_strict = self.options.strict
        announce([site], self.options)
        place.is_reported = True

    def check_mask(self, site: SiteReport, mask: Tensor) -> None:
        """Report a rewritten `site` if the model has made the pairwise `mask` that it reads."""
        is_new = describe.add_mask_if_made(site, mask)
        if is_new or (site.code and self.options.strict):  # which raises on every call
            announce([site], self.options)

    def _new_variant(
        self, recipe: "_Recipe", known: list[Variant[Match]], origin: Origin
    ) -> Variant[Match]:
        """The lengths are symbols from the start, and any other number once it has changed."""
        lengths = origin.pairing.queries, origin.pairing.keys
        changed = changed_positions(recipe.numbers, known)
        varying = [
            n
            for n, x in enumerate(recipe.numbers)
            if (n in changed or (isinstance(x, int) and x in lengths)) and recipe.may_vary(n)
        ]
        rewriting, variant = self._rewritten(recipe, varying, origin.place.module)
        if varying and any(site.code == "trace-failed" for site in rewriting.report.sites):
            # Some step takes no symbol.
            rewriting, variant = self._rewritten(recipe, [], origin.place.module)
        self.report.sites += rewriting.report.sites
        announce(rewriting.report.sites, self.options)
        return variant

    def _rewritten(
        self, recipe: "_Recipe", varying: list[int], module: str
    ) -> tuple[Rewriting, Variant[Match]]:
        symbols, graph = symbolics.Symbols(), recipe.graph(varying, module)
        with ambient.neutral(), symbols.mode:
            fakes = recipe.fakes(varying, symbols)
        with ambient.tracing():
            rewriting = Rewriting(graph, fakes, self.options, defers=False)
            rewriting.try_on([*recipe.varying_numbers(varying), *recipe.inputs.values()])
            result = rewriting.result(owns_inputs=True)
            run = launcher(result) if rewriting.candidates else None
        masks = [(n - len(varying), site) for n, site in rewriting.given_masks]
        match = Match(run, rewriting.report.sites, masks)
        return rewriting, Variant(recipe.numbers, varying, symbols.guards(), match)


class _Recipe:
    """The nodes behind a result, taken apart into a structure, numbers and input tensors."""

    def __init__(self, root: Node, inputs: Values) -> None:
        self.inputs = inputs
        self.calls = [node for node in nodes_behind([root]) if node.step]
        self.numbers: list[Any] = [size for x in inputs.values() for size in x.shape]
        self._spans: list[range] = []  # of each call's own numbers
        places = {node: n for n, node in enumerate([*inputs, *self.calls])}
        parts: list[Hashable] = [torch.get_default_dtype(), *map(_layout, inputs.values())]
        for node in self.calls:
            step = node.step
            self._spans.append(range(len(self.numbers), len(self.numbers) + len(step.numbers)))
            self.numbers += step.numbers
            operands = map(places.get, node.operands)
            parts.append((step.function, step.template, step.modes, step.line, *operands))
        self.structure = tuple(parts)

    def may_vary(self, n: int) -> bool:
        """Whether the nth number can be a symbol, as a size can, or a tensor, as a factor can."""
        if isinstance(self.numbers[n], int):
            return self.numbers[n] > 1
        step = next(x.step for x, span in zip(self.calls, self._spans, strict=True) if n in span)
        function, keywords = step.function, step.template[0]
        if isinstance(function, Write):
            function, keywords = function.functions[-1], function.keywords[-1]
        return function in _TAKE_TENSORS and not keywords

    def varying_numbers(self, varying: Sequence[int]) -> list[Any]:
        """The graph's first arguments."""
        numbers = (self.numbers[n] for n in varying)
        return [
            x if isinstance(x, int) else torch.tensor(x, dtype=torch.float64, device="cpu")
            for x in numbers
        ]

    def fakes(self, varying: Sequence[int], symbols: symbolics.Symbols) -> list[Any]:
        """All the graph's arguments, under the fake mode of `symbols`."""
        numbers = list(self.numbers)
        for n in varying:
            if isinstance(numbers[n], int):
                numbers[n] = symbols.new(numbers[n])
            else:
                numbers[n] = torch.empty((), dtype=torch.float64, device="cpu")
        sizes = iter(numbers)
        tensors = [_fake(x, [next(sizes) for _ in x.shape]) for x in self.inputs.values()]
        return [*(numbers[n] for n in varying), *tensors]

    def graph(self, varying: Sequence[int], module: str) -> GraphModule:
        graph, numbers = Graph(), list(self.numbers)
        for n in varying:
            numbers[n] = graph.placeholder(f"number_{n}")
        made = {x: graph.placeholder(f"input_{n}") for n, x in enumerate(self.inputs)}
        for node, span in zip(self.calls, self._spans, strict=True):
            step, own = node.step, [numbers[n] for n in span]
            if not any(map(self._is_float_array, node.operands)):
                # A float64 tensor would then decide the result's type, as a Python float does not.
                for place, n in enumerate(span):
                    if n in varying and isinstance(self.numbers[n], float):
                        own[place] = graph.call_method("to", (numbers[n], step.form.dtype))
            args, kwargs = join_arguments(step.template, [made[x] for x in node.operands], own)
            call = made[node] = graph.call_function(_callable(step), tuple(args), kwargs)
            call.meta |= {RECORDED: True, MODES: step.modes, "nn_module_stack": {"": (module, "")}}
            if step.line:
                call.meta["stack_trace"] = 'File "{}", line {}'.format(*step.line)
        graph.output(made[self.calls[-1]])
        return GraphModule(torch.nn.Module(), graph)

    def _is_float_array(self, node: Node) -> bool:
        x = node.step.form if node.step else self.inputs[node]
        return x.dtype.is_floating_point and len(x.shape) > 0


def _layout(x: Tensor) -> Hashable:
    strides = x.stride()
    order = sorted(range(x.dim()), key=lambda dim: (x.shape[dim] > 1, -strides[dim]))
    return x.dtype, x.device, x.requires_grad, *order, *(step == 0 for step in strides)


def _fake(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """A dense tensor of `shape`, with `x`'s order in memory."""
    held = [size if step else 1 for size, step in zip(shape, x.stride(), strict=True)]
    order = sorted(range(x.dim()), key=lambda dim: -x.stride()[dim])
    fake = torch.empty_permuted(held, order, dtype=x.dtype, device=x.device)
    return fake.expand(shape).detach().requires_grad_(x.requires_grad)


def _callable(step: Step) -> Callable[..., Tensor]:
    """A function that FX can name, whatever kind of callable the step has."""
    function, modes = step.function, step.modes

    def call(*args: Any, **kwargs: Any) -> Tensor:
        if modes == ambient.Modes.current():
            return function(*args, **kwargs)
        with modes.entered():
            return function(*args, **kwargs)

    call.__name__ = getattr(function, "__name__", "step").partition(".")[0].strip("_")
    return call
