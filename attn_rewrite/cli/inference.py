"""Inferring an input: the layers suggest shapes, and the model says which of them it takes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from attn_rewrite.cli.arguments import InputSpec
from attn_rewrite.cli.candidates import required
from attn_rewrite.cli.inputs import Shape, build, layers
from attn_rewrite.inspection.length import unrolls, with_length
from attn_rewrite.inspection.runs import NeedsValuesError, measured, predicted
from attn_rewrite.inspection.study import UNROLLED_LENGTH
from attn_rewrite.inspection.workload import Workload, parameters_of

BATCH = 2
LENGTHS = (1024, 512, 256, 128, 64, 32, 16)
IMAGE_SIDES = (224, 256, 32, 64, 128, 28, 384, 96)
HEADS, HEAD_WIDTH = 8, 64
LAYERS_TRIED = 4
SLOW_MODEL = 2**25  # parameters, beyond which one sequence is enough


@dataclass(frozen=True)
class Guess:
    specs: Sequence[InputSpec]
    source: str  # what suggested it


class NoInputError(Exception):
    """No guess ran. The cause is how the likeliest one failed."""


def infer(model: Any, floats: torch.dtype) -> Guess:
    """The first guess that runs."""
    first_error = None
    for guess in _guesses(model):
        try:
            workload = _try(model, guess, floats)
        except Exception as error:
            first_error = first_error or error
            continue
        found = with_length(workload)
        if (found.length or 0) > UNROLLED_LENGTH and unrolls(found):
            return _resized(guess, found.at(UNROLLED_LENGTH))
        if found.length in (BATCH, HEADS):  # the model has the sequence one axis earlier
            (axis, *_), *_ = found.axes.values()
            return replace(guess, specs=[_swapped(spec, axis) for spec in guess.specs])
        return guess
    raise NoInputError from first_error


def takes_shapes(model: Any, specs: Sequence[InputSpec], floats: torch.dtype) -> bool:
    """Whether the model runs on fake tensors, which check shapes and dtypes and nothing else."""
    try:
        predicted(_workload(model, specs, floats), "cpu")
    except Exception:
        return False
    return True


def _workload(model: Any, specs: Sequence[InputSpec], floats: torch.dtype) -> Workload:
    args, kwargs = build(model, specs, floats)
    return Workload(model, tuple(args), kwargs, torch.device("cpu"), mode=False)


def _try(model: Any, guess: Guess, floats: torch.dtype) -> Workload:
    workload = _workload(model, guess.specs, floats)
    try:
        predicted(workload, "cpu")
    except NeedsValuesError:
        measured(workload)
    return workload


def _guesses(model: Any) -> Iterator[Guess]:
    names = required(model.forward if isinstance(model, nn.Module) else model)
    if not names:  # as in transformers, where every argument is optional
        optional = [p.name for p in parameters_of(model) if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names = [getattr(model, "main_input_name", next(iter(optional), ""))]
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            names.append("decoder_input_ids")
    batch = 1 if sum(x.numel() for x in _parameters(model)) > SLOW_MODEL else BATCH
    for shapes, source in _families(model, batch).items():
        for shape in shapes:
            choices = [_shapes_for(name, shape) for name in names]
            for choice in itertools.islice(itertools.product(*choices), 16):
                pairs = zip(names, choice, strict=True)
                yield Guess([replace(spec, name=name or None) for name, spec in pairs], source)


def _families(model: Any, batch: int) -> dict[tuple[Shape, ...], str]:
    """Shapes to try, the longest first, with what suggests them."""
    found: dict[tuple[Shape, ...], str] = {}
    named = model.named_modules() if isinstance(model, nn.Module) else ()
    for name, layer in named:
        if len(found) < LAYERS_TRIED and (shapes := _taken_by(layer, batch)):
            place = "the first layer" if not found else "the layer"
            found.setdefault(shapes, f"{place}, {name or type(layer).__name__}")
    if not found:
        widths = [x.shape[0] for x in _parameters(model) if x.dim() == 2][:1]
        length, source = LENGTHS[0], "the signature"
        found = {tuple((batch, n, width) for n in LENGTHS): "the first weight" for width in widths}
        if not widths:  # a bare function of q, k and v
            found[((batch, HEADS, length, HEAD_WIDTH),)] = source
            found[((batch, length, HEADS * HEAD_WIDTH),)] = source
            found[((length, HEAD_WIDTH),)] = source
    found.setdefault(tuple((batch, 3, n, n) for n in IMAGE_SIDES), "trials of common image sizes")
    return found


def _taken_by(layer: nn.Module, batch: int) -> tuple[Shape, ...]:
    match layer:
        case nn.Embedding():
            return tuple((batch, n) for n in LENGTHS)
        case nn.Conv1d():
            return tuple((batch, layer.in_channels, n) for n in LENGTHS)
        case nn.Conv2d():
            sides = IMAGE_SIDES if layer.in_channels <= 4 else (32, 16)
            return tuple((batch, layer.in_channels, n, n) for n in sides)
        case nn.Linear():
            width = layer.in_features
        case nn.MultiheadAttention():
            width = layer.embed_dim
        case nn.LayerNorm() | nn.RMSNorm():
            width = layer.normalized_shape[-1]
        case _:
            return ()
    return tuple((batch, n, width) for n in LENGTHS)


def _shapes_for(name: str, first: Shape) -> list[InputSpec]:
    if "mask" not in name.lower() or len(first) < 2:
        return [InputSpec(shape=first)]
    batch, n = first[0], max(first[1:-1] or first[1:])
    shapes = (batch, 1, 1, n), (batch, n), (n, n), (batch, 1, n), (batch, n, n)
    return [InputSpec(shape=shape) for shape in shapes]


def _parameters(model: Any) -> list[nn.Parameter]:
    return [x for layer in layers(model) for x in layer.parameters(recurse=False)]


def _resized(guess: Guess, workload: Workload) -> Guess:
    pairs = zip(guess.specs, workload.inputs, strict=True)
    return replace(guess, specs=[replace(x, shape=workload.shape(name)) for x, name in pairs])


def _swapped(spec: InputSpec, axis: int) -> InputSpec:
    if not spec.shape or "mask" in (spec.name or "").lower():
        return spec
    shape = list(spec.shape)
    shape[axis : axis + 2] = reversed(shape[axis : axis + 2])
    return replace(spec, shape=tuple(shape))
