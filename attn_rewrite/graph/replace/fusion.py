"""A site or a region as a function of its input tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attn_rewrite.graph.nodes import memory_order
from attn_rewrite.graph.site import Arrangement, Region, Replaced, Site, SoftmaxTerm
from attn_rewrite.graph.splice import concrete, free_symbols
from attn_rewrite.kernels.chunked.ops import chunked
from attn_rewrite.kernels.ops import attend
from attn_rewrite.kernels.problem import Problem, spread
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

    def problem(term: SoftmaxTerm, v: Tensor) -> Problem:
        spec = term.spec if dropout else term.without_dropout
        q, k = laid_out(term.q), laid_out(term.k)
        if term.summands:
            keys = [k, *(laid_out(x) for _, _, x in term.summands)]
            if any(x.merged[:-1] != term.k.merged[:-1] for _, _, x in term.summands):
                keys = [spread(x, q.shape[:-2]) for x in keys]
            queries = [q, *(laid_out(x) * weight for weight, x, _ in term.summands)]
            q, k = torch.cat(queries, -1), torch.cat(keys, -1)
        sink = None if term.sink is None else laid_out(term.sink).squeeze(-1)
        operands = [values[node].reshape(sizes(shape)).to(device) for node, shape in term.operands]
        # What the original detaches gets no gradient, which an optimiser tells from a zero one.
        reached = [x for e in (spec.score, spec.weight) for x in gradients(e, range(len(operands)))]
        loaded = {leaf.number for leaf in reached if leaf.op == "load"}
        operands = [x if n in loaded else x.detach() for n, x in enumerate(operands)]
        if not any(leaf.op == "score" for leaf in reached):
            q, k = q.detach(), k.detach()
        return Problem(spec, q, k, v, sink, operands, sizes(term.sizes))

    v = laid_out(site.v)
    return [problem(term, v) for term in site.terms]


def symbols_of(site: Replaced) -> list[Any]:
    if isinstance(site, Region):
        return free_symbols(site.sizes)
    laid_out = [site.v, *(x for term in site.terms for x in term.arranged)]
    shapes = [site.split, *(x.split + x.repeated + x.merged for x in laid_out)]
    shapes += [shape for term in site.terms for _, shape in term.operands]
    return free_symbols(
        size for shape in (*shapes, *(m.sizes for m in site.terms)) for size in shape
    )


@dataclass(frozen=True)
class Fusion:
    """A site with a kernel for each map."""

    site: Site
    kernels: Sequence[str]
    order: Sequence[int] | None = None  # of the result in memory, if not the original's

    def on(self, kernel: str) -> "Fusion":
        return replace(self, kernels=[kernel] * len(self.kernels))

    def __call__(
        self, values: Mapping[Node, Tensor], symbols: Symbols, dropout: bool = True
    ) -> Tensor:
        site, order = self.site, list(self.order or memory_order(self.site.output))
        place = {site.order[dim]: n for n, dim in enumerate(order)}  # by the kernel's axes
        parts = [
            attend(kernel, p, sorted(range(p.q.dim() - 1), key=lambda axis: place.get(axis, 0)))
            for kernel, p in zip(
                self.kernels, problems(site, values, symbols, dropout), strict=True
            )
        ]
        out = reduce(torch.add, parts).reshape(concrete(site.split, symbols)).permute(site.order)
        return out.permute(order).contiguous().permute([*map(order.index, range(len(order)))])


@dataclass(frozen=True)
class Chunking:
    site: Region
    budget: int = 0  # bytes for a block, if not the default

    def __call__(
        self, values: Mapping[Node, Tensor], symbols: Symbols, dropout: bool = True
    ) -> Tensor:
        site = self.site
        program = site.program if dropout else site.program.without_dropout
        inputs = [values[x] for x in site.inputs]
        return chunked(program, inputs, concrete(site.sizes, symbols), self.budget)


Replacement = Fusion | Chunking
