"""The model's inputs: made to the shapes that --input gives."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attn_rewrite.cli.arguments import InputSpec
from attn_rewrite.cli.console import UsageError
from attn_rewrite.inspection.replica import Blank
from attn_rewrite.inspection.workload import parameters_of

Shape = tuple[int, ...]
Inputs = tuple[list[Any], dict[str, Any]]


def build(model: Any, specs: Sequence[InputSpec], floats: torch.dtype) -> Inputs:
    """`floats` is the dtype of an input that is neither a mask nor token ids."""
    parameters = parameters_of(model)
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for spec in specs:
        name = spec.name or (names[len(args)] if len(args) < len(names) else "")
        value = spec.value if spec.shape is None else _blank(model, name, spec, floats)
        if spec.name in kwargs:
            raise UsageError(f"--input {spec.name} is given twice")
        if spec.name:
            kwargs[spec.name] = value
        else:
            args.append(value)
    if parameters:
        try:
            inspect.Signature(parameters).bind(*args, **kwargs)
        except TypeError as error:
            takes = ", ".join(p.name for p in parameters[:8])
            message = f"{error}; the model takes {takes}: give an --input each"
            raise UsageError(message) from None
    return args, kwargs


def _blank(model: Any, name: str, spec: InputSpec, floats: torch.dtype) -> Blank:
    assert spec.shape
    name = name.lower()
    embeddings = [x.num_embeddings for x in layers(model) if isinstance(x, nn.Embedding)]
    # The smallest table that could be a vocabulary: ids within it are within every larger one.
    vocabulary = min([n for n in embeddings if n > 16] or embeddings or [2])
    if spec.dtype:
        dtype = getattr(torch, spec.dtype)
    elif "mask" in name:
        dtype = torch.int64 if name.endswith("attention_mask") else torch.bool
    else:
        dtype = torch.int64 if embeddings and len(spec.shape) <= 2 else floats

    def fill(shape: Shape) -> Tensor:
        if "mask" in name or dtype == torch.bool:
            return _padding(shape, marks_padding="pad" in name)
        if dtype.is_floating_point:
            return torch.randn(shape, dtype=dtype)
        if "pos" in name:
            return torch.arange(shape[-1]).expand(shape).clone()
        if "type" in name or "segment" in name:
            return torch.zeros(shape)
        return torch.randint(min(1, vocabulary - 1), vocabulary, shape)  # 0 is often padding

    return Blank(spec.shape, dtype, fill, spec.marked)


def _padding(shape: Shape, marks_padding: bool) -> Tensor:
    """The last quarter of the keys differs, so rows see some keys whichever value hides them."""
    is_token = torch.arange(shape[-1]) < shape[-1] - shape[-1] // 4
    return (is_token ^ marks_padding).expand(shape).clone()


def layers(model: Any) -> list[nn.Module]:
    return list(model.modules()) if isinstance(model, nn.Module) else []
