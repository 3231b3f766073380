"""A deferred tensor whose recipe can grow, while the fused call that made it is running."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from attn_rewrite.deferred.tensor import DETACHES, Deferred, compute_and_call
from attn_rewrite.internals import checkpoints, dispatch, hollow, trees
from attn_rewrite.kernels.dropout import seeded_dropout
from attn_rewrite.recording import allowed
from attn_rewrite.recording.places import described
from attn_rewrite.recording.record import record
from attn_rewrite.recording.recording import Recording
from attn_rewrite.recording.respelling import RESPELLINGS
from attn_rewrite.recording.running import Call, thread
from attn_rewrite.recording.stored import Dropout, call_following
from attn_rewrite.shapes.pairwise import holds_every_pair


class Recorded(Deferred):
    memory: Recording

    @staticmethod
    def handle(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record a call if it is allowed, and otherwise make it as eager would have."""
        call = thread.call
        with dispatch.no_functions():
            if call is not None and not call.scope.is_excluded and {*types} <= ORDINARY:
                result = _record_any(call, func, args, kwargs)
                if result is not NotImplemented:
                    return result
            if func not in DETACHES:
                _blame(func, args)
        caller = None if call is None else partial(call_following, call)
        return compute_and_call(func, types, args, kwargs, caller)


_CASTS = (Tensor.to, Tensor.type)
ORDINARY = {Tensor, nn.Parameter, Deferred, Recorded}  # other subclasses have ways of their own


def _record_any(call: Call, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a call in any spelling, or NotImplemented if it needs its tensors' values."""
    if func in _CASTS and args[1:] and args[1] is args[0].dtype and not (args[2:] or kwargs):
        return args[0]  # models cast their weights often, and mostly to the type that they have
    if func in RESPELLINGS:
        func, args, kwargs = RESPELLINGS[func](*args, **kwargs)
        if not any(x.__class__ is Recorded for x in args):
            return func(*args, **kwargs) if _is_plain(args, kwargs) else NotImplemented
    if func in allowed.DROPOUTS:
        return _record_dropout(call, Dropout.of(*args, **kwargs))
    if func in allowed.LIKE and args and not _holds_every_pair(args[0]):
        with hollow.as_dense():  # it reads no values
            return func(*args, **kwargs)
    if func in allowed.RECORDED:
        return record(Recorded, call, func, args, kwargs)
    return NotImplemented


def _record_dropout(call: Call, dropout: Dropout) -> Any:
    """Record a dropout on weights as a seeded one, which can be run again."""
    x = dropout.x
    if dropout.is_idle:
        return x
    if x.__class__ is not Recorded or x.memory.is_computed or not dropout.can_be_seeded:
        return NotImplemented
    origin = x.memory.origins[-1]
    if not origin.may_be_attention or not x.memory.can_grow(x, checkpoints.current(), call):
        return NotImplemented
    origin.place.is_attention = True
    # The seed has been drawn, so from here on the result must come from it.
    result = _record_or_call(call, seeded_dropout, dropout.seeded_arguments())
    return _record_or_call(call, Tensor.copy_, (x, result)) if dropout.is_in_place else result


def _record_or_call(call: Call, func: Any, args: Any) -> Any:
    result = record(Recorded, call, func, args, {})
    if result is NotImplemented:
        return compute_and_call(func, (), args, {}, partial(call_following, call))
    return result


def _is_plain(*arguments: Any) -> bool:
    return not any(isinstance(x, Deferred) for x in trees.tree_leaves(arguments))


def _holds_every_pair(x: Recorded) -> bool:
    pairing = x.memory.origins[-1].pairing
    return holds_every_pair(x.numel(), pairing.queries, pairing.keys)


def _blame(func: Any, args: Any) -> None:
    """Note, for the report, which call needs the recorded tensors among `args` whole."""
    for x in args:
        if x.__class__ is Recorded and not x.memory.is_computed:
            x.memory.origins[-1].place.reader = described(func)
