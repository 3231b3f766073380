"""Lazy modules, which have no weights until their first call."""

import contextlib
import copy
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from attn_rewrite.inspection.replica import Blank
from attn_rewrite.internals import trees


class _DoneError(Exception):
    pass


def has_lazy_weights(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(
        map(is_lazy, (*model.parameters(), *model.buffers()))
    )


def initialised(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
    """A copy, run only until it has all its weights."""

    def stop(*_: Any) -> None:
        if not has_lazy_weights(model):
            raise _DoneError

    def made(x: Any) -> Any:
        return x.fill(x.shape).to(x.dtype) if isinstance(x, Blank) else copy.deepcopy(x)

    model = copy.deepcopy(model)
    args, kwargs = trees.tree_map(made, (args, kwargs))
    with contextlib.ExitStack() as stack, torch.random.fork_rng([]), torch.no_grad():
        for module in filter(has_lazy_weights, model.modules()):
            stack.enter_context(module.register_forward_hook(stop))
        with contextlib.suppress(_DoneError):
            model(*args, **kwargs)
    return model
