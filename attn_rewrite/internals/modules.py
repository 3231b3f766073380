"""How a module is called."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

# Where a module has this attribute, `__call__` calls it in place of the hooks and `forward`.
# Copies and pickles drop it. `Module.compile` sets it too.
CALL_SLOT = "_compiled_call_impl"
_UNSCRIPTED = "__jit_ignored_attributes__"


def set_call(module: nn.Module, call: Callable[..., Any], mark: str) -> None:
    """Have `module` run `call`, and keep that under `mark` too, where copies and pickles see it."""
    # TorchScript fails on the slot's annotation.
    unscripted = [*getattr(type(module), _UNSCRIPTED, ()), CALL_SLOT, mark, _UNSCRIPTED]
    vars(module).update({CALL_SLOT: call, mark: call, _UNSCRIPTED: unscripted})


def unset_call(module: nn.Module, mark: str, previous: Callable[..., Any] | None) -> None:
    """Undo `set_call`. If `Module.compile` has set the slot since, that stays."""
    attributes = vars(module)
    attributes.pop(_UNSCRIPTED, None)
    if attributes.pop(mark) is attributes.get(CALL_SLOT, ...):
        del attributes[CALL_SLOT]
        if previous is not None:
            attributes[CALL_SLOT] = previous


def callers_hooks_and_forward() -> Any:
    """For the function in `CALL_SLOT`: the method that it stands for, of the module being called.

    That is not always the module that was given the function, as DataParallel's replicas share it.
    """
    return sys._getframe(2).f_locals["self"]._call_impl


def hooks_and_forward(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` runs more than its `forward`."""
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return any(getattr(module, x) or getattr(nn.modules.module, f"_global{x}") for x in kinds)


def remove_hooks(module: nn.Module, chosen: Callable[[object], bool]) -> None:
    """Remove the `chosen` ones of those before and after forward."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if chosen(hook)]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)
