"""Giving each dropout on attention weights a seed, before anything is matched.

A checkpoint runs its function twice, as two graphs that may differ in their gradients, hooks and
breaks. A site may be fused in one and declined in the other, and both must drop the same weights.
So which stream a dropout draws from is settled here, and only a seeded dropout is ever fused.
"""

from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor
from torch.fx import Graph, Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import Effects
from attn_rewrite.graph.match.contraction import contraction, is_product
from attn_rewrite.graph.match.lower import TRANSPARENT
from attn_rewrite.graph.match.softmax import softmax
from attn_rewrite.graph.match.suspects import scoring_products
from attn_rewrite.graph.nodes import example_shape, is_tensor, name, reach
from attn_rewrite.graph.regions.pairs import Pairs
from attn_rewrite.graph.splice import substitute
from attn_rewrite.internals import dispatch
from attn_rewrite.kernels.dropout import draw_seed, seeded_dropout


def seed_dropouts(
    graph: Graph, mode: dispatch.FakeTensorMode, is_excluded: Callable[[Node], bool]
) -> bool:
    """Replace ATen's dropouts on attention weights by seeded ones. Returns whether it found any."""
    dropouts = [x for x in graph.nodes if _is_unseeded_dropout(x) and not is_excluded(x)]
    if not dropouts:
        return False
    chosen = list(filter(_Weights(graph).may_be, dropouts))
    for node in chosen:
        substitute(node, partial(_with_new_seed, in_place=nodes.changes_in_place(node)), mode)
    return bool(chosen)


def _is_unseeded_dropout(node: Node) -> bool:
    return name(node) == "dropout" and "seed" not in nodes.arguments(node) and nodes.is_plain(node)


def _with_new_seed(x: Tensor, p: float, train: bool, in_place: bool) -> Tensor:
    dropped = seeded_dropout(x, p, train, draw_seed(x.device))
    return x.copy_(dropped) if in_place else dropped


class _Weights:
    """Tells scores and weights from other tensors, even if the graph holds only part of a site."""

    def __init__(self, graph: Graph) -> None:
        self.effects = Effects(graph)
        softmaxes = [x for x in self.effects.nodes if softmax(x) and self._is_attention(x)]
        products = [product for x in softmaxes for product in scoring_products(x)]
        pairs = Pairs(self.effects, [*products, *softmaxes])
        # With a single query, the scores are not pairwise.
        self.known = {*pairs.spans, *_sources(softmaxes), *_readers(softmaxes)}

    def may_be(self, node: Node) -> bool:
        """Whether `node` holds weights, is used as weights are, or may be so after a break."""
        readers = _readers([node])
        if node in self.known or any(map(self._is_batched_product, readers)):
            return True
        shape, leaves = example_shape(node), any(x.op == "output" for x in readers)
        looks_pairwise = len(shape) > 3 or (len(shape) == 3 and shape[-1] == shape[-2])
        return leaves and looks_pairwise and any(map(self._may_be_scores, _sources([node])))

    def _is_attention(self, node: Node) -> bool:
        """Whether a product comes before or after this softmax, or a graph break may hide one."""
        if scoring_products(node) or any(map(is_product, _readers([node]))):
            return True
        return len(nodes.shape(node)) > 2 and any(map(self._is_input, _sources([node])))

    def _may_be_scores(self, node: Node) -> bool:
        """Whether `node` is an input, or a batched product that does not take weights."""
        if not self._is_batched_product(node):
            return self._is_input(node)
        factors = _sources([node])[1:]
        return not any(x in self.known or name(x) == "dropout" for x in factors)

    def _is_input(self, node: Node) -> bool:
        """Whether `node` is a batch of matrices that may come from before a graph break."""
        given = node.op == "placeholder" and node in self.effects.activations
        return given and nodes.dtype(node).is_floating_point and len(nodes.shape(node)) > 2

    def _is_batched_product(self, node: Node) -> bool:
        """Whether `node` multiplies two batches of activations, and so is no linear layer."""
        product = contraction(node) if is_product(node) else None
        factors = [product.left.node, product.right.node] if product else []
        batches = [x for x in factors if x in self.effects.activations and len(nodes.shape(x)) > 2]
        return len(batches) == 2


def _readers(start: list[Node]) -> list[Node]:
    """`start`, the views and pointwise steps that follow, and the nodes at which those end."""
    return reach(start, lambda x: x.users if x in start or name(x) in TRANSPARENT else ())


def _sources(start: list[Node]) -> list[Node]:
    """As `_readers`, backwards."""

    def operands(x: Node) -> Iterable[Node]:
        return filter(is_tensor, x.all_input_nodes) if x in start or name(x) in TRANSPARENT else ()

    return reach(start, operands)
