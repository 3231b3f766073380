"""Dispatch modes, fake tensors and subclasses."""

from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as real_tensors
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_subclass

__all__ = ["FakeTensorMode", "TorchDispatchMode", "is_fake", "is_subclass", "real_tensors"]


def is_fake_limit(error: Exception) -> bool:
    """Whether fake tensors raised `error` where real ones might have run."""
    module = type(error).__module__
    return module.startswith(("torch._subclasses", "torch.fx")) or "tensor subclass" in str(error)
