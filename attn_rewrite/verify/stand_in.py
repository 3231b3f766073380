"""Plausible values for a node that must not run, or could not."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.splice import free_symbols
from attn_rewrite.internals import symbolics, trees


def stand_in(node: Node, arguments: Sequence[Any], symbols: Mapping[Any, int]) -> Any:
    """Each tensor repeats an argument of its type, for a likely scale and valid indices."""
    given = [x for x in trees.tree_leaves(arguments) if isinstance(x, Tensor) and x.numel()]

    def number(x: int | torch.SymInt) -> int:
        known = symbols.keys() >= set(free_symbols([nodes.size(x)]))
        return symbolics.evaluate(nodes.size(x), symbols) if known else symbolics.hint(x)

    def tensor(fake: Tensor) -> Tensor:
        shape, strides = (list(map(number, x)) for x in (fake.shape, fake.stride()))
        order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        x = torch.empty_permuted(shape, order, dtype=fake.dtype, device=fake.device)
        if alike := [other for other in given if other.dtype == x.dtype]:
            return x.copy_(repeated(alike[0], shape))
        if x.dtype == torch.bool:
            return x.bernoulli_()
        return x.normal_() if x.is_floating_point() else x.zero_()

    found = trees.tree_map_only(Tensor, tensor, nodes.value(node))
    return trees.tree_map_only(torch.SymInt, number, found)


def repeated(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The entries of `x`, over and over."""
    count = torch.Size(shape).numel()
    return x.flatten()[:count].repeat(-(-count // max(1, x.numel())))[:count].view(shape)
