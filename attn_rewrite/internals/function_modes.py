"""The thread's stack of `TorchFunctionMode`s."""

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

_depth, _at = torch._C._len_torch_function_stack, torch._C._get_function_stack_at
_push, _pop = torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack


def is_on(mode: TorchFunctionMode) -> bool:
    depth = _depth()
    return depth > 0 and (_at(depth - 1) is mode or mode in _get_current_function_mode_stack())


def switch(mode: TorchFunctionMode, on: bool) -> None:
    """Put `mode` on the stack or take it off.

    It lies beneath the user's modes, which then see the calls that they would see without it, and
    can end before it does. Only the default device insists on being lower still.
    """
    depth = _depth()
    if depth == 0:
        if on:
            _push(mode)
        return
    if depth == 1 and _at(0) is mode:
        if not on:
            _pop()
        return
    others = [x for x in _get_current_function_mode_stack() if x is not mode]
    if on:
        others.insert(sum(isinstance(x, DeviceContext) for x in others), mode)
    for _ in range(depth):
        _pop()
    for x in others:
        _push(x)
