"""A pass as a list of allocations and launches, which is written once and then only replayed.

Nothing here waits for the device, copies to it, or keeps a tensor, so CUDA graphs can capture it.
"""

import copy
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attn_rewrite.kernels.triton.arguments import VECTOR
from attn_rewrite.kernels.triton.compiled import launcher
from attn_rewrite.kernels.triton.pointwise import INTERPRETED
from attn_rewrite.kernels.triton.unloading import is_capturing

_MAX_SCRIPTS = 1024
_scripts: dict[tuple[object, ...], "Script"] = {}
_captured: set["Script"] = set()  # a CUDA graph may launch their binaries at any later time


class RewriteError(Exception):
    """The writer has changed its mind, and must begin again."""


class Slot:
    """A tensor's place among the arguments. Triton's launcher asks it only for an address."""

    data_ptr: Callable[[], int]

    def __init__(self, number: int) -> None:
        self.number = number


class Script:
    def __init__(self, given: Sequence[Tensor]) -> None:
        self.device = given[0].device
        self._slots: dict[int, Slot] = {}  # by the id of the tensor that was written in its place
        self._written: list[Tensor] = []
        self._makers: list[Callable[[], Tensor]] = []
        self._launches: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self._results: list[int | None] = []
        for x in given:
            self._enter(x)

    def made(self, make: Callable[[], Tensor], like: Tensor) -> Tensor:
        """Stands for what `make` gives at each replay, laid out as the meta tensor `like` is."""
        self._makers.append(make)
        return self._enter(like)

    def empty(self, like: Tensor) -> Tensor:
        make = partial(torch.empty_strided, dtype=like.dtype, device=self.device)
        return self.made(partial(make, tuple(like.shape), like.stride()), like)

    def zeros(self, like: Tensor) -> Tensor:
        make = partial(torch.zeros, like.shape, dtype=like.dtype, device=self.device)
        return self.made(make, like)

    def launch(
        self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: Any
    ) -> None:
        """Raises `OutOfResources` or `MiscompiledError` now, or not at all."""
        run = launcher(kernel, grid, arguments, options)
        self._launches.append((run, _mapped(arguments, lambda x: self._slots[id(x)])))

    def close(self, results: Sequence[Tensor | None]) -> None:
        self._results = [None if x is None else self._slots[id(x)].number for x in results]
        self._written.clear()

    def __call__(self, given: Sequence[Tensor]) -> list[Any]:
        tensors = [*given, *[make() for make in self._makers]]
        for slot, x in zip(self._slots.values(), tensors, strict=True):
            slot.data_ptr = x.data_ptr().__int__
        for run, arguments in self._launches:
            run(*_mapped(arguments, lambda x: tensors[x.number]) if INTERPRETED else arguments)
        return [None if n is None else tensors[n] for n in self._results]

    def _enter(self, x: Tensor) -> Tensor:
        self._slots[id(x)] = Slot(len(self._slots))
        self._written.append(x)  # or its id could be used again
        return x


def replay(write: Callable[..., Any], facts: tuple[Any, ...], given: Sequence[Tensor]) -> list[Any]:
    """The results of `write(script, *facts, *given)`, which must read no tensor's contents."""
    device = given[0].get_device()
    layouts = [(x.shape, x.stride(), x.dtype, x.data_ptr() % VECTOR) for x in given]
    key = (write, facts, device, threading.get_ident(), *layouts)  # slots are not to be shared
    with torch.cuda.device(device):
        while (script := _scripts.get(key)) is None:
            if len(_scripts) >= _MAX_SCRIPTS:  # decoding meets each length only for one step
                _scripts.clear()
            apart = [x.detach() for x in given]  # one tensor may be given twice, this time only
            script = Script(apart)
            try:
                script.close(write(script, *facts, *apart))
                _scripts[key] = script
            except RewriteError:
                continue
        if is_capturing():
            _captured.add(script)
        return script(given)


def _mapped(x: Any, function: Callable[[Any], Any]) -> Any:
    """`x` with `function` applied to each tensor or slot in it."""
    if isinstance(x, tuple):
        parts = [_mapped(part, function) for part in x]
        return x._make(parts) if hasattr(x, "_make") else tuple(parts)
    if isinstance(x, TensorDescriptor):
        x = copy.copy(x)
        x.base = function(x.base)
    return function(x) if isinstance(x, Tensor | Slot) else x
