"""What a rule may ask of the lowering that calls it."""

from typing import Protocol

import torch
from torch.fx import Node

from attn_rewrite.graph.index import Index, Positions
from attn_rewrite.graph.match.frame import Frame
from attn_rewrite.spec.expr import Expr


class Lowerer(Protocol):
    frame: Frame
    output: Node  # the site's
    positions: Positions
    differentiates: bool  # whether the site runs with gradients on
    dropouts: list[Expr]  # the factors that verification sets to 1

    def __call__(self, node: Node, index: Index) -> Expr:
        """The element of `node` at `index`."""

    def operand(self, node: Node, index: Index) -> Expr:
        """An argument of a pointwise op whose result is at `index`."""

    def load(self, node: Node, index: Index) -> Expr:
        """The element of `node`, read from memory."""

    def rounded(self, x: Expr, as_type: torch.dtype) -> Expr:
        """Scores in half precision stay float32, unless the last bit decides a gradient."""
