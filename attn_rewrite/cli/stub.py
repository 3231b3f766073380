"""Code for the user to fill in, where a model's arguments or inputs cannot be guessed."""

import inspect
from typing import Any

from torch import nn

from attn_rewrite.cli.candidates import required


def stub(model: Any, builds: bool) -> str:
    """For a class, an instance or a function. With `builds`, it has `get_model` too."""
    kind = model if isinstance(model, type) else type(model)
    is_module = issubclass(kind, nn.Module)
    names = required(model.forward if is_module else model)[isinstance(model, type) and is_module :]
    inputs = [f'        "{name}": torch.randn(2, 1024, ...),' for name in names or ["x"]]
    lines = ["def get_inputs():", "    return {", *inputs, "    }"]
    if builds:
        wanted = required(model) or list(inspect.signature(model).parameters)[:3]
        call = [f"    return {model.__name__}(", *(f"        {x}=...," for x in wanted), "    )"]
        lines = ["def get_model():", *call, "", "", *lines]
    return "\n".join(lines)
