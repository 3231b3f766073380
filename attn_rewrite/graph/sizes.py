"""The memory that attention takes, as written and as replaced, on the example inputs."""

import math
from collections.abc import Callable, Iterable, Sequence

from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import storages, storages_in
from attn_rewrite.graph.site import Replaced, Site
from attn_rewrite.graph.splice import free_symbols
from attn_rewrite.shapes import pairwise
from attn_rewrite.shapes.pairwise import LEAST_MASK

TINY = 2**20  # bytes of inputs, below which a site is fused so that tests exercise the kernels
SHORT = 16  # keys, below which any table passes for a pairwise tensor


def size_of(node: Node) -> int:
    """Entries that are only repeated count once."""
    return nodes.stored_entries(nodes.value(node)) * nodes.dtype(node).itemsize


def is_large_mask(node: Node) -> bool:
    """Whether `node` counts as quadratic, if it is a mask or a bias. A flattened one does too."""
    shape = nodes.value(node).shape
    return pairwise.is_large_mask(shape) or math.prod(nodes.example_sizes(shape)) >= LEAST_MASK


def allocating(members: Iterable[Node]) -> list[Node]:
    """Those that make a tensor, unlike views and writes in place."""
    return [
        node
        for node in members
        if nodes.is_tensor(node)
        and node.op == "call_function"
        and not any(storages(node) & storages(x) for x in node.all_input_nodes)
    ]


def allocated(members: Iterable[Node]) -> int:
    return sum(map(size_of, allocating(members)))


def stored_for(site: Replaced, behind: Callable[[Iterable[Node]], list[Node]]) -> list[Node]:
    """The pairwise tensors that the graph still makes for `site`, the largest first."""
    bases = nodes.reach(
        site.pairwise, lambda x: [y for y in x.all_input_nodes if storages(x) & storages(y)]
    )
    return sorted(allocating(behind(bases)), key=lambda x: (-size_of(x), x))


def dominates(stored: Sequence[Node], site: Replaced) -> bool:
    """Whether `site` stays quadratic: these rival its scores, or dwarf what else it holds."""
    is_short = min(sorted(nodes.example_shape(site.anchor))[-2:]) < SHORT
    may_grow = pairwise.has_two_long_axes(nodes.value(site.anchor).shape[-2:])
    if not stored or (is_short and not may_grow):
        return False
    linear = sum(size_of(x) for x in (site.output, *site.inputs) if x not in site.pairwise)
    large = max(4 * linear, 16 * TINY)
    return size_of(stored[0]) >= min(size_of(site.anchor) / 2, large)


def gains_nothing(site: Replaced, trains: bool) -> bool:
    """Whether replacing `site` could only cost, on this call and on every later one."""
    inputs = sum(map(size_of, site.inputs))
    if inputs <= TINY or free_symbols(size for x in site.inputs for size in nodes.shape(x)):
        return False
    scores = max(map(size_of, allocating(site.interior - {site.output})), default=0)
    if trains or not isinstance(site, Site):  # backward keeps the result, and sums in float32
        return 5 * scores < inputs
    arranged = [site.v, *(x for term in site.terms for x in term.arranged)]
    copied = (
        x.node
        for x in arranged
        if not storages_in(x.apply(nodes.value(x.node), list)) & storages(x.node)
    )
    return scores < max(sum(map(size_of, copied)), inputs / 256)
