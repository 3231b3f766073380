"""Cards that are not there: Triton's real compiler and launcher, over a driver that runs nothing.

CPU tensors stand in for the card's. The process must use neither Triton's interpreter nor a GPU.
"""

import re
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from functools import lru_cache
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from attn_rewrite.kernels.triton import compiled, flash, hazards, launch, prepass, script, tiles
from attn_rewrite.kernels.triton import kernel as registered
from tests.kernels import libcuda

# Numbers from cuda.h
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, _MAX_THREADS_PER_BLOCK = 97, 0
_INVALID = b"invalid value"


class Hardware(NamedTuple):
    processors: int
    shared_memory: int  # bytes that one program may use


CARDS = {
    "sm_80": Hardware(108, 166_912),  # A100
    "sm_86": Hardware(72, 101_376),  # A10
    "sm_89": Hardware(128, 101_376),  # RTX 4090
    "sm_90": Hardware(132, 232_448),  # H100
    "sm_100": Hardware(148, 232_448),  # B200
    "sm_120": Hardware(170, 101_376),  # RTX 5090
}


class Attempt(NamedTuple):
    binary: Any
    plan: Any  # its last argument
    refusal: str | None = None  # why it was not launched


@contextmanager
def card(family):
    """Make the current device one of this family."""
    hardware = CARDS[family]

    def device_attribute(value: POINTER(c_int), which: c_int):
        value[0] = hardware.shared_memory if which == _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN else 32

    def function_attribute(value: POINTER(c_int), which: c_int):
        value[0] = 1024 if which == _MAX_THREADS_PER_BLOCK else 0

    libcuda.load()
    driver = CudaDriver()
    driver.get_current_device = [*CARDS].index(family).__int__  # Triton caches by device
    driver.get_current_stream = int
    driver.get_device_capability = lambda device: divmod(int(family[3:]), 10)
    chosen = tiles.Card(family, hardware.processors)
    with (
        libcuda.answering("cuDeviceGetAttribute", device_attribute),
        libcuda.answering("cuFuncGetAttribute", function_attribute),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(tiles, "card_of", lambda device: chosen),
        mock.patch.object(registered, "device_obstacle", lambda device: None),
        mock.patch.object(script, "_scripts", {}),
        mock.patch.object(launch, "_replacements", {}),
    ):
        yield


@contextmanager
def watched():
    """A list of the attempts to launch a kernel, each checked against what reached the driver."""
    attempts, load, check = [], CompiledKernel.__getitem__, hazards.check

    def noting_refusal(step, binary, *arguments):
        try:
            return step(binary, *arguments)
        except (OutOfResources, hazards.MiscompiledError) as error:
            attempts.append(Attempt(binary, _plan(binary), str(error)))
            raise

    def checked(binary, grid):
        run = noting_refusal(load, binary, grid)

        def run_checked(*arguments):
            _launch_and_compare(binary, run, arguments)
            attempts.append(Attempt(binary, _plan(binary)))

        return run_checked

    with (
        libcuda.answering("cuGetErrorString", _error_string),
        libcuda.answering("cuPointerGetAttribute", _device_pointer),
        libcuda.answering("cuTensorMapEncodeTiled", _encode_tensor_map),
        mock.patch.object(CompiledKernel, "__getitem__", checked),
        mock.patch.object(hazards, "check", lambda binary: noting_refusal(check, binary)),
    ):
        yield attempts


class _Idle:
    """A binary whose launches do nothing."""

    def __getitem__(self, grid):
        return lambda *arguments: None


@contextmanager
def counted(most=compiled.MOST_BINARIES):
    """A list of the names of the kernels that would be compiled. None is, and none is launched."""
    names = []

    def note(source, options):
        names.append(source.name)
        return _Idle()

    with (
        mock.patch.object(triton, "compile", note),
        mock.patch.object(hazards, "check", lambda binary: None),
        mock.patch.object(compiled, "_binary", lru_cache(most)(compiled._binary.__wrapped__)),
        mock.patch.object(script, "_scripts", {}),
    ):
        yield names


def _plan(binary):
    return binary.src.constants.get((len(binary.src.signature) - 1,))


def _error_string(error: c_int, text: POINTER(c_char_p)):
    text[0] = _INVALID


def _device_pointer(value: POINTER(c_uint64), which: c_int, pointer: c_uint64):
    value[0] = pointer


def _encode_tensor_map(
    result: POINTER(c_uint64), dtype: c_int, rank: c_int, address: c_uint64,
    shape: POINTER(c_uint64), strides: POINTER(c_uint64), box: POINTER(c_uint32),
    steps: c_void_p, interleave: c_int, swizzle: c_int,
):  # fmt: skip
    """The documented limits, for two-byte elements. The map holds the address, to be compared."""
    result[0], row = address, 2 * box[0]
    return (
        address % 16 == row % 16 == 0
        and 1 <= rank <= 5
        and all(0 < n <= 2**32 for n in shape[:rank])
        and all(0 < n <= 256 for n in box[:rank])
        and all(n % 16 == 0 and n < 2**40 for n in strides[: rank - 1])
        and (not swizzle or row <= 16 << swizzle)
    )


def _launch_and_compare(binary, run, arguments):
    """The machine code's parameters must be the arguments, and be what it was compiled for."""
    declared = re.findall(r"\.param.*", binary.asm["ptx"].split(".entry")[1].partition(")")[0])
    kinds = [c_int32 if re.search(r"\.[ub]32", parameter) else c_int64 for parameter in declared]
    received = []

    def launch_kernel(config: POINTER(c_uint32), function: c_void_p, values: POINTER(c_void_p)):
        received.extend(kind.from_address(values[n]).value for n, kind in enumerate(kinds))
        return config[0] < 2**31 and max(config[1:3]) < 2**16  # the grid

    with libcuda.answering("cuLaunchKernelEx", launch_kernel):
        run(*arguments)
    types = tuple(binary.src.signature.values())
    assert received == [*_flattened(arguments, types, binary.src, ()), 0, 0]  # no scratch memory


def _flattened(x, kind, source, path):
    if isinstance(kind, tuple):
        for n, part in enumerate(zip(x, kind, strict=True)):
            yield from _flattened(*part, source, (*path, n))
    elif kind == "constexpr":
        assert x == source.constants[path], path
    elif isinstance(x, TensorDescriptor):
        yield from (x.base.data_ptr(), *x.shape, *x.strides)
    else:
        number = x.data_ptr() if hasattr(x, "data_ptr") else x
        assert all(number % unit == 0 for _, unit in source.attrs.get(path, ())), path
        yield number


def step(problem, wanted=()):
    """Forward, and backward unless `wanted` is None."""
    problem = prepass.with_block_map(problem)
    out, statistics = flash.forward(problem)
    if wanted is not None:
        flash.backward(problem, out, statistics, torch.empty_like(out), wanted)


def attempts_at(problem, family, wanted=()):
    with card(family), watched() as attempts:
        step(problem, wanted)
    return attempts
