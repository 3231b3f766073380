"""What a call would give, found on fake tensors, once for each set of shapes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_rewrite.deferred.recipe import Form
from attn_rewrite.graph.effects import storages_in, written_arguments
from attn_rewrite.internals import ambient, dispatch, operators, trees
from attn_rewrite.recording.templates import Template


class Result(NamedTuple):
    form: Form
    aliases: int | None  # the tensor argument whose memory it shares
    is_argument: bool  # whether it is that very tensor


class Outcome(NamedTuple):
    results: list[Result]
    nesting: Any  # None for a lone tensor
    writes: bool  # to its first argument


@lru_cache(4096)
def outcome(
    func: Any,
    template: Template,
    numbers: Sequence[float],
    forms: Sequence[Form],
    modes: ambient.Modes,
    default_dtype: torch.dtype,  # for the cache
) -> Outcome | None:
    """None for a call that cannot be put off: one that is random, reads values or fails."""
    with ambient.neutral(), dispatch.quiet_fake_mode():
        fakes = [_fake(form) for form in forms]
        args, kwargs = template.filled(fakes, numbers)
        try:
            with modes.entered(), _Effects(func) as effects:
                returned = func(*args, **kwargs)
        except Exception:
            return None
    memories = [storages_in(x) for x in fakes]
    written = [n for n, memory in enumerate(memories) if memory & effects.written]
    found, nesting = trees.tree_flatten(fakes[0] if written and returned is None else returned)
    changed = any(Form.of(x)[:3] != form[:3] for x, form in zip(fakes, forms, strict=True))
    plain = found and all(isinstance(x, Tensor) and x.layout == torch.strided for x in found)
    if changed or not plain or written not in ([], [0]) or (written and args[0] is not fakes[0]):
        return None
    shared = [next((n for n, y in enumerate(memories) if storages_in(x) & y), None) for x in found]
    results = [
        Result(Form.of(x), n, n is not None and x is fakes[n])
        for x, n in zip(found, shared, strict=True)
    ]
    return Outcome(results, None if nesting.is_leaf() else nesting, bool(written))


def _fake(form: Form) -> Tensor:
    x = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=form.device)
    # Only a tensor with a history may be written in place.
    return (
        x.copy_(x.new_empty((), requires_grad=True))
        if form.requires_grad and 0 not in form.strides
        else x.requires_grad_(form.requires_grad)
    )


class _Effects(dispatch.TorchDispatchMode):
    def __init__(self, caller: Any) -> None:
        super().__init__()
        self.written: set[Any] = set()
        self.may_draw = caller is torch.nn.functional.scaled_dot_product_attention  # never put off

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        random = torch.Tag.nondeterministic_seeded in func.tags and not self.may_draw
        if random or func.namespace not in ("aten", "prim"):
            raise NotImplementedError
        schema = operators.schema(func)
        assert schema is not None
        named = dict(zip((a.name for a in schema.arguments), args, strict=False)) | (kwargs or {})
        self.written |= storages_in([named.get(name) for name in written_arguments(schema)])
        return func(*args, **(kwargs or {}))
