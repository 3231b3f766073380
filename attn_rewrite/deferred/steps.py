"""How a deferred tensor is computed: a graph of pure calls, which holds no tensor itself."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_rewrite.deferred.templates import Template, join_arguments
from attn_rewrite.internals.ambient import Modes


class Form(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @classmethod
    def of(cls, x: Tensor) -> "Form":
        return cls(x.shape, x.stride(), x.dtype, x.device, x.requires_grad)


@dataclass(frozen=True, eq=False)
class Step:
    """A call without its tensors, and the form of its result. It can serve any number of runs."""

    form: Form
    function: Callable[..., Any]
    template: Template
    numbers: tuple[Any, ...] = ()
    modes: Modes = field(default_factory=Modes)
    is_inference: bool = False
    # Where `function` changes a copy of its first operand: the same call without the copy
    in_place: Callable[..., Any] | None = None
    line: tuple[str, int, int] | None = None  # the model's file, line and instruction

    def run(self, operands: Sequence[Tensor], may_overwrite: bool) -> Tensor:
        """Make the call. Gradients are recorded only if they are on now, and were then."""
        args, kwargs = join_arguments(self.template, operands, self.numbers)
        function = self.in_place if may_overwrite and self.in_place else self.function
        modes = self.modes._replace(grad=self.modes.grad and torch.is_grad_enabled())
        inference = torch.inference_mode() if self.is_inference else contextlib.nullcontext()
        with inference, modes.entered():
            return function(*args, **kwargs)


class Stored(NamedTuple):
    """A node's value with a history of its own, through which the node's gradient is passed."""

    value: Tensor
    witness: Tensor  # shares its version counter with the tensor that the model holds
    version: int
    sources: dict["Node", Tensor]  # where that history begins
    views: Sequence["Node"]  # whose values lie in the same memory


_counter = itertools.count()


class Node:
    """A tensor in a recipe. As it is, it stands for an input."""

    step: Any = None
    operands: Sequence["Node"] = ()
    order = -1  # in which the model made the calls
    # The rest is for a node that requires a gradient.
    tensor: Any = NoneType  # a weak reference to the tensor that shows it
    is_built_on = False  # whether a kernel's result or a hook is tied to its link
    is_spent = False  # whether such a result's backward has run
    stored: Stored | None = None

    def forget_tensor(self) -> None:
        self.tensor = NoneType


class StepNode(Node):
    """One run of a step on other nodes."""

    def __init__(self, step: Step, operands: Sequence[Node] = ()) -> None:
        self.step, self.operands, self.order = step, operands, next(_counter)


Values = dict[Node, Tensor]


def nodes_behind(roots: Collection[Node], stops: Collection[Node] = ()) -> list[Node]:
    """`roots` and the nodes that they are made from, as far back as `stops`, earliest first."""
    found, pending = set(roots), list(roots)
    for node in pending:
        for operand in () if node in stops else node.operands:
            if operand not in found:
                found.add(operand)
                pending.append(operand)
    return sorted(found, key=lambda node: node.order)


def evaluate(roots: Sequence[Node], given: Values) -> list[Tensor]:
    """The values of `roots`, by the calls that eager would have made, in its order.

    A write changes its tensor in place, as in eager, unless the old value is given or wanted.
    """
    nodes = [node for node in nodes_behind(roots, given) if node not in given]
    last_reader = {operand: node for node in nodes for operand in node.operands}
    values = dict(given)
    for node in nodes:
        may_overwrite = not any(x in given or x in roots for x in node.operands[:1])
        values[node] = node.step.run([values[x] for x in node.operands], may_overwrite)
        for operand in set(node.operands):
            if last_reader[operand] is node and operand not in roots:
                del values[operand]
    return [values[root] for root in roots]
