"""Every private PyTorch API that the package uses."""

from torch.utils._python_dispatch import _disable_current_modes as real_tensors

__all__ = ["real_tensors"]
