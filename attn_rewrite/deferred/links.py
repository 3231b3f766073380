"""Putting a step's tensor into autograd, without keeping anything but its leaves."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from attn_rewrite.deferred.recipe import Step, evaluate, ordered
from attn_rewrite.internals import ambient, dispatch

T = TypeVar("T", bound=Tensor)
Tensors = Mapping[Step, Tensor]


def link(x: T, step: Step, leaves: Tensors, operands: Tensors, rewritten: bool = False) -> T:
    """`x`, with the history of `step`. If it was `rewritten` in place, that replaces its own.

    `operands` are the deferred ones. A gradient goes past them to the leaves, unless it is wanted.
    """
    return _linked(x, x if rewritten else None, rewritten, step, leaves, operands)


def link_computed(x: Tensor, step: Step, leaves: Tensors, operands: Tensors) -> Tensor:
    """For a value from a kernel, whose backward serves unless more is wanted than it can give."""
    return _linked(x, x, False, step, leaves, operands)


def _linked(x: Any, old: Any, dirty: bool, step: Step, leaves: Tensors, operands: Tensors) -> Any:
    with dispatch.no_functions():
        if step.form.requires_grad and torch.is_grad_enabled():
            structure = x, dirty, step, list(leaves), list(operands)
            return _Link.apply(structure, old, *leaves.values(), *operands.values())
        if dirty:
            torch.autograd.graph.increment_version(x)
    return x


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, structure: Any, old: Tensor | None, *tensors: Tensor) -> Tensor:
        x, dirty, ctx.root, ctx.leaves, ctx.operands = structure
        ctx.is_computed = old is not None and not dirty
        ctx.save_for_backward(*tensors[: len(ctx.leaves)])
        ctx.set_materialize_grads(False)
        if dirty:
            ctx.mark_dirty(x)
        return x.detach() if ctx.is_computed else x

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, again = [*ctx.leaves, *ctx.operands], torch.is_grad_enabled()
        if grad is None:
            return (None,) * (2 + len(inputs))
        watched = [x for x in ctx.operands if any(step.is_watched for step in ordered(x))]
        if ctx.is_computed and not (watched or again or ambient.is_batched(grad)):
            return None, grad, *[None] * len(inputs)
        saved = dict(zip(ctx.leaves, ctx.saved_tensors, strict=True))
        with ambient.differentiating():
            ends = (x for x in ordered(ctx.root, watched) if x in saved or x in watched)
            # Fresh names, so that the gradient stops at each and counts no path twice
            given = {x: (y := evaluate(x, saved)).view_as(y) for x in ends}
            out = evaluate(ctx.root, given)
            sources = {x: y for x, y in given.items() if y.requires_grad}
            found: dict[Step, Any] = {}
            if out.requires_grad:
                options = {"create_graph": again, "allow_unused": True}
                grads = torch.autograd.grad(out, [*sources.values()], grad, **options)  # type: ignore[arg-type]
                found = dict(zip(sources, grads, strict=True))
        return None, None, *map(found.get, inputs)
