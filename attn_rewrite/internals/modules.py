"""A module's hooks."""

from collections.abc import Callable

from torch import nn


def remove_hooks(module: nn.Module, chosen: Callable[[object], bool]) -> None:
    """Those before and after forward. Handles would not survive a copy of the module."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if chosen(hook)]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)
