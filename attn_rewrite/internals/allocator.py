"""Watching the CPU allocator."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """A list, filled on exit, of the bytes given out (positive) and taken back, in order."""
    from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

    # Unlike Kineto, this profiler leaves standard error alone.
    shapes = stacks = flops = modules = False
    flags = shapes, True, stacks, flops, modules
    config = ProfilerConfig(ProfilerState.CPU, *flags, _ExperimentalConfig())
    changes: list[int] = []
    torch.autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    events.sort(key=lambda event: threads[0][0].cpu_elapsed_us(event))
    changes += [event.cpu_memory_usage() for event in events]
