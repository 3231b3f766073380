"""The process-wide switches that decide which of PyTorch's attention kernels runs."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import _C

is_deterministic = _C._get_deterministic_algorithms
is_warn_only = _C._get_deterministic_algorithms_warn_only
is_flash_enabled = _C._get_flash_sdp_enabled


def sdpa_switches() -> Hashable:
    """All that `sdpa_kernel` and `use_deterministic_algorithms` have set."""
    return (
        _C._get_cudnn_sdp_enabled(),
        is_flash_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_math_sdp_enabled(),
        _C._get_overrideable_sdp_enabled(),
        tuple(_C._get_sdp_priority_order()),
        is_deterministic(),
        is_warn_only(),
    )


def guard_on_sdpa_switches() -> None:
    """If Dynamo is compiling a frame, have it compile again for other `sdpa_switches`."""
    if torch._guards.TracingContext.try_get() is None or torch.compiler.is_exporting():
        return
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    install_guard(GlobalStateSource().make_guard(_add_check))


def _add_check(builder: Any, guard: Any) -> None:
    """Dynamo calls this after tracing, when the switches are again as the frame found them."""
    expected = sdpa_switches()
    builder.guard_manager.root.add_lambda_guard(
        lambda _: sdpa_switches() == expected, ["the backends of sdpa_kernel changed"], None
    )
