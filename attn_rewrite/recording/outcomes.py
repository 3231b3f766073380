"""What a call would give, found on fake tensors.

That takes about a millisecond. So once a call's sizes have changed it is traced with symbols in
their place, and a later length costs only arithmetic.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_rewrite.deferred.steps import Form
from attn_rewrite.deferred.templates import Template, join_arguments
from attn_rewrite.graph.effects import storages_in
from attn_rewrite.internals import ambient, dispatch, operators, symbolics, trees
from attn_rewrite.internals.ambient import Modes
from attn_rewrite.recording.variants import Variant, changed_positions

MOST_VARIANTS = 8  # of one call; beyond them each new size is run on fake tensors


class Result(NamedTuple):
    form: Form
    offset: int  # into the memory that it shows
    aliases: int | None  # the tensor argument whose memory that is
    is_argument: bool  # whether it is that very tensor


class Outcome(NamedTuple):
    results: list[Result]
    nesting: Any  # None for a lone tensor
    writes: bool  # to its first argument


class _Call(NamedTuple):
    function: Any
    template: Template
    numbers: Sequence[Any]
    forms: Sequence[Form]
    modes: Modes

    def integers(self) -> list[int]:
        layouts = [n for form in self.forms for n in (*form.shape, *form.strides)]
        return layouts + [x for x in self.numbers if x.__class__ is int]

    def with_integers(self, integers: Iterator[Any]) -> "_Call":
        forms = [_with_integers(form, integers) for form in self.forms]
        numbers = [next(integers) if x.__class__ is int else x for x in self.numbers]
        return self._replace(forms=forms, numbers=numbers)


_Formula = Callable[[Sequence[int]], Outcome | None]


def outcome(
    function: Any, template: Template, numbers: Sequence[Any], forms: Sequence[Form], modes: Modes
) -> Outcome | None:
    """None for a call that cannot be put off, because it reads values or fails."""
    call = _Call(function, template, numbers, forms, modes)
    types = tuple([(len(form.shape), *form[2:]) for form in forms])
    known = _variants((function, template, types, modes, torch.get_default_dtype()))
    integers = call.integers()
    for variant in known:
        if variant.serves(integers):
            return variant.result(variant.integers(integers))
    exact = _on_fakes(call, dispatch.FakeTensorMode())
    if len(known) < MOST_VARIANTS:
        general = _traced(call, [n for n in changed_positions(integers, known) if integers[n] > 1])
        is_right = general and general.result(general.integers(integers)) == exact
        known.append(
            general
            if general and is_right
            else Variant(integers, [], lambda _: True, lambda _: exact)
        )
    return exact


@lru_cache(4096)
def _variants(key: Hashable) -> list[Variant[_Formula]]:
    return []


def _traced(call: _Call, varying: Sequence[int]) -> Variant[_Formula] | None:
    """The outcome as a formula of the `varying` integers. None if the call takes no symbols."""
    if not varying:
        return None
    symbols, integers = symbolics.Symbols(), call.integers()
    general = (symbols.new(x) if n in varying else x for n, x in enumerate(integers))
    traced = _on_fakes(call.with_integers(general), symbols.mode)
    if traced is None:
        return None
    sizes = [n for x in traced.results for n in (*x.form.shape, *x.form.strides, x.offset)]
    if not all(isinstance(n, int) or symbolics.has_hint(n) for n in sizes):
        return None  # one depends on values
    sizes_for = symbols.formula(sizes)

    def formula(values: Sequence[int]) -> Outcome:
        found = iter(sizes_for(values))
        results = [
            Result(_with_integers(x.form, found), next(found), *x[2:]) for x in traced.results
        ]
        return Outcome(results, traced.nesting, traced.writes)

    return Variant(integers, varying, symbols.guards(), formula)


def _with_integers(form: Form, integers: Iterator[Any]) -> Form:
    shape = tuple([next(integers) for _ in form.shape])
    return Form(shape, tuple([next(integers) for _ in shape]), *form[2:])


def _on_fakes(call: _Call, mode: dispatch.FakeTensorMode) -> Outcome | None:
    with ambient.neutral(), dispatch.quiet(mode):
        try:
            fakes = [_fake(form) for form in call.forms]
            versions = [operators.version(x) for x in fakes]
            args, kwargs = join_arguments(call.template, fakes, call.numbers)
            with call.modes.entered():
                returned = call.function(*args, **kwargs)
        except Exception:
            return None
    written = [n for n, x in enumerate(fakes) if operators.version(x) != versions[n]]
    if written and (written != [0] or not args or args[0] is not fakes[0]):
        return None
    tensors, nesting = trees.tree_flatten(fakes[0] if written else returned)
    if not (tensors and all(isinstance(x, Tensor) and x.layout == torch.strided for x in tensors)):
        return None
    results = [_result(x, fakes) for x in tensors]
    return Outcome(results, None if nesting.is_leaf() else nesting, bool(written))


def _result(x: Tensor, arguments: Sequence[Tensor]) -> Result:
    shared = (n for n, y in enumerate(arguments) if storages_in(x) & storages_in(y))
    aliases = next(shared, None)
    is_argument = aliases is not None and x is arguments[aliases]
    return Result(Form.of(x), x.storage_offset(), aliases, is_argument)  # type: ignore[arg-type]


def _fake(form: Form) -> Tensor:
    x = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=form.device)
    if form.requires_grad and 0 not in form.strides:
        # Only a tensor with a history may be written in place.
        return x.copy_(x.new_empty((), requires_grad=True))
    return x.requires_grad_(form.requires_grad)
