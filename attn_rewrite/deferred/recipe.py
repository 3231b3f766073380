"""How a deferred tensor is computed: a graph of calls that holds no tensor itself."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_rewrite.internals import ambient, dispatch, trees


class Form(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @classmethod
    def of(cls, x: Tensor) -> "Form":
        return cls(tuple(x.shape), x.stride(), x.dtype, x.device, x.requires_grad)


@dataclass(eq=False)
class Step:
    """A pure call whose arguments hold other steps. Without a function it is a leaf."""

    form: Form
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    modes: ambient.Modes = field(default_factory=ambient.Modes.current)
    origin: Any = None  # where the model made the call
    watched: bool = False  # whether a hook or `autograd.grad` wants its gradient
    owner: Callable[[], Tensor | None] = NoneType  # a weak reference to its tensor

    @property
    def is_watched(self) -> bool:
        with dispatch.no_functions():
            return self.watched or getattr(self.owner(), "retains_grad", False)

    @cached_property
    def operands(self) -> list["Step"]:
        return _steps_in((*self.args, *self.kwargs.values()))


def _steps_in(arguments: Iterable[Any]) -> list[Step]:
    """As `tree_leaves` would find them, in a fifth of its time."""
    found = []
    for x in arguments:
        if isinstance(x, Step):
            found.append(x)
        elif isinstance(x, list | tuple | dict):
            found += _steps_in(x.values() if isinstance(x, dict) else x)
    return found


def ordered(root: Step, stops: Collection[Step] = ()) -> list[Step]:
    """`root` and the steps behind it, each after its operands."""
    done: dict[Step, None] = {}
    pending = [root]
    while pending:
        step = pending[-1]
        waiting = [] if step in stops else [x for x in step.operands if x not in done]
        if waiting:
            pending += reversed(waiting)
        else:
            done[pending.pop()] = None
    return list(done)


def evaluate(root: Step, given: Mapping[Step, Tensor]) -> Any:
    """As eager would have. Gradients are recorded only if they are on now, and were then."""
    steps, values, records = ordered(root, given), dict(given), torch.is_grad_enabled()
    last_reader = {x: step for step in steps for x in step.operands}
    for step in steps:
        if step not in given:
            assert step.function is not None
            args, kwargs = trees.tree_map_only(Step, values.__getitem__, (step.args, step.kwargs))
            with step.modes._replace(grad=records and step.modes.grad).entered():
                values[step] = step.function(*args, **kwargs)
            del args, kwargs
            values = {x: value for x, value in values.items() if last_reader.get(x) is not step}
    return values[root]
