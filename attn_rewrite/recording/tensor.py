"""A deferred tensor whose recipe can grow, and which has aliases that see its writes."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from attn_rewrite.deferred.links import link
from attn_rewrite.deferred.recipe import Step
from attn_rewrite.deferred.tensor import Deferred, Leaves, Memory
from attn_rewrite.internals import dispatch, dynamo, trees
from attn_rewrite.recording.births import Birth
from attn_rewrite.recording.calls import View

_PROPERTIES = "shape dtype device ndim layout is_cuda is_cpu is_nested is_sparse is_meta is_leaf"
_PROPERTIES += " requires_grad grad_fn grad retains_grad"
# Calls that read no values
QUERIES = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_contiguous, Tensor.__len__),
    *(Tensor.is_floating_point, Tensor.is_complex, Tensor.element_size, torch.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
}
WATCHES = (Tensor.register_hook, Tensor.retain_grad)


class Source(NamedTuple):
    """Where a recording began."""

    birth: Birth
    module: str
    rewriter: "Rewriter"


class Rewriter(Protocol):
    def __call__(self, root: Step, leaves: Leaves, source: Source) -> Tensor | None:
        """The value of `root` by the pass, or None if the pass finds nothing to rewrite."""


class Recording(Memory):
    def __init__(self, step: Step, leaves: Leaves, source: Source, depth: int) -> None:
        super().__init__(step, leaves)
        self.source, self.depth, self.ended = source, depth, False
        self.names: weakref.WeakValueDictionary[int, Recorded] = weakref.WeakValueDictionary()


class Recorded(Deferred):
    memory: Recording
    step: Step
    views: tuple[View, ...] = ()  # from the tensor that owns the memory
    owner: "Recorded | None" = None
    node: Any = None  # the autograd node that it was given here

    def contents(self) -> Tensor:
        return _viewed(self.memory.read(), self.views)

    def alias(self) -> "Recorded":
        self.memory.ended = True  # the alias will not be told of a write
        twin = Recorded(self.memory, self.step)
        twin.step, twin.views = self.step, self.views
        return twin

    @property
    def is_as_recorded(self) -> bool:
        """False once autograd knows it as more than its step, as after a custom function."""
        return self.grad_fn is self.node and self.requires_grad == self.step.form.requires_grad

    @property
    def is_open(self) -> bool:
        return self.memory.value is None and not self.memory.ended and self.is_as_recorded

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with dispatch.no_functions():
            watched = args[:1] if func in WATCHES else ()
            for x in trees.tree_leaves(args[1]) if func is torch.autograd.grad else watched:
                if isinstance(x, Recorded):
                    x.step.watched = x.memory.ended = True
            if func not in QUERIES and func is not Tensor.detach:
                args = tuple(map(_in_autograd, args))
        return super().__torch_function__(func, types, args, kwargs)


dynamo.never_compile(Recorded.__torch_function__)


def _in_autograd(x: Any) -> Any:
    """To be read, an alias must be a view of the owner for autograd to see writes."""
    if isinstance(x, list | tuple) and any(isinstance(y, Recorded) for y in x):
        return [*map(_in_autograd, x)]
    if not isinstance(x, Recorded) or x.owner is None or x.step.is_watched:
        return x
    return _viewed(x.owner, x.views) if x.is_as_recorded else x


def _viewed(x: Tensor, views: Sequence[View]) -> Tensor:
    for view in views:
        with view.modes._replace(grad=view.modes.grad and torch.is_grad_enabled()).entered():
            x = view.function(x, *view.args, **view.kwargs)
    return x


def named(
    memory: Recording,
    views: tuple[View, ...],
    ancestors: Leaves,
    old: Recorded | None = None,
    step: Step | None = None,
) -> Recorded:
    """A new name for `memory`, or an `old` one brought up to date."""
    if step is None:
        step = memory.step
        for view in views:
            step = view.of(step)
    x = Recorded(memory, step) if old is None else old
    x = link(x, step, memory.leaves, ancestors, rewritten=old is not None)
    x.step, x.views, x.node, step.owner = step, views, x.grad_fn, weakref.ref(x)
    memory.names[id(x)] = x
    return x
