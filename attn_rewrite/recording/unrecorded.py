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
from attn_rewrite.recording.places import Cause, described
from attn_rewrite.recording.running import Call
from attn_rewrite.report import made
from attn_rewrite.shapes import pairwise
from attn_rewrite.shapes.pairwise import Kind, Pairing


def note_pairing(call: Call, pairing: Pairing, result: Tensor, cause: Cause) -> None:
    """Note that `result` was stored for `cause`. If it may be logits, a softmax must tell."""
    place = call.place()
    if pairing.is_surely_quadratic:
        call.run.note_unfused(place, result.shape, result.dtype, cause)
    elif not pairing.may_be_logits or pairing.ranks == (2, 2):
        call.run.unrecorded[tuple(result.shape[-2:])] = place, cause


def note_softmax(call: Call, scores: Tensor) -> None:
    """Report the unrecorded call that gave scores of this shape, if there is one."""
    if found := call.run.unrecorded.get(tuple(scores.shape[-2:])):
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
                _note_if_scores(call, func, operands, x)
            elif made.maker_of(x) is None:
                alike = [y for y in operands if pairwise.is_about_as_large(y.shape, x.shape)]
                made.note_maker(x, made.first_maker(alike))


def _note_if_scores(call: Call, func: Any, operands: Sequence[Tensor], x: Tensor) -> None:
    """Note `x` if it has grown out of two activations, and ends in two long axes."""
    if len(operands) != 2 or x.ndim < 2 or any(map(ambient.is_parameter, operands)):
        return
    queries, keys = x.shape[-2:]
    a, b = operands
    pairing = Pairing(Kind.BROADCAST, queries, keys, x.numel(), ranks=(a.ndim, b.ndim))
    if x.is_floating_point() and call.scope.limits.admit(pairing) and not pairing.may_be_logits:
        reason = f"the scores come from {described(func)}, which cannot run on a few rows"
        note_pairing(call, pairing, x, Cause("not-row-wise", reason))


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in trees.tree_leaves(tree) if made.has_storage(x) and not x.is_meta]


def _entries(x: Tensor) -> int:
    """The entries of `x`, of which those that `expand` repeats count once."""
    return distinct(x).numel()
