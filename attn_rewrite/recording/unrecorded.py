"""Finding the pairwise tensors that no recording stands for, so that they are reported too.

Some come from a call that cannot be recorded where it runs, as under a transform. Others come from
a call that has no rule, such as `tensordot` or `rand`. Those are looked for in each call that is
watched in full, by the shapes of its results.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attn_rewrite.internals import ambient, dispatch, trees
from attn_rewrite.kernels.storage import distinct
from attn_rewrite.recording import allowed
from attn_rewrite.recording.places import Cause, described
from attn_rewrite.recording.running import Call
from attn_rewrite.report import describe, made
from attn_rewrite.shapes import pairwise
from attn_rewrite.shapes.pairwise import Kind, Pairing


def note_pairing(call: Call, pairing: Pairing, result: Tensor, cause: Cause) -> None:
    """Note that `result` was stored for `cause`. If it may be a layer's, a softmax must tell."""
    place = call.place()
    if pairing.is_product_of_batches:
        call.run.note_unfused(place, result.shape, result.dtype, cause)
    elif not pairing.may_be_logits or pairing.ranks == (2, 2):
        call.run.unrecorded[tuple(result.shape[-2:])] = place, cause


def note_softmax(call: Call, args: Any, kwargs: dict[str, Any]) -> None:
    """Report the unrecorded call that gave scores of the shape that this softmax takes."""
    scores = args[0] if args else kwargs["input"]
    found = call.run.unrecorded.get(tuple(scores.shape[-2:]))
    dim = args[1] if args[1:] and type(args[1]) is int else kwargs.get("dim", 1)
    if found and (dim is None or dim % scores.ndim >= scores.ndim - 2):
        place, cause = found
        call.run.note_unfused(place, scores.shape, scores.dtype, cause)


def note_results(call: Call, func: Any, arguments: Any, results: Any) -> None:
    """Note which of a call's `results` the model has made, and which may be scores."""
    with dispatch.no_functions():
        large = [x for x in _tensors(results) if x.numel() >= call.scope.limits.length**2]
        operands = _tensors(arguments) if large else []
        for x in large:
            if pairwise.has_grown(_entries(x), map(_entries, operands)):
                made.note_maker(x, described(func))
            elif made.maker_of(x) is None:
                alike = [y for y in operands if pairwise.is_about_as_large(y.shape, x.shape)]
                made.note_maker(x, made.first_maker(alike))
            if x.ndim >= 2 and (maker := made.maker_of(x)):
                _note_if_pairwise(call, func, operands, x, maker)


def _note_if_pairwise(
    call: Call, func: Any, operands: Sequence[Tensor], x: Tensor, maker: str
) -> None:
    """Note `x` if it is a large triangle, or may be scores that a softmax is about to take."""
    queries, keys = x.shape[-2:]
    pairing = Pairing(Kind.BROADCAST, queries, keys, x.numel())
    if not call.scope.limits.admit(pairing):
        return
    activations = [y for y in operands if not ambient.is_parameter(y)]
    if func in allowed.TRIANGLES and pairwise.is_large_mask(x.shape):
        cause = Cause("stays-quadratic", describe.made_mask(x.nbytes, maker))
        call.run.note_unfused(call.place(), x.shape, x.dtype, cause)
    elif len(activations) == 1 and any(_is_matrix_of_width(y, keys) for y in operands):
        call.run.unrecorded[queries, keys] = None  # a layer's result, which is square by chance
    elif x.is_floating_point() and (queries == keys or _has_grown_from_batches(x, activations)):
        cause = Cause("not-row-wise", f"the scores come from {maker}, which is not recorded")
        call.run.unrecorded.setdefault((queries, keys), (call.place(), cause))


def _is_matrix_of_width(x: Tensor, width: int) -> bool:
    """Whether `x` is a layer's weights, which could give a result of this `width`."""
    return ambient.is_parameter(x) and x.ndim == 2 and width in x.shape


def _has_grown_from_batches(x: Tensor, activations: Sequence[Tensor]) -> bool:
    """Whether `x` has grown out of several activations, none of which could be a matrix."""
    are_batches = len(activations) > 1 and min(y.ndim for y in activations) > 2
    return are_batches and pairwise.has_grown(_entries(x), map(_entries, activations))


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in trees.tree_leaves(tree) if made.has_storage(x) and not x.is_meta]


def _entries(x: Tensor) -> int:
    """The entries of `x`, of which those that `expand` repeats count once."""
    return distinct(x).numel()
