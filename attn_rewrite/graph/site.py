"""What the matcher finds: a site that one kernel call per map can replace, or a refusal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from attn_rewrite.graph.nodes import Size
from attn_rewrite.spec.attention import Attention

Shape = tuple[Size, ...]


@dataclass(frozen=True)
class Arrangement:
    """How to lay a node's tensor out for the kernel: split, permute, repeat, merge."""

    node: Node
    split: Shape
    order: tuple[int, ...]
    spaced: Shape  # with a 1 wherever entries must repeat
    repeated: Shape
    merged: Shape
    dtype: torch.dtype

    def apply(self, x: Tensor, sizes: Callable[[Shape], Sequence[int]]) -> Tensor:
        x = x.to(self.dtype).reshape(sizes(self.split)).permute(self.order)
        if self.spaced != self.repeated:
            x = x.reshape(sizes(self.spaced)).expand(sizes(self.repeated))
        return x.reshape(sizes(self.merged))


@dataclass(frozen=True)
class SoftmaxTerm:
    """One softmax with its queries and keys."""

    spec: Attention
    without_dropout: Attention  # over the same operands and sizes
    q: Arrangement
    k: Arrangement
    sink: Arrangement | None
    operands: tuple[tuple[Node, Shape], ...]
    sizes: Shape
    softmax: Node
    scores: Node  # the softmax's input
    dims: tuple[int | None, int]  # its query dimension, if there is exactly one, and its key's

    def changed(self, change: Callable[[Attention], Attention]) -> "SoftmaxTerm":
        return replace(self, spec=change(self.spec), without_dropout=change(self.without_dropout))

    @property
    def inputs(self) -> list[Node]:
        laid_out = (x.node for x in (self.q, self.k, self.sink) if x is not None)
        return [*laid_out, *(node for node, _ in self.operands)]


@dataclass(frozen=True)
class Site:
    """`output` is the sum, over the maps, of their weights times `v`."""

    output: Node
    terms: tuple[SoftmaxTerm, ...]
    v: Arrangement
    split: Shape  # of a kernel's result, into the output's dimensions
    order: tuple[int, ...]  # and their order
    query_dim: int | None  # of the output
    interior: frozenset[Node]  # every node that the expressions stand for
    chain: frozenset[Node]  # those of them that hold scores or weights

    @property
    def inputs(self) -> list[Node]:
        return list(dict.fromkeys([self.v.node, *(x for term in self.terms for x in term.inputs)]))

    @property
    def softmax(self) -> Node:
        return self.terms[0].softmax


@dataclass(frozen=True)
class Refusal:
    softmax: Node
    code: str  # a heading in docs/declined.md
    reason: str


class RefusedError(Exception):
    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code
