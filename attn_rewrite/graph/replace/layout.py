"""The order in memory that a site's result should have."""

from torch.fx import Node

from attn_rewrite.graph import nodes, views
from attn_rewrite.graph.effects import Effects, storages
from attn_rewrite.internals import symbolics

_COPIES = ("contiguous", "reshape", "flatten", "clone")


def wanted_order(output: Node, effects: Effects) -> list[int] | None:
    """Where the result is only permuted and copied, the order that leaves nothing to copy."""
    node, order = output, list(range(len(nodes.shape(output))))
    while len(node.users) == 1:
        node = next(iter(node.users))
        if nodes.name(node) not in views.PERMUTATIONS or nodes.changes_in_place(node):
            break
        order = [order[dim] for dim in views.permutation(node)]
    if nodes.name(node) not in _COPIES or storages(node) & storages(output):
        return None
    # The copy becomes a view of what backward keeps, which nothing may then change.
    exposed = output in effects.needs_grad and effects.may_change(node)
    return order if symbolics.is_contiguous(nodes.value(node)) and not exposed else None
