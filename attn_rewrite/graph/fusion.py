"""A site as a function of its input tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attn_rewrite import internals
from attn_rewrite.graph import nodes
from attn_rewrite.graph.site import Arrangement, Map, Site
from attn_rewrite.graph.splice import concrete, free_symbols
from attn_rewrite.kernels.ops import attend
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.spec.derivative import gradients

Symbols = Mapping[Any, Any]  # the value of each symbolic size


def problems(
    site: Site, values: Mapping[Node, Tensor], symbols: Symbols, dropout: bool = True
) -> list[Problem]:
    """One problem for each of the site's maps."""
    sizes = partial(concrete, symbols=symbols)
    device = values[site.v.node].device

    def laid_out(x: Arrangement) -> Tensor:
        return x.apply(values[x.node], sizes).to(device)

    def problem(map_: Map, v: Tensor) -> Problem:
        spec = map_.spec if dropout else map_.without_dropout
        q, k = laid_out(map_.q), laid_out(map_.k)
        sink = None if map_.sink is None else laid_out(map_.sink).squeeze(-1)
        operands = [values[node].reshape(sizes(shape)).to(device) for node, shape in map_.operands]
        # What the original detaches gets no gradient, which an optimiser tells from a zero one.
        reached = [x for e in (spec.score, spec.weight) for x in gradients(e, range(len(operands)))]
        loaded = {leaf.number for leaf in reached if leaf.op == "load"}
        operands = [x if n in loaded else x.detach() for n, x in enumerate(operands)]
        if not any(leaf.op == "score" for leaf in reached):
            q, k = q.detach(), k.detach()
        return Problem(spec, q, k, v, sink, operands, sizes(map_.sizes))

    v = laid_out(site.v)
    return [problem(map_, v) for map_ in site.maps]


def symbols_of(site: Site) -> list[Any]:
    laid_out = [site.v, *(x for map_ in site.maps for x in (map_.q, map_.k, map_.sink) if x)]
    shapes = [site.split, *(x.split + x.repeated + x.merged for x in laid_out)]
    shapes += [shape for map_ in site.maps for _, shape in map_.operands]
    return free_symbols(
        size for shape in (*shapes, *(m.sizes for m in site.maps)) for size in shape
    )


@dataclass(frozen=True)
class Fusion:
    """A site with a kernel for each map."""

    site: Site
    kernels: Sequence[str]

    def __call__(
        self, values: Mapping[Node, Tensor], symbols: Symbols, dropout: bool = True
    ) -> Tensor:
        site = self.site
        parts = map(attend, self.kernels, problems(site, values, symbols, dropout))
        out = reduce(torch.add, parts).reshape(concrete(site.split, symbols)).permute(site.order)
        # The original's strides, on which later views depend
        order = self._memory_order
        return out.permute(order).contiguous().permute([*map(order.index, range(len(order)))])

    @cached_property
    def _memory_order(self) -> list[int]:
        strides = [internals.hint(stride) for stride in nodes.value(self.site.output).stride()]
        return sorted(range(len(strides)), key=lambda dim: -strides[dim])
