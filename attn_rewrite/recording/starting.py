"""Starting a recording, at a call in which two long axes meet."""

import weakref
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch

from attn_rewrite.internals import ambient, checkpoints, dispatch
from attn_rewrite.recording import allowed
from attn_rewrite.recording.pairings import PAIRINGS
from attn_rewrite.recording.places import Cause, Origin, model_frame
from attn_rewrite.recording.record import record
from attn_rewrite.recording.respelling import RESPELLINGS
from attn_rewrite.recording.running import Call
from attn_rewrite.recording.stored import begin_following, has_followed
from attn_rewrite.recording.tensor import ORDINARY, Recorded
from attn_rewrite.recording.unrecorded import note_pairing
from attn_rewrite.shapes.pairwise import Kind, Pairing

_TRANSFORM = Cause("inside-transform", "it runs under a torch.func transform, or on dual tensors")
_FUNCTION = Cause("inside-transform", "it is inside a custom function with `setup_context`")
_SUBCLASS = Cause("unsupported-tensor", "an input is a tensor subclass")


def start(call: Call, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call's result, if it is a start. NotImplemented if it is yet to be made."""
    state = ambient.call_state()
    if state is None and ambient.is_traced():  # a trace would guard on any look at its sizes
        return NotImplemented
    spelling = func
    if func in RESPELLINGS:
        func, args, kwargs = RESPELLINGS[func](*args, **kwargs)
    pairing = PAIRINGS[func](*args, *kwargs.values())
    if pairing is None or not is_worth_recording(call, spelling, pairing):
        return NotImplemented
    if state is None or _has_subclass(args):
        cause = _TRANSFORM if state is None else _SUBCLASS
        return _call_unrecorded(call, spelling, pairing, partial(func, *args, **kwargs), cause)
    if call.run.has_stored_scores and has_followed(args):
        return NotImplemented  # the call goes on from an earlier start
    frame, checkpoint = model_frame(), checkpoints.current()
    if func in allowed.FACTORIES:
        if not _is_plain_factory(frame, kwargs):
            return NotImplemented
        kwargs = kwargs | {"device": torch.empty(0, device=kwargs.get("device")).device}
    if checkpoint is not None and not call.repeat_in_recomputation():
        return _call_unrecorded(call, spelling, pairing, partial(func, *args, **kwargs), _FUNCTION)
    place = call.place(frame)
    if call.findings is not None:
        call.findings.starts.add((spelling, place))
    origin = Origin(place, pairing, checkpoint)
    # Under `strict` nothing that has saved memory is given up.
    insists = call.scope.rewriter.options.strict and place.matters
    if place.should_record(pairing.entries) or insists:
        with dispatch.no_functions():
            result = record(Recorded, call, func, args, kwargs, origin)
        if result is NotImplemented:
            origin.note_computed()
    elif place.matters:
        result, origin.is_stored = NotImplemented, True
    else:
        origin.is_stored = True
        return NotImplemented
    if pairing.kind is not Kind.MASK:
        call.run.open_scores.append(weakref.ref(origin))
        if result is NotImplemented:
            begin_following(result := func(*args, **kwargs), origin, call)
    return result


def _call_unrecorded(
    call: Call, spelling: Any, pairing: Pairing, run: Callable[[], Any], cause: Cause
) -> Any:
    """Make a call that would have been a start, but for `cause`."""
    result = run()
    if pairing.kind in (Kind.PRODUCT, Kind.BROADCAST):
        call.note_useful(spelling)
        note_pairing(call, pairing, result, cause)
    return result


def is_worth_recording(call: Call, function: Any, pairing: Pairing) -> bool:
    """Whether `pairing` is large enough. If it nearly is, its function stays watched."""
    limits = call.scope.limits
    is_admitted = limits.admit(pairing)
    if call.findings is not None and pairing.kind is not Kind.MASK:
        call.findings.pairings.add(pairing)
        if not is_admitted and limits.nearly_admit(pairing):
            call.note_useful(function)
    return is_admitted


def _has_subclass(args: Any) -> bool:
    """Whether a tensor among `args` has ways of its own, as a DTensor has."""
    unusual = {*map(type, args)} - ORDINARY
    return bool(unusual) and any(issubclass(kind, torch.Tensor) for kind in unusual)


def _is_plain_factory(frame: FrameType, kwargs: dict[str, Any]) -> bool:
    """Whether a factory has only options that are recorded, and is not making a layer's weights."""
    return kwargs.keys() <= {"dtype", "device", "fill_value"} and frame.f_code.co_name != "__init__"
