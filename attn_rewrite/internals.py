"""Every private PyTorch API that the package uses."""

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true as known
from torch.utils._python_dispatch import _disable_current_modes as real_tensors

__all__ = ["known", "real_tensors"]

no_autocast = torch._C._DisableAutocast
cpu_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
