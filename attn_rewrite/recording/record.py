"""One call on scores: put off if its result is large too, and otherwise handed to the pass."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_rewrite.deferred.links import link_computed
from attn_rewrite.deferred.recipe import Form, Step
from attn_rewrite.deferred.tensor import Deferred, Leaves
from attn_rewrite.internals import trees
from attn_rewrite.internals.ambient import Modes, is_transformed
from attn_rewrite.kernels.dropout import draw_seed, seeded_dropout
from attn_rewrite.recording.births import FACTORIES, PRODUCTS
from attn_rewrite.recording.calls import Item, View, Write, origin
from attn_rewrite.recording.copies import as_positions, owned
from attn_rewrite.recording.outcomes import Outcome, Result, outcome
from attn_rewrite.recording.templates import UnsupportedError, taken_apart
from attn_rewrite.recording.tensor import Recorded, Recording, Source, named

LONGEST = 256  # steps in a recording
_PLAIN = (Tensor, torch.nn.Parameter)
_SHAPED_AS = {getattr(Tensor, f"{x}_as"): getattr(Tensor, x) for x in ("expand", "view", "reshape")}
_DIFFERENCES = {torch.sub, Tensor.sub, Tensor.__sub__}
_MAKERS = {getattr(Tensor, f"new_{x}") for x in ("zeros", "ones", "full", "empty", "tensor")}


def record(func: Any, args: Any, kwargs: Any, source: Source | None = None) -> Any:
    """The call's result, deferred or by the pass. NotImplemented if it must run as written."""
    if func is F.dropout or func is torch.dropout:
        return _dropout(*args, **kwargs)
    if func in FACTORIES:
        if not args or kwargs.keys() - {"dtype", "device", "fill_value"}:
            return NotImplemented
        tiny = func((), *args[1:2] * (func is torch.full), **kwargs)  # the defaults may change
        kwargs = kwargs | {
            "dtype": tiny.dtype,
            "device": kwargs.get("device") or torch.get_default_device(),
        }
    if func in _MAKERS:  # these calls take only a shape or a type from a tensor
        return func(
            torch.empty((), dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs
        )
    if func in _SHAPED_AS and len(args) == 2:
        return _or_now(_SHAPED_AS[func], args[0], args[1].shape)
    if func in (Tensor.type_as, Tensor.to) and len(args) == 2 and isinstance(args[1], Tensor):
        return _or_now(Tensor.to, args[0], args[1].device, args[1].dtype, **kwargs)
    try:
        template, tensors, numbers = taken_apart(args, kwargs, Tensor)
    except UnsupportedError:
        return NotImplemented
    recorded = [x for x in tensors if isinstance(x, Recorded) and x.is_open]
    others = [x for x in tensors if not any(x is y for y in recorded)]
    # An alias that is no longer recorded may have to be read through its owner.
    plain = all(
        getattr(x, "owner", None) is None
        if isinstance(x, Deferred)
        else type(x) in _PLAIN and x.layout == torch.strided
        for x in others
    )
    if not (plain and (recorded or source)) or is_transformed() or "out" in kwargs:
        return NotImplemented
    forms = tuple(map(Form.of, tensors))
    found = outcome(
        func, template, tuple(numbers), forms, Modes.current(), torch.get_default_dtype()
    )
    sources = [*(x.memory.source for x in recorded), *([source] if source else [])]
    depth = 1 + max((x.memory.depth for x in recorded), default=0)
    if found is None or depth > LONGEST:
        return NotImplemented
    source = max(sources, key=lambda x: x.birth.summed > 0)  # a product's, over a mask's
    call = _Call(
        func, lambda steps: template.filled(steps, numbers), tensors, recorded, source, depth
    )
    if found.writes:
        return call.write(found.results[0].form)
    return call.results(found)


def _or_now(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return record(func, (x, *args), kwargs) if isinstance(x, Recorded) else func(x, *args, **kwargs)


def _dropout(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, **other: Any
) -> Any:
    """The seed is drawn now, so that other draws keep their order."""
    if not (isinstance(input, Recorded) and input.is_open and 0 <= p < 1):
        return NotImplemented
    if not (other.get("train", training) and p):
        return input
    dropped = record(seeded_dropout, (input, float(p), True, draw_seed(input.device)), {})
    return (
        record(Tensor.copy_, (input, dropped), {})
        if inplace and dropped is not NotImplemented
        else dropped
    )


class _Call(NamedTuple):
    func: Any
    arguments: Callable[[Sequence[Any]], tuple[Any, dict[str, Any]]]  # given its tensors
    tensors: list[Tensor]
    recorded: list[Recorded]
    source: Source
    depth: int

    def results(self, found: Outcome) -> Any:
        values = []
        for n, result in enumerate(found.results):
            function = self.func if found.nesting is None else Item(self.func, n)
            if (value := self._result(function, result)) is None:
                return NotImplemented
            values.append(value)
        return values[0] if found.nesting is None else trees.tree_unflatten(values, found.nesting)

    def write(self, form: Form) -> Any:
        """The memory gets a new step, and so does every name for it."""
        target = self.tensors[0]
        if not (self.recorded and target is self.recorded[0] and isinstance(target, Recorded)):
            return NotImplemented
        memory, owner = target.memory, target if target.owner is None else target.owner
        if not all(x.is_as_recorded and not x.retains_grad for x in memory.names.values()):
            return NotImplemented
        steps, leaves = self._operands(copies=True)
        args, kwargs = self.arguments([owner.step, *steps[1:]])
        views = [(view.args, view.kwargs) for view in target.views]
        function: Any = Write(tuple(view.function for view in target.views), self.func)
        learns = owner.requires_grad or (
            form.requires_grad and all(x.keeps_grad for x in target.views)
        )
        if owner.requires_grad and not (
            Modes.current().grad and all(x.keeps_grad for x in target.views)
        ):
            return NotImplemented  # behind autograd's back
        ancestors = {owner.step: owner} | {x.step: x for x in self.recorded[1:]}
        form = owner.step.form._replace(requires_grad=learns)
        memory.step = Step(form, function, (args[0], views, args[1:], kwargs), origin=origin())
        memory.leaves, memory.depth = leaves, self.depth
        memory.source = self.source
        named(memory, (), ancestors, owner)
        for x in [x for x in memory.names.values() if x is not owner]:
            named(memory, x.views, {owner.step: owner}, x)
        return None if self.func is Tensor.__setitem__ else target

    def _result(self, function: Any, result: Result) -> Tensor | None:
        if result.aliases is not None:
            x = self.tensors[result.aliases]
            if result.is_argument or len(self.tensors) > 1:
                return x if result.is_argument else None
            return self._view(x, function, result.form) if isinstance(x, Recorded) else None
        defers = self._stays_large(result.form)
        if defers and not self.source.birth.summed and self._meets_stored(result.form):
            return None  # a table of positions, on its way into the model's activations
        steps, leaves = self._operands(copies=defers or result.form.requires_grad)
        step = Step(result.form, function, *self.arguments(steps), origin=origin())
        ancestors = {x.step: x for x in self.recorded}
        if defers:
            return named(Recording(step, leaves, self.source, self.depth), (), ancestors)
        value = self.source.rewriter(step, leaves, self.source)
        if value is None or self.func is F.scaled_dot_product_attention:
            return value  # which cannot be run again, as it draws its own dropout
        return link_computed(value, step, leaves, ancestors)

    def _view(self, x: "Recorded", function: Any, form: Form) -> Tensor | None:
        args, kwargs = self.arguments([x])
        if not args or args[0] is not x:
            return None
        keeps_grad = Modes.current().grad and form.requires_grad == x.requires_grad
        detaches = function in (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
        view = View(function, args[1:], kwargs, form, Modes.current(), keeps_grad and not detaches)
        step = view.of(x.step)
        alias = named(x.memory, (*x.views, view), {x.step: x}, step=step)
        alias.owner = x if x.owner is None else x.owner
        return alias

    def _operands(self, copies: bool) -> tuple[list[Step], Leaves]:
        """A step for each tensor, and the leaves behind them all."""
        steps, leaves = list[Step](), dict[Step, Tensor]()
        for n, x in enumerate(self.tensors):
            if any(x is y for y in self.recorded) and isinstance(x, Recorded):
                steps.append(x.step)
                leaves |= x.memory.leaves
            elif self.func in _DIFFERENCES and (step := as_positions(x)):
                steps.append(step)
            else:
                x = owned(x) if copies or n > 2 or isinstance(x, Deferred) else x
                steps.append(Step(Form.of(x)))
                leaves[steps[-1]] = x
        return steps, leaves

    def _stays_large(self, form: Form) -> bool:
        """Whether the result has lost neither of the long axes."""
        if not self.recorded or self.func is F.scaled_dot_product_attention:
            return self.func is not F.scaled_dot_product_attention
        largest = max(self.recorded, key=Tensor.numel)
        whole = largest.memory.step.form.shape
        before = largest.shape if 8 * largest.numel() > math.prod(whole) else whole
        lost = max(Counter(before) - Counter(form.shape), default=0)
        kept_size = self.func not in PRODUCTS and 4 * math.prod(form.shape) > math.prod(before)
        return 2 * lost <= min(self.source.birth[:2]) or kept_size

    def _meets_stored(self, form: Form) -> bool:
        stored = (x for x in self.tensors if not isinstance(x, Recorded) and x.is_floating_point())
        return any(x.numel() >= math.prod(form.shape) for x in stored)
