"""Dispatch modes, fake tensors and subclasses."""

import contextlib
import logging
from collections.abc import Iterator

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as real_tensors
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_subclass

__all__ = ["FakeTensorMode", "TorchDispatchMode", "is_fake", "is_subclass", "real_tensors"]

no_functions = torch._C.DisableTorchFunction
with_functions = torch._C._EnableTorchFunction
are_functions_enabled = torch._C._is_torch_function_enabled
no_subclass_functions = torch._C.DisableTorchFunctionSubclass


@contextlib.contextmanager
def quiet(mode: FakeTensorMode) -> Iterator[None]:
    """Enter `mode`, and keep its errors out of the log."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    disabled, logger.disabled = logger.disabled, True
    try:
        # Without the Python dispatcher, some operators would fix their symbolic sizes.
        with mode, enable_python_dispatcher() if mode.shape_env else contextlib.nullcontext():
            yield
    finally:
        logger.disabled = disabled


def is_fake_limit(error: Exception) -> bool:
    """Whether fake tensors raised `error` where real ones might have run."""
    module = type(error).__module__
    return module.startswith(("torch._subclasses", "torch.fx")) or "tensor subclass" in str(error)
