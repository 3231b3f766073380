"""Masks that one compiled graph makes, and hands to a later one across a graph break.

The later graph sees only an input. So the earlier one notes on each call that it has made them.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.normalise import targets
from attn_rewrite.graph.sources import is_made, sources_of_size
from attn_rewrite.internals import trees
from attn_rewrite.report import made
from attn_rewrite.shapes.pairwise import has_two_long_axes

WIDEST_HEAD = 256


def makers_of_masks(module: GraphModule, inputs: Sequence[Any]) -> dict[int, str]:
    """By their position among the results, the call that has made each possible mask."""
    if targets.has_nested_tensors(module):
        return {}
    results = trees.tree_leaves(module.graph.output_node().args)
    masks = {n: x for n, x in enumerate(results) if isinstance(x, Node) and _may_be_mask(x)}
    if not masks:
        return {}
    given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    sources, makers = sources_of_size(module.graph), {}
    for position, mask in masks.items():
        source = sources[mask]
        maker = nodes.described(source) if is_made(source) else made.maker_of(given.get(source))
        if maker is not None:
            makers[position] = maker
    return makers


def noting_makers(compiled: Callable[..., Any], makers: dict[int, str]) -> Callable[..., Any]:
    """`compiled`, which also notes the maker of the results at these positions."""

    def call(*inputs: Any) -> Any:
        results = compiled(*inputs)
        for position, maker in makers.items():
            if type(results[position]) is Tensor:  # a look at deferred weights would compute them
                made.note_maker(results[position], maker)
        return results

    return call


def _may_be_mask(result: Node) -> bool:
    """Whether `result` is long in its last two axes, and unlike hidden states or a cache."""
    fake = nodes.example(result)
    if not (isinstance(fake, Tensor) and has_two_long_axes(fake.shape[-2:])):
        return False
    *batch, queries, keys = nodes.example_sizes(fake.shape)
    is_wider_than_a_head = len(batch) != 1 and min(queries, keys) > WIDEST_HEAD
    return queries == keys or is_wider_than_a_head or not fake.is_floating_point()
