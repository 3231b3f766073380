"""The output and gradients of a site's own nodes, which the fused call must match."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.replace.fusion import Symbols
from attn_rewrite.graph.site import Replaced, Site
from attn_rewrite.verify import compare
from attn_rewrite.verify.replay import Edits, Replay, Window


@dataclass(frozen=True)
class Original:
    """A site's own nodes, on given inputs and on some of the query rows."""

    site: Replaced
    values: Mapping[Node, Any]  # of the nodes at its boundary
    learned: Sequence[Node]  # those of them whose gradients are compared
    symbols: Symbols
    edits: Edits
    windows: Sequence[Window | None]  # of the output's rows. None stands for all of them.
    limit: int  # the entries that one step may have
    draw: int = 0  # which random cotangent

    @property
    def tolerance(self) -> float:
        """The relative difference that rounding alone explains, in the site's types."""
        tensors = filter(nodes.is_tensor, (self.site.output, *self.site.chain))
        return compare.tolerance(map(nodes.dtype, tensors), nodes.value(self.site.output).device)

    def on(self, values: Mapping[Node, Any]) -> "Original":
        """The same nodes on `values`, which are cut off from their own history in autograd."""
        leaves = {
            node: x.detach().requires_grad_(node in self.learned) if isinstance(x, Tensor) else x
            for node, x in values.items()
        }
        return replace(self, values=leaves)

    def replay(self, exact: bool = False) -> Replay:
        return Replay(self.values, self.symbols, self.limit, exact=exact, edits=self.edits)

    def results(self, exact: bool = False) -> dict[str, Tensor]:
        """The output and the gradients, by name. With `exact` they are computed in float64."""
        return self.results_of(lambda window: self.replay(exact)(self.site.output, window))

    def results_of(self, rows: Callable[[Window | None], Tensor]) -> dict[str, Tensor]:
        """As `results`, for another computation of the output, whose windows `rows` gives."""
        parts = [rows(window) for window in self.windows]
        out = torch.cat(parts, self.site.query_dim or 0) if len(parts) > 1 else parts[0]
        results = {"output": out.detach() if out.is_floating_point() else out.double()}
        if self.learned and out.requires_grad:
            cotangents = compare.cotangents([out], nodes.dtype(self.site.output), self.draw)
            results |= self.gradients([out], cotangents)
        return results

    def gradients(self, roots: Sequence[Tensor], cotangents: Sequence[Tensor]) -> dict[str, Tensor]:
        """Those of the learned values, by name."""
        sources = [self.values[node] for node in self.learned]
        grads = torch.autograd.grad(roots, sources, cotangents, materialize_grads=True)
        return {_label(self.site, x): grad for x, grad in zip(self.learned, grads, strict=True)}


def is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _label(site: Replaced, node: Node) -> str:
    roles = ({site.v.node: "v"} if isinstance(site, Site) else {}) | {
        x: role for m in site.terms for x, role in ((m.k.node, "k"), (m.q.node, "q"))
    }
    return f"the gradient of {roles.get(node, 'operand')} ({node.name})"
