"""Gradients that cannot be differentiated again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def last_derivative(
    gradients: Callable[..., Sequence[Tensor]], *tensors: Tensor | None
) -> Sequence[Tensor]:
    """`gradients(*tensors)`. Under `create_graph`, going back through them raises."""
    return _Last.apply(gradients, *tensors) if torch.is_grad_enabled() else gradients(*tensors)


class _Last(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Any, *tensors: Any) -> Any:
        return tuple(gradients(*tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> None:
        raise NotImplementedError("fused attention has no second derivative")
