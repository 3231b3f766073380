"""What backward reads of a site and eager's would not have: its inputs, and its result.

The model is free to overwrite those, in the graph or after it. They are copied where that is cheap,
and watched where it would take a large copy for each layer.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise

from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import Effects, storages
from attn_rewrite.graph.match.contraction import Contraction, Factor, contraction
from attn_rewrite.graph.replace.sharing import contents
from attn_rewrite.graph.site import Replaced
from attn_rewrite.graph.splice import free_symbols

SMALL = 2**20  # bytes


class Protection:
    def __init__(self, sites: Sequence[Replaced], effects: Effects) -> None:
        self.effects = effects
        readers = [site for site in sites if not site.deferred]
        self._readers = Counter(self.identity(x) for site in readers for x in site.inputs)

    def identity(self, x: Node) -> Hashable:
        """The same for nodes that one copy can serve, as each layer's slice of one mask."""
        return x if x in self.effects.needs_grad or self.effects.is_written(x) else contents(x)

    def inputs(self, site: Replaced) -> tuple[list[Node], list[Node]]:
        """Those to copy, and those to watch."""
        effects, copied, watched = self.effects, [], []
        for x in site.inputs if site.output in effects.needs_grad else ():
            outside = effects.exposing(x)
            if effects.is_overwritten(x, site.output) or (outside and effects.is_written(outside)):
                copied.append(x)
            elif not outside or nodes.CHECKPOINT in site.output.meta:
                continue  # a checkpoint reads everything again in eager too
            elif outside is x and self._eager_reads(site, x):
                continue
            elif x in site.pairwise and _is_large(x) and self._readers[self.identity(x)] == 1:
                watched.append(x)
            else:
                copied.append(x)
        return copied, watched

    def copies_result(self, result: Node) -> bool:
        return result in self.effects.needs_grad and self.effects.may_change(result)

    def _eager_reads(self, site: Replaced, x: Node) -> bool:
        """A product keeps each factor for the gradient of the other, unless it copies it first."""
        return any(
            storages(factor.node) & storages(x)
            and other.node in self.effects.needs_grad
            and nodes.dtype(x) == nodes.dtype(node)
            and _folds_in_place(factor, other, product)
            for node in (*site.interior, site.output)
            if (product := contraction(node))
            for factor, other in ((product.left, product.right), (product.right, product.left))
        )


def _folds_in_place(factor: Factor, other: Factor, product: Contraction) -> bool:
    """Whether the factor's batch, own and summed axes each merge into one without a copy."""
    fake, theirs = nodes.value(factor.node), other.sizes
    if any(
        size != 1 and factor.sizes.get(x, 1) == 1 for x, size in theirs.items() if type(x) is int
    ):
        return False  # it is broadcast
    steps = zip(nodes.example_shape(factor.node), nodes.example_sizes(fake.stride()), strict=True)
    axes = dict(zip(factor.labels, steps, strict=True))
    kept = [x for x in product.labels if x in axes]
    groups = [x for x in kept if x in theirs], [x for x in kept if x not in theirs], product.summed
    return all(
        outer[1] == inner[0] * inner[1]
        for group in groups
        for outer, inner in pairwise(axes[x] for x in group if axes[x][0] != 1)
    )


def _is_large(x: Node) -> bool:
    """Or may be on a later call."""
    size = math.prod(nodes.example_shape(x)) * nodes.dtype(x).itemsize
    return size > SMALL or bool(free_symbols(nodes.shape(x)[-2:]))
