"""The products of two tensors that a fused kernel can take over, in any spelling."""

from collections.abc import Hashable
from dataclasses import dataclass

from torch.fx import Node

from attn_rewrite.graph.axes import einsum_of
from attn_rewrite.graph.nodes import (
    Size,
    arguments,
    changes_in_place,
    dtype,
    is_tensor,
    modes,
    name,
    shape,
)
from attn_rewrite.shapes.products import OF_MATRICES, Labels


@dataclass(frozen=True)
class Factor:
    node: Node
    labels: Labels

    @property
    def sizes(self) -> dict[Hashable, Size]:
        return dict(zip(self.labels, shape(self.node), strict=True))


@dataclass(frozen=True)
class Contraction:
    left: Factor
    right: Factor
    labels: Labels  # of the result
    inside: tuple[Node, ...] = ()  # the nodes before the last that spell it

    @property
    def summed(self) -> Labels:
        return tuple(x for x in self.left.labels if x in self.right.labels and x not in self.labels)


def is_product(node: Node) -> bool:
    return name(node) in OF_MATRICES or _multiplied_and_summed(node) is not None


def contraction(node: Node) -> Contraction | None:
    """The product of two that `node` computes. For baddbmm, that is before alpha and the bias."""
    if name(node) not in OF_MATRICES:
        return _multiplied_and_summed(node)
    factors, labels = einsum_of(node) or ([], ())
    if len(factors) != 2 or (name(node) != "einsum" and min(len(x) for _, x in factors) < 2):
        return None
    left, right = (Factor(*factor) for factor in factors)
    product = Contraction(left, right, labels)
    diagonal = any(len(set(x.labels)) < len(x.labels) for x in (left, right))
    if diagonal or (set(left.labels) ^ set(right.labels)) - set(labels):
        return None
    broadcasts = any((left.sizes[s] == 1) != (right.sizes[s] == 1) for s in product.summed)
    return None if broadcasts else product


def _multiplied_and_summed(node: Node) -> Contraction | None:
    """(a[:, None] * b).sum(-1), where each factor is broadcast along the other."""
    if name(node) != "sum" or name(terms := node.all_input_nodes[0]) != "mul":
        return None
    factors, args, rank = terms.all_input_nodes, arguments(node), len(shape(terms))
    alone = len(terms.users) == 1 and not changes_in_place(terms) and modes(terms) == modes(node)
    alike = all(is_tensor(x) and dtype(x) == dtype(node) for x in factors)
    if not (alone and alike and len(factors) == 2 and args.get("dim")):
        return None
    letters = [chr(ord("a") + d) for d in range(rank)]
    summed = {letters[d] for d in args["dim"]}
    left, right = (
        Factor(
            x,
            tuple(
                (n, d) if size == 1 else letters[d]
                for d, size in enumerate(shape(x), -len(shape(x)))
            ),
        )
        for n, x in enumerate(factors)
    )
    a, b = (set(x.labels) & set(letters) for x in (left, right))
    if not (a - b and b - a and summed <= a & b):
        return None
    kept = [
        (x, "kept") if x in summed else x for x in letters if args["keepdim"] or x not in summed
    ]
    return Contraction(left, right, tuple(kept), (terms,))
