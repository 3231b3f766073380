"""The calls that a recording makes up, so that each step is pure and gives one tensor."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_rewrite.deferred.recipe import Form, Step
from attn_rewrite.internals import trees
from attn_rewrite.internals.ambient import Modes

_LIBRARIES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent.parent}/"


class Item(NamedTuple):
    """One of a function's results."""

    function: Any
    n: int

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return trees.tree_leaves(self.function(*args, **kwargs))[self.n]


class Write(NamedTuple):
    """A copy of a tensor, changed by `function` through some views."""

    views: tuple[Any, ...]
    function: Any

    def __call__(self, x: Tensor, view_arguments: Any, args: Any, kwargs: Any) -> Tensor:
        part = x = x.clone()
        for view, (own, named) in zip(self.views, view_arguments, strict=True):
            part = view(part, *own, **named)
        self.function(part, *args, **kwargs)
        return x


class View(NamedTuple):
    function: Any
    args: tuple[Any, ...]  # after the tensor
    kwargs: dict[str, Any]
    form: Form
    modes: Modes
    keeps_grad: bool

    def of(self, step: Step) -> Step:
        form = self.form._replace(requires_grad=step.form.requires_grad and self.keeps_grad)
        return Step(form, self.function, (step, *self.args), self.kwargs, self.modes, origin())


def origin() -> tuple[str, int] | None:
    """The innermost line of the model's own code."""
    frame: Any = sys._getframe(2)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)
