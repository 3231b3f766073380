"""Following scores that are stored after all, until they meet their values.

Two things rest on it. Their dropout draws the kernels' mask, so that a checkpoint's two passes
agree whichever of them is fused. And if their memory is quadratic, that is reported.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from attn_rewrite.internals import checkpoints, dispatch
from attn_rewrite.kernels.dropout import draw_seed, seeded_dropout
from attn_rewrite.recording import allowed
from attn_rewrite.recording.places import Origin
from attn_rewrite.recording.running import Call
from attn_rewrite.recording.unrecorded import note_results
from attn_rewrite.report.made import has_storage
from attn_rewrite.shapes.pairwise import keeps_both_axes

# By storage, so that views and what a custom function returns are followed too
_origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()


class Dropout(NamedTuple):
    """The arguments of `F.dropout` or `torch.dropout`."""

    x: Any
    rate: Any
    is_training: bool
    is_in_place: bool

    @classmethod
    def of(
        cls, input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False, **other: Any
    ) -> "Dropout":
        return cls(input, p, other.get("train", training), inplace)

    @property
    def is_idle(self) -> bool:
        return (
            isinstance(self.rate, int | float)
            and 0 <= self.rate <= 1
            and not (self.is_training and self.rate)
        )

    @property
    def can_be_seeded(self) -> bool:
        is_partial = isinstance(self.rate, float) and 0 < self.rate < 1
        return is_partial and self.is_training and self.x.is_floating_point()

    def seeded_arguments(self) -> tuple[Any, ...]:
        """Those of `seeded_dropout`. The seed is drawn now, so other draws keep their order."""
        return self.x, float(self.rate), True, draw_seed(self.x.device)


def begin_following(x: Any, origin: Origin, call: Call) -> None:
    """Note that the scores of `origin` have just been stored, in `x`."""
    _follow(x, origin, call)
    if origin.is_quadratic:
        _note_unfused(call, origin, x)


def _follow(x: Any, origin: Origin, call: Call) -> None:
    if has_storage(x):
        _origins[x.untyped_storage()] = origin
        call.run.has_stored_scores = True


def call_following(call: Call, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call on plain tensors, and follow any stored scores through it."""
    if call.run.has_stored_scores:
        result = _call_beside_scores(call, func, args, kwargs)
    else:
        result = func(*args, **kwargs)
    if call.findings is not None:
        note_results(call, func, (args, kwargs), result)
    return result


def _call_beside_scores(call: Call, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with dispatch.no_functions():
        followed = list(_followed((*args, *kwargs.values())))
    if not followed:
        return func(*args, **kwargs)
    x, origin = max(followed, key=lambda pair: pair[1].pairing.kind)
    result = _dropped(origin, Dropout.of(*args, **kwargs)) if func in allowed.DROPOUTS else None
    if result is None:
        result = func(*args, **kwargs)
    with dispatch.no_functions():
        origin.has_softmax |= func in allowed.SOFTMAXES
        if func in allowed.NORMALISERS and origin.pairing.is_surely_quadratic:
            _note_unfused(call, origin, x)
        if func in allowed.LAYERS and origin.may_be_features:
            origin.is_consumed = True
            return result
        for part in filter(has_storage, result if type(result) in (tuple, list) else [result]):
            if keeps_both_axes(x.shape, part.shape, origin.pairing, func in allowed.PRODUCTS):
                _follow(part, origin, call)
            elif func in allowed.PRODUCTS:
                _consume(call, origin, x)
    return result


def has_followed(args: Any) -> bool:
    """Whether there are stored scores among `args`."""
    with dispatch.no_functions():
        return any(not origin.may_be_features for _, origin in _followed(args))


def _followed(arguments: Any) -> Iterator[tuple[Tensor, Origin]]:
    for x in arguments:
        if type(x) in (tuple, list):
            yield from _followed(x)
        elif has_storage(x):
            origin = _origins.get(x.untyped_storage())
            if origin is not None and not origin.is_consumed:
                yield x, origin


def _dropped(origin: Origin, dropout: Dropout) -> Tensor | None:
    """The seeded dropout of stored scores. None where a recomputation would not know them."""
    with dispatch.no_functions():
        if not (dropout.can_be_seeded and origin.may_be_attention):
            return None
        if origin.checkpoint != checkpoints.current():
            return None
        origin.place.is_attention = True
        result = seeded_dropout(*dropout.seeded_arguments())
        return dropout.x.copy_(result) if dropout.is_in_place else result


def _consume(call: Call, origin: Origin, weights: Tensor) -> None:
    origin.is_consumed = True
    if origin.has_softmax:
        origin.place.is_attention |= not call.scope.is_excluded
        _note_unfused(call, origin, weights)


def _note_unfused(call: Call, origin: Origin, scores: Tensor) -> None:
    if not call.scope.is_excluded:
        call.run.note_unfused(origin.place, scores.shape, scores.dtype, origin.place.cause)
