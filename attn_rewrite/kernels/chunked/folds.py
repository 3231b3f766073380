"""A step along the keys that the model runs on folded rows, as a step on the unfolded tensor.

In `s.view(-1, keys).softmax(1).view_as(s)`, a few rows of every head lie far apart. A block that
mixes the heads would need all that lies between them.
"""

from collections.abc import Sequence
from dataclasses import replace

from attn_rewrite.kernels.chunked.program import Step


def without_folds(steps: Sequence[Step]) -> list[Step]:
    """`steps` are bound. Each keeps its place, though some may then have no reader."""
    return [_unfolded(step, steps) or step for step in steps]


def _unfolded(unfold: Step, steps: Sequence[Step]) -> Step | None:
    """One step for a reshape, a step along the last dimension, and the reshape back. Or None."""
    if unfold.kind != "reshape":
        return None
    inner = steps[unfold.operands[0]]
    if not _is_along_last_dimension(inner):
        return None
    fold = steps[inner.operands[0]]
    if fold.kind != "reshape" or fold.shape != inner.shape:
        return None
    shape = steps[fold.operands[0]].shape
    if shape != unfold.shape or shape[-1:] != inner.shape[-1:]:
        return None
    rank, grad = len(shape), fold.grad and inner.grad and unfold.grad
    args = inner.args | {"dim": -1}
    labels, whole = [range(rank)], [rank - 1]
    return replace(
        inner, shape=shape, args=args, operands=fold.operands, labels=labels, whole=whole, grad=grad
    )


def _is_along_last_dimension(step: Step) -> bool:
    """Whether `step` maps each row of one operand to a row, as softmax and cumsum do."""
    is_unary = step.kind == "map" and len(step.operands) == 1 and step.item is None
    return is_unary and type(step.args.get("dim")) is int and step.whole == [len(step.shape) - 1]
