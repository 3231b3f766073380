"""Which axes of the inputs run along the sequence. In 8x512x512 only the model can say."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace

from attn_rewrite.inspection.runs import Run, predicted
from attn_rewrite.inspection.workload import Axes, Workload, is_mask

TRIALS = 24
SHORT = 32


def with_length(workload: Workload) -> Workload:
    """`workload` with its axes set: those that, doubled, make some tensor four times as large."""
    if marked := {
        name: x for name, y in workload.inputs.items() if (x := getattr(y, "marked", ()))
    }:
        return replace(workload, axes=marked)
    accepted = []
    for axes in itertools.chain(itertools.islice(_guesses(workload), TRIALS), _pairs(workload)):
        guess = replace(workload, axes=axes)
        grows = _grows(guess)
        if grows:
            return _with_other_sides(guess)
        if grows is not None and next(iter(axes.values())) != (0,):  # which is else the batch
            accepted.append(guess)
    return _with_other_sides(accepted[0]) if accepted else workload


def _grows(guess: Workload) -> bool | None:
    """Whether some tensor grows faster than the input. None if the model takes no other length."""
    half = max(2, (guess.length or 0) // 2)  # a size of 1 takes paths of its own
    factor = 1.5 * 2 ** len(next(iter(guess.axes.values())))
    # Short trials are quick even where the model loops over positions.
    for length in dict.fromkeys([min(half, SHORT), half]):
        with contextlib.suppress(Exception):
            short, long = (_forward(guess, n).sizes for n in (length, 2 * length))
            return any(after > factor * before for before, after in zip(short, long, strict=False))
    return None


def _with_other_sides(guess: Workload) -> Workload:
    """Each side of an image is a length by itself, and they are scaled together."""
    (name, axes), *_ = guess.axes.items()
    shape = guess.inputs[name].shape
    others = [d for d in range(1, len(shape)) if len(shape) > 3 and d not in axes and shape[d] > 4]
    growth = {d: _grows(replace(guess, axes={name: (d,)})) for d in others}
    # Under a few latent queries nothing grows faster than the input, and only a square tells.
    square = [d for d in others if growth[d] is not None and shape[d] == shape[axes[0]]]
    sides = [d for d in others if growth[d] or d in square]
    return replace(guess, axes={**guess.axes, name: (*axes, *sides)})


def _pairs(workload: Workload) -> Iterator[Axes]:
    """Axes of one size that can only change together, as in a tensor of pairs."""
    shapes = {name: tuple(x.shape) for name, x in workload.inputs.items()}
    first = next(iter(shapes.values()), ())
    for a, b in itertools.pairwise(range(1, len(first))):
        if first[a] == first[b] > 1:
            alike = {
                k: tuple(d for d, n in enumerate(x) if d and n == first[a])
                for k, x in shapes.items()
            }
            yield {name: axes[:2] for name, axes in alike.items() if axes}


def unrolls(workload: Workload) -> bool:
    """Whether the model loops over positions in Python, so that its graph grows with the input."""
    try:
        short, long = (_forward(workload, n).calls for n in (SHORT, 2 * SHORT))
    except Exception:
        return False
    return long - short >= SHORT


def likeliest_length(workload: Workload) -> Workload:
    """For a model that fake tensors cannot run."""
    if any(getattr(x, "marked", ()) for x in workload.inputs.values()):
        return workload
    return replace(workload, axes=next(_guesses(workload), {}))


def _forward(workload: Workload, length: int) -> Run:
    return predicted(replace(workload.at(length), train=False), workload.device.type)


def _guesses(workload: Workload) -> Iterator[Axes]:
    shapes = {name: tuple(x.shape) for name, x in workload.inputs.items() if len(x.shape)}
    data = [name for name in shapes if not is_mask(name, workload.inputs[name])]
    if not data:
        return
    first = shapes[data[0]]
    # Between the batch and the features if anywhere, and there the longer axis: heads are few.
    inner = sorted(range(1, len(first) - 1), key=lambda axis: -first[axis])
    order = dict.fromkeys([*inner, *([1] if len(first) == 2 else []), 0, len(first) - 1])
    for axis in (axis for axis in order if first[axis] > 1):
        others = {
            name: _options(shape, first[axis], axis, is_mask(name, workload.inputs[name]))
            for name, shape in shapes.items()
            if name != data[0]
        }
        for choice in itertools.islice(itertools.product(*others.values()), TRIALS // 3):
            yield {data[0]: (axis,), **dict(zip(others, choice, strict=True))}


def _options(shape: tuple[int, ...], length: int, like: int, mask: bool) -> list[tuple[int, ...]]:
    """Where another input may have the length, the likeliest first."""
    matching = [axis for axis, size in enumerate(shape) if size == length]
    single = [(axis,) for axis in sorted(matching, key=lambda axis: (axis != like, -axis))]
    square = [tuple(matching[-2:])] * (len(matching) > 1)
    return [*square, *single, ()] if mask else [*single, *square, ()]
