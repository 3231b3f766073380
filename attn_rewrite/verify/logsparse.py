"""The LogSparse restriction, added to the original nodes, and what it costs them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.match.approximate import PENALTY
from attn_rewrite.graph.replace.fusion import Symbols
from attn_rewrite.graph.site import Replaced, SoftmaxTerm
from attn_rewrite.graph.splice import concrete
from attn_rewrite.kernels.chunked.narrowing import Box


class Restriction:
    """Written apart from the kernels' expression of the pattern, so that each checks the other."""

    def __init__(self, site: Replaced, symbols: Symbols, window: int | None) -> None:
        self.symbols, self.window = symbols, window
        self.edits: dict[Node, Callable[[Tensor, Box], Tensor]] = {
            term.scores: lambda x, box, term=term: self._restrict(term, x, box)  # type: ignore[misc]
            for term in site.terms
        }
        self._lost: list[Tensor] = []

    @property
    def weight_lost(self) -> float | None:
        """The mean share of a row's original weight that lay outside the pattern."""
        return torch.cat(self._lost).nanmean().item() if self._lost else None

    def _restrict(self, term: SoftmaxTerm, scores: Tensor, box: Box) -> Tensor:
        query_dim, key_dim = term.dims
        queries, keys = concrete((term.q.merged[-2], term.k.merged[-2]), self.symbols)

        def along(dim: int) -> Tensor:
            positions = torch.arange(box[dim].start, box[dim].stop, device=scores.device)
            return positions.view(-1, *[1] * (scores.dim() - 1 - dim))

        key = along(key_dim) - int(term.sink is not None and _sink_leads(term))
        query = keys - queries + (0 if query_dim is None else along(query_dim))
        distance = (query - key).abs()
        window = keys.bit_length() - 1 if self.window is None else self.window
        steps = torch.tensor([2**n for n in range(keys.bit_length())], device=scores.device)
        outside = (distance > window) & ~torch.isin(distance, steps) & (key >= 0) & (key < keys)
        weights = scores.detach().float().softmax(key_dim)
        self._lost.append((weights * outside).sum(key_dim).flatten())
        wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
        return (
            (wide + PENALTY * outside)
            .clamp_min(torch.finfo(scores.dtype).min)
            .where(scores.isfinite(), scores)
            .to(scores.dtype)
        )


def _sink_leads(term: SoftmaxTerm) -> bool:
    return nodes.shape(nodes.arguments(term.scores)["tensors"][0])[term.dims[1]] == 1
