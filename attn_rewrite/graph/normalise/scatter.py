"""Writes to part of the scores, respelled as copies with that part replaced.

Every later read then takes the newest copy, so the tensor has no state left to track.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from attn_rewrite.graph import nodes, views
from attn_rewrite.graph.effects import Effects, storages, written
from attn_rewrite.graph.nodes import name
from attn_rewrite.graph.splice import respelled, splice
from attn_rewrite.internals import dispatch, operators, symbolics
from attn_rewrite.shapes.products import OF_MATRICES

MOST_WRITES = 8  # each costs a copy, if the tensor ends up stored after all
_PARTS = ("slice", "narrow", "select")


def scatter_partial_writes(graph: Graph, mode: dispatch.FakeTensorMode) -> None:
    effects = Effects(graph)
    owners = {s: x for x in reversed(effects.nodes) for s in storages(x) if s in effects.writes}
    for base in dict.fromkeys(reversed(owners.values())):
        if chains := _aliases(base):
            _respell(base, chains, mode)


def _aliases(base: Node) -> dict[Node, list[Node]]:
    """The views from `base` to each name for its memory. Empty unless all can be followed."""
    if not (name(base) and nodes.is_tensor(base) and _may_hold_scores(base)):
        return {}
    chains: dict[Node, list[Node]] = {base: []}
    members = nodes.reach([base], lambda x: [y for y in x.users if storages(y) & storages(base)])
    for node in sorted(members[1:]):
        parent = node.args[0] if node.args else None
        if not (isinstance(parent, Node) and parent in chains and _is_followed(node)):
            return {}
        chains[node] = chains[parent] + [node] * (not written(node))
    users = {user for x in chains for user in x.users}
    writes = [x for x in chains if x is not base and written(x)]
    partly = any(name(view) in _PARTS for x in writes for view in chains[x])
    returned = [x for x in chains if any(user.op == "output" for user in x.users)]
    plain = all(nodes.modes(x).grad == nodes.modes(base).grad for x in chains)
    opaque = any(nodes.OPAQUE in user.meta for user in users)
    fit = partly and plain and not opaque and len(writes) <= MOST_WRITES and len(returned) <= 1
    return chains if fit else {}


def _may_hold_scores(base: Node) -> bool:
    def alike(x: Node) -> list[Node]:
        return [
            y
            for y in x.all_input_nodes
            if nodes.is_tensor(y) and math.prod(nodes.example_shape(y)) == entries
        ]

    shape, dense = nodes.shape(base), symbolics.is_contiguous(nodes.value(base))
    entries = math.prod(nodes.example_shape(base))
    own = not any(storages(base) & storages(x) for x in base.all_input_nodes)
    if not (own and dense and len(shape) >= 2 and nodes.dtype(base).is_floating_point):
        return False
    follows_product = any(name(x) in OF_MATRICES for x in nodes.reach([base], alike))
    return follows_product or shape[-1] == shape[-2]


def _is_followed(node: Node) -> bool:
    moves = name(node) in views.RESHAPES or name(node) in views.PERMUTATIONS or name(node) in _PARTS
    if not nodes.is_tensor(node) or nodes.dtype(node) != nodes.dtype(node.all_input_nodes[0]):
        return False
    if written(node):
        return (
            not moves and name(node) != "detach" and operators.out_of_place(node.target) is not None
        )
    return moves and not any(map(nodes.is_tensor, node.all_input_nodes[1:]))


def _respell(base: Node, chains: dict[Node, list[Node]], mode: dispatch.FakeTensorMode) -> None:
    graph, newest = base.graph, base
    made: dict[Node, Node] = {}  # each view, of the newest copy

    def fresh(chain: Sequence[Node]) -> Node:
        if chain and chain[-1] not in made:
            made[chain[-1]] = respelled(
                chain[-1], {chain[-1].all_input_nodes[0]: fresh(chain[:-1])}, mode
            )
        return made[chain[-1]] if chain else newest

    for user in sorted({user for x in chains for user in x.users}):
        if user in chains and not written(user):
            continue
        with graph.inserting_before(user):
            current = {x: fresh(chains[x]) for x in user.all_input_nodes if x in chains}
            if user not in chains:
                for old, new in current.items():
                    user.replace_input_with(old, new)
                continue
            target, chain = user.all_input_nodes[0], chains[user]
            copy = splice(graph, _contiguous_copy, [current[target]], user, mode)
            part = respelled(user, current | {target: copy}, mode)
            for depth in reversed(range(len(chain))):
                view, parent = chain[depth], fresh(chain[:depth])
                undo = partial(_undone, view)
                part = respelled(view, {view.all_input_nodes[0]: parent}, mode, undo, part)
            newest, made = splice(graph, Tensor.contiguous, [part], user, mode), {}
    for node in sorted(chains, reverse=True)[:-1]:
        graph.erase_node(node)


def _contiguous_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _undone(view: Node, part: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`x`, with what `view` shows of it replaced by `part`."""
    op = name(view)
    if op in views.RESHAPES:
        return part.reshape(x.shape)
    if op in views.PERMUTATIONS:
        order = list(views.permutation(view))
        return part.permute([*map(order.index, range(len(order)))])
    if op == "slice":
        return torch.slice_scatter(x, part, *args, **kwargs)
    dim, start = args[:2]
    start = start + x.shape[dim] if start < 0 else start
    part = part.unsqueeze(dim % x.dim()) if op == "select" else part
    return torch.slice_scatter(x, part, dim, start, start + part.shape[dim])
