"""Running the CPU kernel with every tensor against a page that may not be touched."""

import ctypes
import mmap

import torch

from attn_rewrite.kernels.cpu import launch

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded_bytes(size, at_end):
    """All ones, which is NaN to whatever reads them unwritten."""
    room = size + -size % mmap.PAGESIZE
    whole = torch.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), dtype=torch.uint8).fill_(255)
    for start in 0, mmap.PAGESIZE + room:
        assert _mprotect(whole.data_ptr() + start, mmap.PAGESIZE, 0) == 0
    return whole[mmap.PAGESIZE + (room - size) * at_end :][:size]


def span(x):
    """The elements from the first of `x` to its last."""
    length = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    return x.detach().as_strided((length,), (1,))


def guard(monkeypatch, at_end):
    """A stray access then kills the process. The guard is after each tensor, or before it."""
    run = launch._run

    def run_guarded(plan, tensors):
        moved, written = {}, []
        for name, x in tensors.items():
            split = plan.division.splits > 1 and name in (
                ("dq",) if plan.backward else ("out", "statistics")
            )
            source = span(launch._every_part(x, plan.division.splits) if split else x)
            copy = guarded_bytes(source.nbytes, at_end).view(x.dtype)
            if name not in (("dq", "dk", "dv", "dsink", "sums") if plan.backward else ("out",)):
                copy.copy_(source)
            moved[name] = copy.as_strided(x.shape, x.stride())
            written.append((source, copy))
        run(plan, moved)
        for source, copy in written:
            source.data.copy_(copy)

    monkeypatch.setattr(launch, "_run", run_guarded)
    monkeypatch.setattr(launch, "_new_scratch", lambda _, size: guarded_bytes(size, at_end))
