"""Products of two tensors, all read as einsums."""

from collections.abc import Hashable
from dataclasses import dataclass

from torch.fx import Node

from attn_rewrite.graph.nodes import Size, arguments, name, shape

PRODUCTS = frozenset({"matmul", "linalg_matmul", "bmm", "mm", "baddbmm", "einsum"})
Labels = tuple[Hashable, ...]  # letters, and negative numbers for broadcast dimensions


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

    @property
    def summed(self) -> Labels:
        return tuple(label for label in self.left.labels if label not in self.labels)


def contraction(node: Node) -> Contraction | None:
    """The product that `node` computes. For baddbmm, that is before alpha and the bias."""
    if name(node) not in PRODUCTS:
        return None
    args = arguments(node)
    if name(node) == "einsum":
        equation, operands = args["equation"].replace(" ", ""), args["tensors"]
    else:
        equation = "...ik,...kj->...ij"
        operands = list(args.values())[name(node) == "baddbmm" :][:2]
    if len(operands) != 2 or (name(node) != "einsum" and min(len(shape(x)) for x in operands) < 2):
        return None
    inputs, arrow, output = equation.partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    left, right = (
        Factor(x, _labels(t, x)) for t, x in zip(inputs.split(","), operands, strict=True)
    )
    product = Contraction(left, right, _labels(output, node))
    diagonal = any(len(set(x.labels)) < len(x.labels) for x in (left, right))
    if diagonal or set(right.labels) - set(product.labels) != set(product.summed):
        return None
    broadcasts = any((left.sizes[s] == 1) != (right.sizes[s] == 1) for s in product.summed)
    return None if broadcasts else product


def _labels(term: str, node: Node) -> Labels:
    before, _, after = term.partition("...")
    return (*before, *range(len(before) + len(after) - len(shape(node)), 0), *after)
