"""The function mode that sees a watched scope's calls. It does least for those that start none."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attn_rewrite.deferred.tensor import QUESTIONS
from attn_rewrite.internals import ambient, dispatch, dynamo, trees
from attn_rewrite.recording import allowed, inputs
from attn_rewrite.recording.composites import COMPOSITES
from attn_rewrite.recording.pairings import PAIRINGS
from attn_rewrite.recording.respelling import NEW_TENSORS
from attn_rewrite.recording.running import Call, thread
from attn_rewrite.recording.starting import start
from attn_rewrite.recording.stored import call_following, has_followed
from attn_rewrite.recording.tensor import ORDINARY, Recorded
from attn_rewrite.recording.unrecorded import note_softmax
from attn_rewrite.report.made import has_storage

_ADDS = allowed.spellings("add")
_PAIRING_PRODUCTS = allowed.PRODUCTS & PAIRINGS.keys()
_BIASED_PRODUCTS = allowed.spellings("baddbmm")
# These hand a tensor's memory to code that may write it.
_EXPORTS = {Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage}
_EXPORTS |= {Tensor.__dlpack__, Tensor.__cuda_array_interface__.__get__}  # type: ignore[attr-defined]
_WRITING_OPERATORS = {
    x.__name__
    for x in allowed.spellings(
        f"{allowed.ARITHMETIC} {allowed.LOGIC} floordiv mod pow lshift rshift", "__i{}__"
    )
} | {"__setitem__"}


class _Watcher(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in QUESTIONS or (call := thread.call) is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if call.run.keeper.has_facts and (kwargs or _may_write(func)):
            _note_writes(call, func, args, kwargs)
        if not {*types} <= ORDINARY:
            return _call_on_subclass(call, func, args, kwargs)
        if func in call.watched and (Recorded not in types or func in _STARTS_BESIDE_A_MASK):
            result = _HANDLERS[func](call, func, args, kwargs)
            if result is not NotImplemented:
                return result
        if Recorded in types:
            return Recorded.handle(func, types, args, kwargs)
        if call.run.has_stored_scores or call.findings is not None:
            return call_following(call, func, *args, **kwargs)
        return func(*args, **kwargs)


def _call_on_subclass(call: Call, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make a call as it was written. A product is looked at first, since it may need a report."""
    is_product = func in call.watched and func in _PAIRING_PRODUCTS and not kwargs
    result = start(call, func, args, kwargs) if is_product else NotImplemented
    return func(*args, **kwargs) if result is NotImplemented else result


def _pass_on(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """What Dynamo sees of the mode: nothing."""
    return func(*args, **(kwargs or {}))


WATCHER = _Watcher()
dynamo.trace_instead(_Watcher.__torch_function__, _pass_on)
dynamo.never_compile(_Watcher.__torch_function__)


def _write_out(call: Call, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run one of PyTorch's own attentions step by step, under the mode."""
    # Under a transform nothing is recorded, but the module's own body shows what to report.
    is_own_body = func is F.multi_head_attention_forward
    if ambient.is_traced() or (ambient.is_transformed() and not is_own_body):
        return NotImplemented
    with dispatch.no_functions():
        steps = COMPOSITES[func](call, *args, **kwargs)
    if steps is None:
        return NotImplemented
    with WATCHER:
        return steps(*args, **kwargs)


def _arange(call: Call, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Note a long run of positions, whose values a GPU could not show without a wait."""
    result = func(*args, **kwargs)
    if not all(type(x) is int for x in args) or kwargs.keys() - {"dtype", "device"}:
        return result
    counts = len(args) == 1 or (args[:1] == (0,) and args[2:] in ((), (1,)))
    if (
        counts
        and has_storage(result)
        and not inputs.can_look_at(result)
        and len(result) >= call.scope.limits.length
    ):
        call.run.keeper.note_positions(result)
        call.note_useful(func)
    return result


def _add(call: Call, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Positions are often shifted by the length of a cache, which is 0 for a long input."""
    adds_zero = args[1:] and args[1].__class__ is int and args[1] == 0 and not kwargs
    if (
        adds_zero
        and has_storage(args[0])
        and not inputs.can_look_at(args[0])
        and call.run.keeper.are_positions(args[0])
    ):
        call.run.keeper.note_positions(result := func(*args))
        call.note_useful(func)
        return result
    return start(call, func, args, kwargs)


def _softmax(call: Call, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Note a softmax of stored scores. It shows that the products before it may be attention."""
    if call.findings is not None and func in allowed.SOFTMAXES:
        call.findings.has_softmax = True
    if call.run.unrecorded and not has_followed((*args, *kwargs.values())):
        note_softmax(call, args, kwargs)
    return NotImplemented


@lru_cache(4096)
def _may_write(func: Any) -> bool:
    """Whether `func` may change the memory of its first argument."""
    name = getattr(func, "__name__", "").partition(".")[0]
    is_in_place = name.endswith("_") and not name.endswith("__")
    return is_in_place or name in _WRITING_OPERATORS or func in _EXPORTS


def _note_writes(call: Call, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Tell the keeper of each tensor that a call is about to write."""
    targets = [kwargs["out"]] if kwargs.get("out") is not None else []
    if _may_write(func) or kwargs.get("inplace"):
        targets.append((*args, *kwargs.values())[0])
    with dispatch.no_functions():
        for x in filter(has_storage, trees.tree_leaves(targets) if targets else ()):
            if call.run.keeper.note_write(x):
                call.note_useful(func)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([*PAIRINGS, *NEW_TENSORS, Tensor.type_as], start),
    **dict.fromkeys(COMPOSITES, _write_out),
    **dict.fromkeys(allowed.NORMALISERS, _softmax),
    **dict.fromkeys(_ADDS, _add),
    torch.arange: _arange,
}
_STARTS_BESIDE_A_MASK = {*_BIASED_PRODUCTS, *COMPOSITES, *NEW_TENSORS}
EVERYTHING = frozenset(_HANDLERS)
# A setting may switch between these at any time.
ALWAYS_WATCHED = EVERYTHING & {*allowed.PRODUCTS, *allowed.NORMALISERS, *COMPOSITES}
