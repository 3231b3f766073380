"""The memory of a recorded tensor, and the rules for how long it stays deferred."""

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from attn_rewrite.deferred.memory import Memory, compute
from attn_rewrite.deferred.steps import Node
from attn_rewrite.deferred.tensor import drop_history
from attn_rewrite.internals import ambient, checkpoints, dispatch, operators
from attn_rewrite.recording import stored
from attn_rewrite.recording.inputs import Loan
from attn_rewrite.recording.places import Cause, Origin, Place
from attn_rewrite.recording.running import Call, Run, thread
from attn_rewrite.report import made
from attn_rewrite.shapes.pairwise import Kind

_KEPT = "a result that outlives the fused call"


class Recording(Memory):
    is_open = True

    def __init__(
        self,
        node: Node,
        checkpoint: checkpoints.Identity,
        origins: Sequence[Origin],
        loans: Sequence[Loan],
        run: Run,
    ) -> None:
        """The last of `origins` is the main one."""
        self.node, self.checkpoint = node, checkpoint
        self.origins, self.loans = origins, loans
        run.recordings += (weakref.ref(self),)

    def can_grow(self, x: Any, checkpoint: checkpoints.Identity, call: Call) -> bool:
        """Whether a call on `x`, which is one of its tensors, may be recorded.

        A checkpoint must get the same answer in both of its passes. So a recording that enters one
        is either computed, or pinned: it then keeps its recipe, even after it has been read.
        """
        is_waiting = (self.is_open or self.is_pinned) and not self.is_computed
        if checkpoint is None or checkpoint == self.checkpoint:
            return is_waiting and x.grad_fn is x.history
        if is_waiting and self._can_be_pinned(x, checkpoint):
            self.is_pinned = True
        if not self.is_pinned or (x.requires_grad and checkpoints.is_in_function(checkpoint)):
            return False
        is_written = self.is_computed and (x.is_inference() or operators.version(x) != self.version)
        return not is_written and x.grad_fn is x.history and call.repeat_in_recomputation()

    def _can_be_pinned(self, x: Any, checkpoint: checkpoints.Identity) -> bool:
        if not checkpoints.is_outermost_forward(checkpoint):
            return False
        is_mask = self.origins[-1].pairing.kind is not Kind.PRODUCT and not x.requires_grad
        return is_mask or not checkpoints.is_in_function(checkpoint)

    def check_inputs(self) -> None:
        for loan in self.loans:
            loan.check()

    def on_computed(self, contents: Tensor) -> None:
        origin, call = self.origins[-1], thread.call
        # After backward the kernel has done its saving, and the read costs less than it saved.
        if not any(node.is_spent for node in (self.node, *self.upstream)):
            for other in self.origins:
                other.note_computed()
        if call is not None:
            place = origin.place
            made.note_maker(contents, f"a call at {Path(place.file).name}:{place.line}")
            if origin.pairing.kind is not Kind.MASK:
                stored.begin_following(contents, origin, call)
            elif origin.is_quadratic:
                call.run.note_unfused(place, contents.shape, contents.dtype, _stored_mask(place))
        if not self.is_pinned:
            self.loans = ()


def _stored_mask(place: Place) -> Cause:
    return Cause("stays-quadratic", f"its [query, key] mask is needed whole by {place.reader}")


def settle(run: Run, has_failed: bool) -> None:
    """End the outermost call: compute what has outlived it, unless it is attention's weights.

    After an error nothing is computed, since the traceback holds every tensor.
    """
    survivors = [x for reference in run.recordings if (x := reference()) is not None]
    for recording in survivors:
        recording.is_open = False
    with dispatch.no_functions(), ambient.unhooked():
        for recording in reversed(survivors):
            _settle(recording, run, has_failed)


def _settle(recording: Recording, run: Run, has_failed: bool) -> None:
    """Compute or trim one recording that has outlived the call, and end its loans."""
    tensors, origin = recording.tensors(), recording.origins[-1]
    is_weights = origin.pairing.kind is not Kind.MASK and origin.is_fused
    if tensors and not recording.is_computed:
        if not (is_weights or recording.is_pinned or has_failed):
            compute(recording)
        for x in tensors if is_weights and not has_failed else ():
            if not (recording.is_computed or x.requires_grad):
                drop_history(x)
        if recording.is_computed:
            origin.place.reader, form = _KEPT, recording.node.step.form
            is_result = origin.pairing.may_be_result and not origin.has_softmax
            if origin.is_quadratic and origin.pairing.kind is not Kind.MASK and not is_result:
                run.note_unfused(origin.place, form.shape, form.dtype, origin.place.cause)
    for loan in recording.loans:
        loan.end()
