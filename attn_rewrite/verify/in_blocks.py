"""The original nodes of a long region that no window of rows stands for.

Each entry of a sum over the queries depends on every row. So the nodes are replayed a block at a
time, and the blocks' results and gradients are added up.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attn_rewrite.graph import nodes
from attn_rewrite.graph.site import Region
from attn_rewrite.graph.splice import concrete
from attn_rewrite.kernels.chunked.narrowing import cut, sizes
from attn_rewrite.kernels.chunked.plan import plan_for
from attn_rewrite.verify import compare
from attn_rewrite.verify.original import Original
from attn_rewrite.verify.replay import TooLargeError


@dataclass(frozen=True)
class OriginalInBlocks(Original):
    site: Region

    def results(self, exact: bool = False) -> dict[str, Tensor]:
        """The whole output and the gradients, by name."""
        output = self.site.output
        region_sizes = tuple(concrete(self.site.sizes, self.symbols))
        plan = plan_for(self.site.program, region_sizes, self.limit)  # as a number of bytes
        shape, combine = plan.steps[-1].shape, plan.steps[-1].combine
        if plan.accumulates and combine not in ("sum", "mean"):
            raise TooLargeError(nodes.described(output))  # a maximum's gradient is no such sum
        rank, device = len(shape), nodes.value(output).device
        totals = {"output": torch.zeros(shape, dtype=torch.float64, device=device)}
        (cotangent,) = compare.cotangents([totals["output"]], nodes.dtype(output), self.draw)
        for block in plan.each_block():
            part = self.replay(exact).part(output, block.box).double()
            if combine == "mean":
                part = part * math.prod(sizes(block.box[rank:])) / math.prod(plan.space[rank:])
            cut(totals["output"], block.box[:rank]).add_(part.detach())
            if self.learned and part.requires_grad:
                for name, grad in self.gradients(
                    [part], [cut(cotangent, block.box[:rank])]
                ).items():
                    totals[name] = grad.double() + totals.get(name, 0)
        return totals
