"""What the allocator really gives out, and how much the machine has left."""

import contextlib
import gc
import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from attn_rewrite.internals import allocator

T = TypeVar("T")
_UNKNOWN_MACHINE = 2**32
# (limit, usage) of the container, in cgroup versions 2 and 1
_CGROUPS = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def measure(run: Callable[[], T], device: torch.device) -> tuple[int, T]:
    """The most bytes that `run` holds at once, beyond what was held before it, and its result."""
    gc.collect()  # garbage freed during the run would hide part of its peak
    if device.type == "cuda":
        # cuBLAS takes workspaces on first use, and keeps them. Autograd's thread has its own.
        with torch.inference_mode(False), torch.enable_grad():
            one = torch.ones(2, 2, device=device, requires_grad=True)
            one.mm(torch.addmm(one[0], one, one)).sum().backward()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        result = run()
        return torch.cuda.max_memory_allocated(device) - before, result
    with allocator.cpu_allocations() as changes:
        result = run()
    return max(itertools.accumulate(changes, initial=0)), result


def room(device: torch.device) -> int:
    """The largest predicted peak that is safe to attempt."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(0.8 * (torch.cuda.mem_get_info(device)[0] + cached))
    # Running out of host memory kills the process or freezes the machine, so stay well clear.
    return min([_host_available(), *(_container_available(*files) for files in _CGROUPS)]) // 2


def _host_available() -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text()):
            return int(found[1]) * 1024
    with contextlib.suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return _UNKNOWN_MACHINE


def _container_available(*files: str) -> int:
    try:
        limit, usage = (int(Path("/sys/fs/cgroup", name).read_text()) for name in files)
    except (OSError, ValueError):
        return 2**63
    return max(limit - usage, limit // 4)  # usage counts file caches, which give way
