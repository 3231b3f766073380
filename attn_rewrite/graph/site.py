"""What is found in a graph: a site for fused kernels, a region to run in blocks, or a refusal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from attn_rewrite.graph.nodes import Size, value
from attn_rewrite.internals import symbolics
from attn_rewrite.kernels.chunked.program import Program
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
    axes: frozenset[int]  # those that the tensor varies along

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
    # Further products, each with its factor. A sum of products is one product of joined features.
    summands: tuple[tuple[float, Arrangement, Arrangement], ...] = ()

    def changed(self, change: Callable[[Attention], Attention]) -> "SoftmaxTerm":
        return replace(self, spec=change(self.spec), without_dropout=change(self.without_dropout))

    @property
    def arranged(self) -> list[Arrangement]:
        more = (x for _, q, k in self.summands for x in (q, k))
        return [self.q, self.k, *more, *([self.sink] if self.sink else [])]

    @property
    def inputs(self) -> list[Node]:
        return [*(x.node for x in self.arranged), *(node for node, _ in self.operands)]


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
    pairwise: frozenset[Node]  # the inputs that have an entry for each query and key
    deferred = False

    @property
    def inputs(self) -> list[Node]:
        return list(dict.fromkeys([self.v.node, *(x for term in self.terms for x in term.inputs)]))

    @property
    def anchor(self) -> Node:
        """The node that stands for it in a report."""
        return self.terms[0].softmax


@dataclass(frozen=True)
class Region:
    """`output` is what `program` makes of `inputs`. The later fields are as a site's."""

    output: Node
    program: Program
    inputs: list[Node]
    sizes: Shape
    anchor: Node
    query_dim: int | None
    interior: frozenset[Node]
    chain: frozenset[Node]
    pairwise: frozenset[Node]
    deferred: bool  # whether the result is computed only when it is read
    terms: tuple[SoftmaxTerm, ...] = ()
    bottleneck: Node | None = None  # a step that each block makes for all pairs of one head

    @property
    def example_sizes(self) -> tuple[int, ...]:
        return tuple(symbolics.example(size, value(self.output)) for size in self.sizes)


Replaced = Site | Region


@dataclass(frozen=True)
class Refusal:
    anchor: Node
    code: str  # a heading in docs/declined.md
    reason: str
    stored: Sequence[Node] = ()  # its pairwise tensors


class RefusedError(Exception):
    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class NoKernelError(RefusedError):
    """No fused kernel computes these steps. They may still run in blocks."""

    def __init__(self, reason: str) -> None:
        super().__init__("not-row-wise", reason)
