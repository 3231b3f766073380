"""Dispatch modes, fake tensors and subclasses."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partialmethod
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as real_tensors
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_subclass
from torch.utils._pytree import tree_any, tree_map_only

__all__ = ["FakeTensorMode", "TorchDispatchMode", "is_fake", "is_subclass", "real_tensors"]

no_functions = torch._C.DisableTorchFunction
no_subclass_functions = torch._C.DisableTorchFunctionSubclass


def wrapper(
    kind: type, shape: Sequence[int], strides: Sequence[int], dtype: Any, device: Any
) -> Any:
    """A tensor of the subclass `kind` that has no memory, and raises if asked for its address."""
    x: Any = torch.Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)  # type: ignore[arg-type, type-var]
    torch._C._set_throw_on_mutable_data_ptr(x)
    return x


def before_torchscript(kind: type, plain: Callable[[Any], torch.Tensor]) -> None:
    """From now on, give scripted code `plain(x)` for each `x` of this kind.

    Its fused kernels take a tensor's address without the dispatcher, and there is no hook.
    """

    def call(self: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if tree_any(lambda x: isinstance(x, kind), (args, kwargs)):
            args, kwargs = tree_map_only(kind, plain, (args, kwargs))
        return original(self, *args, **kwargs)

    for scripted in torch._C.ScriptFunction, torch._C.ScriptMethod:
        scripted.__call__ = partialmethod(call, scripted.__call__)  # type: ignore[method-assign, assignment]


@contextlib.contextmanager
def quiet_fake_mode() -> Iterator[None]:
    """Fake tensors whose errors stay out of the log."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    disabled, logger.disabled = logger.disabled, True
    try:
        with FakeTensorMode():
            yield
    finally:
        logger.disabled = disabled


def is_fake_limit(error: Exception) -> bool:
    """Whether fake tensors raised `error` where real ones might have run."""
    module = type(error).__module__
    return module.startswith(("torch._subclasses", "torch.fx")) or "tensor subclass" in str(error)
