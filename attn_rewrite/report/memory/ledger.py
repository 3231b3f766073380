"""Fake tensors that keep account of the memory which real ones would take."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.internals import dispatch, operators, trees
from attn_rewrite.report.memory.workspace import workspace

aten = torch.ops.aten
CUDA_BLOCK = 512  # the caching allocator's granularity


class TooLongError(IndexError):
    """Positions run past the end of an embedding table, which fake tensors would not notice."""


class Ledger(dispatch.FakeTensorMode):
    """Counts each storage from the op that makes it until its last reference dies.

    `target` is the kind of device to account for. The tensors may name the CPU in its stead.
    """

    def __init__(self, target: str) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.target = target
        self.live = self.peak = self.calls = 0
        self.sizes: list[int] = []  # of every allocation, in order
        self._held: dict[int, int] = {}  # bytes, by storage
        self._positions: dict[int, int] = {}  # the end of the `arange` that a storage holds
        self.guessed = False  # whether the model branched on values
        self._found_any = self._paused = False

    def restart(self) -> None:
        self.peak, self.calls, self.sizes = self.live, 0, []

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._paused or getattr(func, "namespace", "") == "prim":
            return super().dispatch(func, types, args, kwargs or {})
        if func is aten.equal.default or (func is operators.read_scalar and _is_flag(args[0])):
            self.guessed = True
            return not self._found_any  # checks pass: `all` holds, and `any` finds nothing
        with self.paused():  # a fake op may be made of others, which the real one does not call
            result = super().dispatch(func, types, args, kwargs or {})
            if result is not NotImplemented:
                self._record(func, args, _tensors((args, kwargs)), _tensors(result))
        return result

    def _record(self, func: Any, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.calls += 1
        given = set(map(_key, inputs))
        for x in outputs:
            if _key(x) not in given and _key(x) not in self._held:
                self._hold(x, x.untyped_storage().nbytes())
                self.sizes.append(self._held[_key(x)])
                weakref.finalize(x.untyped_storage(), self._release, _key(x))
        op = getattr(func, "overloadpacket", None)
        if op is aten.bernoulli_ and self.target == "cuda" and _key(args[0]) in self._held:
            # The CPU's dropout keeps its noise in floats. CUDA's keeps a byte for each element.
            self._hold(args[0], args[0].numel())
        self._found_any = op is aten.any
        self._follow_positions(op, args, inputs, outputs)
        if op is not aten.empty_like:  # its size is in doubt until the next op
            self.peak = max(self.peak, self.live + workspace(func, args, self.target))

    def _hold(self, x: Tensor, size: int) -> None:
        if self.target == "cuda":
            size += -size % CUDA_BLOCK
        self.live += size - self._held.get(_key(x), 0)
        self._held[_key(x)] = size

    def _release(self, key: int) -> None:
        self.live -= self._held.pop(key)
        self._positions.pop(key, None)

    def _follow_positions(
        self, op: Any, args: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        end = self._positions.get(_key(inputs[-1])) if inputs else None
        if op is aten.arange and len(args) <= 2 and isinstance(args[-1], int):
            self._positions[_key(outputs[0])] = args[-1]
        elif end and len(inputs) == 1 and op in (aten.add, aten.repeat, aten.clone):
            offset = args[1] if op is aten.add and isinstance(args[1], int) else 0
            self._positions[_key(outputs[0])] = end + offset
        elif end and op in (aten.slice, aten.select):
            del self._positions[_key(inputs[-1])]
        elif end and op is aten.embedding and end > len(args[0]):
            raise TooLongError(f"its position embedding holds {len(args[0])} positions, not {end}")


def _tensors(tree: Any) -> list[Tensor]:
    leaves = trees.tree_leaves(tree)
    return [x for x in leaves if isinstance(x, Tensor) and x.layout == torch.strided]


def _is_flag(x: Tensor) -> bool:
    return x.dtype == torch.bool and getattr(x, "constant", None) is None


def _key(x: Tensor) -> int:
    return id(x.untyped_storage())
