"""Which axes of the inputs run along the sequence. In 8x512x512 only the model can say."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from attn_rewrite.inspection.runs import Run, predicted
from attn_rewrite.inspection.workload import Axes, Workload, is_mask

TRIALS = 24
SHORT = 32


def with_length(workload: Workload) -> Workload:
    """`workload` with its axes set: those that, doubled, make some tensor four times as large."""
    accepted = []
    for axes in itertools.islice(_guesses(workload), TRIALS):
        guess = replace(workload, axes=axes)
        half = max(2, (guess.length or 0) // 2)  # a size of 1 takes paths of its own
        # Short trials are quick even where the model loops over positions.
        for length in dict.fromkeys([min(half, SHORT), half]):
            try:
                short, long = (_forward(guess, n).sizes for n in (length, 2 * length))
            except Exception:
                continue
            if any(after > 3 * before for before, after in zip(short, long, strict=False)):
                return guess
            if next(iter(axes.values())) != (0,):  # which is else the batch
                accepted.append(guess)
            break
    return accepted[0] if accepted else workload


def unrolls(workload: Workload) -> bool:
    """Whether the model loops over positions in Python, so that its graph grows with the input."""
    try:
        short, long = (_forward(workload, n).calls for n in (SHORT, 2 * SHORT))
    except Exception:
        return False
    return long - short >= SHORT


def likeliest_length(workload: Workload) -> Workload:
    """For a model that fake tensors cannot run."""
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
