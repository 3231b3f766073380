"""Giving a node its place in autograd, before or without computing it.

A custom `autograd.Function` takes the edges of its inputs with no hook that could compute them
first. So a deferred tensor is always the output of an autograd node, its link. A link has edges to
the node's inputs, and to the deferred tensors upstream that the model still holds.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.deferred.steps import Node, Stored, Values, evaluate
from attn_rewrite.internals import ambient, functions, operators


def link(x: Tensor, node: Node, inputs: Values, upstream: Values, is_write: bool = False) -> None:
    """Give the hollow tensor `x` the history of `node`. After a write, that replaces its own."""
    description = x, node, tuple(inputs), tuple(upstream), None
    _apply(description, x if is_write else None, *(inputs | upstream).values())


def link_kernel_result(
    x: Tensor, node: Node, inputs: Values, upstream: Values, on_recompute: Callable[[], None]
) -> Tensor:
    """`x`, whose gradient goes to its kernel unless more is wanted than a kernel can give.

    That is a second derivative, a batch of gradients, or the gradient of a tensor `upstream`.
    The first two store the scores again, and call `on_recompute` before they do.
    """
    for source in upstream:
        source.is_built_on = True
    return _apply(
        (None, node, tuple(inputs), tuple(upstream), on_recompute), x, *(inputs | upstream).values()
    )


def evaluate_from_aliases(node: Node, given: Values) -> tuple[Tensor, Values]:
    """The value of `node`, and the aliases of `given` at which its history begins.

    A gradient stops at each alias, so it counts no path twice where one of `given` feeds another.
    """
    aliases = {source: x.view_as(x) if x.requires_grad else x for source, x in given.items()}
    (value,) = evaluate([node], aliases)
    return value, {source: x for source, x in aliases.items() if x.requires_grad}


def pass_hooks_to_history(link_node: Any) -> None:
    """Have hooks on a link's `grad_fn` see its stored history's last node, which is eager's."""
    link_node.register_hook = partial(_register_hook, weakref.ref(link_node))


def _register_hook(reference: Any, hook: Any) -> Any:
    link_node = reference()
    last = link_node.node.stored and link_node.node.stored.value.grad_fn
    return last.register_hook(hook) if last else type(link_node).register_hook(link_node, hook)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, description: Any, first: Any, *tensors: Tensor) -> Tensor:
        """`first` is a kernel's result, or the hollow tensor if that is being written."""
        x, ctx.node, ctx.inputs, ctx.upstream, ctx.on_recompute = description
        ctx.has_kernel = x is None
        functions.save(ctx, tensors[: len(ctx.inputs)])
        if x is None:
            return first.detach()
        if first is not None:
            ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        edges = (*ctx.inputs, *ctx.upstream)
        nothing = (None,) * len(edges)
        if grad is None:
            return None, None, *nothing
        computed = [node for node in ctx.upstream if node.stored]
        differentiable = torch.is_grad_enabled()
        if ctx.has_kernel and not (computed or differentiable or ambient.is_batched(grad)):
            for node in ctx.upstream:
                node.is_spent = True
            return None, grad, *nothing
        if ctx.has_kernel and not computed:
            ctx.on_recompute()
        value, sources = _history(ctx, computed, differentiable)
        if ctx.node.stored and not functions.backward_keeps_graph():
            for node in (ctx.node, *ctx.node.stored.views):
                node.stored = None
        if not value.requires_grad:
            return None, None, *nothing
        grads = torch.autograd.grad(
            value, [*sources.values()], grad, True, differentiable, allow_unused=True
        )
        return None, None, *map(dict(zip(sources, grads, strict=True)).get, edges)


def _history(ctx: Any, computed: Sequence[Node], differentiable: bool) -> tuple[Tensor, Values]:
    """The link's value, and where its history begins. It is computed again if need be."""
    if not differentiable and _is_current(stored := ctx.node.stored):
        return stored.value, stored.sources
    inputs = dict(zip(ctx.inputs, ctx.saved_tensors, strict=True))
    with ambient.differentiating():
        given = dict(inputs)
        for node in computed:
            if not differentiable and node.stored and _is_current(node.stored):
                given[node] = node.stored.value.detach().requires_grad_()
            else:
                (given[node],) = evaluate([node], inputs)
        return evaluate_from_aliases(ctx.node, given)


def _is_current(stored: Stored | None) -> bool:
    """Whether a stored value has seen no write since, apart from those that autograd misses too."""
    return stored is not None and operators.version(stored.witness) == stored.version


_apply = functions.lean_apply(_Link)
