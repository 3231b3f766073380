"""Reshapes and slices that shift each row by one more than the last, as a single step.

Step by step, a block would need whole rows of what they shift. Together they need only a band.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from attn_rewrite.internals import dispatch
from attn_rewrite.kernels.chunked.narrowing import skewed_from
from attn_rewrite.kernels.chunked.program import Step
from attn_rewrite.kernels.problem import dense_strides


def with_skews(steps: Sequence[Step]) -> list[Step]:
    """`steps` are bound. Each keeps its place, though some may then have no reader."""
    with dispatch.real_tensors():
        return [_skew(step, steps) or step for step in steps]


def _skew(last: Step, steps: Sequence[Step]) -> Step | None:
    """None if the views that end in `last` shift nothing, or wrap into the next row."""
    if last.kind != "slice" or 0 in last.shape:
        return None
    chain = [last]
    while (source := steps[chain[0].operands[0]]).kind in ("reshape", "slice"):
        chain.insert(0, source)
    if (view := _view(source.shape, chain)) is None:
        return None
    places = dense_strides(source.shape)
    origin = [view.storage_offset() // p % n for p, n in zip(places, source.shape, strict=True)]
    moves = [
        _nearest(stride * (n > 1), places)
        for stride, n in zip(view.stride(), view.shape, strict=True)
    ]
    read = skewed_from([*map(range, last.shape)], origin, moves)
    wraps = any(run.start < 0 or run.stop > n for run, n in zip(read, source.shape, strict=True))
    if wraps or all(x >= 0 for move in moves for x in move):
        return None
    args, grad = {"origin": origin, "moves": moves}, all(step.grad for step in chain)
    return replace(last, kind="skew", args=args, operands=chain[0].operands, grad=grad)


def _view(shape: Sequence[int], chain: Sequence[Step]) -> torch.Tensor | None:
    """What `chain` shows of a dense tensor. None if a reshape must copy."""
    x = torch.empty(shape, device="meta")
    for step in chain:
        if step.kind == "slice":
            dim, start, stride = (step.args[name] for name in ("dim", "start", "step"))
            x = x[(*[slice(None)] * dim, slice(start, None, stride))].narrow(
                dim, 0, step.shape[dim]
            )
            continue
        try:
            x = x.view(step.shape)
        except RuntimeError:
            return None
    return x


def _nearest(stride: int, places: Sequence[int]) -> list[int]:
    """The shortest move that goes so far in memory: a row less one is one down and one back."""
    move = []
    for place in places:
        move.append(round(stride / place))
        stride -= move[-1] * place
    return move
