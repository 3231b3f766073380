"""Huge pages for large results. Faulting small ones in can take as long as the attention."""

import ctypes
import mmap

from torch import Tensor

_HUGE = 2**21
LARGE = 2 * _HUGE  # bytes, from which a tensor surely holds one
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux alone has it
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def on_huge_pages(fresh: Tensor) -> Tensor:
    """For a dense tensor that nothing has written yet. The system is free to refuse."""
    if _ADVICE is not None and fresh.nbytes >= LARGE and fresh.is_cpu:
        skipped = -fresh.data_ptr() % _HUGE
        _madvise(fresh.data_ptr() + skipped, (fresh.nbytes - skipped) // _HUGE * _HUGE, _ADVICE)
    return fresh
