"""Restricting self-attention to the LogSparse pattern, on request."""

from dataclasses import replace

from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.index import Positions
from attn_rewrite.graph.nodes import is_tensor, name, reach
from attn_rewrite.graph.site import Site, SoftmaxTerm
from attn_rewrite.graph.views import VIEWS
from attn_rewrite.shapes.products import LAYERS, OF_MATRICES
from attn_rewrite.spec.algebra import call, cast
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.expr import AGE
from attn_rewrite.spec.logsparse import logsparse

# Added outside the pattern. Finite, and milder than a model's own fill, so that a row for which
# the pattern and the model's mask leave nothing falls back on the keys that the model allows.
PENALTY = -5e8
_PROJECTIONS = OF_MATRICES | LAYERS | {"conv1d", "conv2d", "convolution"}


def restricted(site: Site, window: int | None) -> Site | None:
    """`site` within the pattern, or None if it is not self-attention.

    The pattern runs both ways, so under a causal mask it is one-way without being told.
    """
    if not all(map(_attends_to_itself, site.terms)):
        return None
    return replace(site, terms=tuple(_restricted(term, window) for term in site.terms))


def _restricted(term: SoftmaxTerm, window: int | None) -> SoftmaxTerm:
    queries, keys = term.q.merged[-2], term.k.merged[-2]
    positions = Positions()
    positions.sizes += term.sizes
    age = call("add", AGE, positions.number(keys - queries))  # cached keys come first
    inside = logsparse(age, positions.number(keys), window)

    def restrict(spec: Attention) -> Attention:
        penalty = cast(call("where", inside, 0.0, PENALTY), spec.score.dtype)
        return replace(spec, score=call("add", spec.score, penalty))

    return replace(term.changed(restrict), sizes=tuple(positions.sizes))


def _attends_to_itself(term: SoftmaxTerm) -> bool:
    queries, keys = term.q.merged[-2], term.k.merged[-2]
    if term.dims[0] is None and queries != 1:
        return False
    (_, q_sources), (k_path, k_sources) = _projected_from(term.q.node), _projected_from(term.k.node)
    cached = any(name(node) in ("cat", "concat") for node in k_path)
    if not (nodes.same(queries, keys) or cached):
        return False
    return bool(q_sources & k_sources) or not (q_sources or k_sources)


def _projected_from(x: Node) -> tuple[list[Node], set[Node]]:
    """The nodes from `x` back to its projections, and the activations that those project."""

    def behind(node: Node) -> list[Node]:
        large = (a for a in node.all_input_nodes if not is_tensor(a) or _rows_alike(a, node))
        return [] if name(node) in _PROJECTIONS else list(large)

    def unviewed(node: Node) -> Node:
        return unviewed(node.all_input_nodes[0]) if name(node) in VIEWS | {"to"} else node

    path = reach([x], behind)
    projections = [node for node in path if name(node) in _PROJECTIONS]
    return path, {unviewed(p.all_input_nodes[name(p) == "addmm"]) for p in projections}


def _rows_alike(argument: Node, node: Node) -> bool:
    """False for what only modulates the queries or keys: a rotary table, a gain."""
    if name(node) not in ("add", "sub", "mul", "div"):
        return True
    return nodes.example_shape(argument) == nodes.example_shape(node)
