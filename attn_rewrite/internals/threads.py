"""PyTorch's intra-op thread pool, through its stable C interface."""

import ctypes
from functools import cache
from typing import Any

import torch


def run(function: int, threads: int, context: int) -> None:
    """Calls machine code `function(begin, end, context)` on shares of `range(threads)`.

    It returns when all have, and holds no Python lock meanwhile.
    """
    if _parallel_for()(0, threads, 1, function, context):
        raise RuntimeError("PyTorch could not start its threads")


@cache
def _parallel_for() -> Any:
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for  # in a library that this one links
    function.argtypes = [*[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 2]
    return function
