"""Letting go of Triton's binaries only when the card has finished with them.

Triton unloads a binary's machine code when its last reference goes, even if launches of it are
still queued.
"""

import weakref
from typing import Any

import torch

_retired: list[tuple[int, Any]] = []  # each binary that nothing leases, with its device


class Lease:
    """Keeps `binary` loaded. When the lease goes, the binary waits for `unload_retired`."""

    def __init__(self, binary: Any, device: int) -> None:
        self.binary = binary
        weakref.finalize(self, _retired.append, (device, binary))


def unload_retired() -> None:
    """Wait for the cards that have retired binaries, and then drop those."""
    if not _retired or is_capturing():
        return
    leaving = _retired[:]
    del _retired[: len(leaving)]
    if torch.cuda.is_initialized():
        for device in {device for device, _ in leaving}:
            torch.cuda.synchronize(device)


def is_capturing() -> bool:
    """Whether launches are going into a CUDA graph, which forbids waiting for the card."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
