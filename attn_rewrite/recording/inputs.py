"""Keeping the stored tensors that a recording will read, so that no later write can reach them.

A small one is copied. A `[query, key]` one is borrowed where backward will not need it, or where
eager's would too, and is copied only if a write is about to come. Otherwise all layers share one
copy. Nothing here waits for a GPU.
"""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_rewrite.deferred.steps import Form
from attn_rewrite.internals import ambient, operators
from attn_rewrite.kernels.keeping import copied, snapshot
from attn_rewrite.kernels.storage import distinct
from attn_rewrite.kernels.triton.prepass import BLOCK_MAP
from attn_rewrite.recording.calls import positions

MOST_BLOCK_MAPS = 2  # some models alternate between a local mask and a global one
CHANGED = (
    "a mask or bias was changed by compiled code or another thread, while fused attention had yet"
    " to read it: pass a new tensor in place of refilling it"
)


def can_look_at(x: Tensor) -> bool:
    """Whether the values of `x` can be compared without a wait. That is surer than any record."""
    return x.is_cpu


def private_copy(x: Tensor) -> Tensor:
    """A differentiable copy, in which what `x` only repeats is stored once."""
    return snapshot(x) if 0 in x.stride() else x.clone()


class Loan:
    """A tensor that recordings read from the model's own memory."""

    def __init__(self, x: Tensor, is_saved_by_eager: bool) -> None:
        self.alias, self.is_saved_by_eager = x.detach(), is_saved_by_eager
        self.is_ended = False
        self._version = _version(x)

    def check(self) -> None:
        if not self.is_ended and _version(self.alias) != self._version:
            raise RuntimeError(CHANGED)

    def end(self) -> None:
        """Give the alias a copy, in place, for every recording that holds it.

        If it is too late for that, `check` will raise for any that is still read.
        """
        if not self.is_ended and _version(self.alias) == self._version:
            with torch.inference_mode(self.alias.is_inference()):
                self.alias.data = copied(self.alias)
            self.is_ended = True


class _Layout(NamedTuple):
    """Which part of its storage a tensor shows, and as of which write."""

    form: Form
    is_inference: bool
    offset: int
    version: int

    @classmethod
    def of(cls, x: Tensor) -> "_Layout":
        form = Form(x.shape, x.stride(), x.dtype, x.device, requires_grad=False)
        return cls(form, x.is_inference(), int(x.storage_offset()), _version(x))


@dataclass
class _Facts:
    """What is known about one storage."""

    copies: dict[_Layout, weakref.ref[Tensor]] = field(default_factory=dict)
    counts_at: int | None = None  # the version at which it held 0, 1, 2...


class Keeper:
    """What is known about stored tensors, for the length of one outermost fused call.

    A fact holds until the tensor's version changes or `note_write` is called. The latter also
    covers `.data` and inference mode, which no version does.
    """

    def __init__(self) -> None:
        self.has_facts = False
        self._facts: weakref.WeakKeyDictionary[Any, _Facts] = weakref.WeakKeyDictionary()
        self._loans: list[weakref.ref[Loan]] = []
        self._block_maps: dict[Hashable, tuple[Tensor, Any]] = {}

    def has_loans(self) -> bool:
        if self._loans:
            self._loans = [x for x in self._loans if (loan := x()) and not loan.is_ended]
        return bool(self._loans)

    def borrow(self, x: Tensor, is_saved_by_eager: bool) -> Loan | None:
        """A loan of `x`. None if NumPy may write it, or it is a parameter, which FSDP may free."""
        is_parameter = x.requires_grad or ambient.is_parameter(x)
        if is_parameter or not x.untyped_storage().resizable():
            return None
        self._facts_of(x)
        self._loans.append(weakref.ref(loan := Loan(x, is_saved_by_eager)))
        return loan

    def shared_copy(self, x: Tensor) -> Tensor:
        """A copy that serves every layer for as long as `x` is unchanged."""
        copies, layout = self._facts_of(x).copies, _Layout.of(x)
        if can_look_at(x):
            copy = self._equal_copy(x, layout)
        else:
            copy = copies[layout]() if layout in copies else None
        if copy is None:
            copy = copied(x.detach())
            copies[layout] = weakref.ref(copy)
        return _WithValues.apply(x, copy) if x.requires_grad and torch.is_grad_enabled() else copy

    def note_positions(self, x: Tensor) -> None:
        """`x` fills its memory with 0, 1, 2..."""
        self._facts_of(x).counts_at = _version(x)

    def are_positions(self, x: Tensor) -> bool:
        """Whether `x` counts 0, 1, 2... along one axis. The pass then knows a distance for one."""
        if x.dtype not in (torch.int32, torch.int64) or not x.dim() or not x.is_contiguous():
            return False
        if not 1 < x.numel() == max(x.shape):
            return False
        if can_look_at(x):
            return torch.equal(x, positions(x.shape, x.dtype, x.device))
        facts = self._facts.get(x.untyped_storage())
        return facts is not None and facts.counts_at == _version(x) and not x.storage_offset()

    def block_map(
        self, spec: str, operands: Sequence[Any], sizes: Any, shape: Any, device: Any
    ) -> Tensor:
        """The pre-pass over a mask, once for the layers that share it."""
        read = [x if x is None else (x.data_ptr(), _Layout.of(x)) for x in operands]
        key = spec, *read, *sizes, *shape
        if key not in self._block_maps:
            if len(self._block_maps) == MOST_BLOCK_MAPS:
                del self._block_maps[next(iter(self._block_maps))]
            # The operands are held, so that no other tensor takes their addresses.
            self._block_maps[key] = BLOCK_MAP(spec, operands, sizes, shape, device), operands
        return self._block_maps[key][0]

    def note_write(self, x: Tensor) -> bool:
        """Prepare for a write to `x`'s memory. Returns whether anything relied on it."""
        storage = x.untyped_storage()
        if self._facts.pop(storage, None) is None:
            return False
        self._block_maps.clear()
        for reference in self._loans:
            if (loan := reference()) and loan.alias.untyped_storage() is storage:
                loan.end()
        return True

    def _equal_copy(self, x: Tensor, layout: _Layout) -> Tensor | None:
        """A copy with the values of `x`, whichever tensor it was made from."""
        for facts in self._facts.values():
            for other, reference in facts.copies.items():
                is_alike = (other.form, other.is_inference) == (layout.form, layout.is_inference)
                copy = reference() if is_alike else None
                if copy is not None and torch.equal(distinct(copy), distinct(x)):
                    return copy
        return None

    def _facts_of(self, x: Tensor) -> _Facts:
        self.has_facts = True
        return self._facts.setdefault(x.untyped_storage(), _Facts())


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else operators.version(x)


class _WithValues(torch.autograd.Function):
    """The values of a copy, with the history of its original."""

    @staticmethod
    def forward(ctx: Any, original: Tensor, copy: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        alias = copy.detach()
        alias.shared_copy = copy  # type: ignore[attr-defined]  # so that later layers still find it
        return alias

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None
