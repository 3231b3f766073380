"""The pre-pass over a stored mask, as an op of its own.

Its result, the block map, joins the problem as the last operand. Autograd then saves it for
backward, and a graph runs one pre-pass for all the layers that share a mask. Nothing outlives the
step, so a map is never stale.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from attn_rewrite.internals.library import define_opaque_op
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.schedule.derived import derived
from attn_rewrite.kernels.triton import tiles
from attn_rewrite.kernels.triton.division import blocks_in
from attn_rewrite.kernels.triton.masks import is_mapped, mask_of
from attn_rewrite.spec import expr
from attn_rewrite.spec.attention import Attention


def with_block_map(problem: Problem) -> Problem:
    if not is_mapped(problem.spec):
        return problem
    mask = mask_of(problem.spec)
    read, axes = _reads(mask)
    operands = [x if n in read else None for n, x in enumerate(problem.operands[: max(read) + 1])]
    numbered = enumerate(problem.batch, expr.QUERY_AXIS - len(problem.batch))
    shape = [*(n if axis in axes else 1 for axis, n in numbered), problem.queries, problem.keys]
    arguments = mask.literal, operands, list(problem.sizes), shape, problem.q.device
    block_map = BLOCK_MAP(*arguments)
    return replace(problem, operands=[*problem.operands, block_map])


@lru_cache(1024)
def _reads(mask: Attention) -> tuple[frozenset[int], frozenset[int]]:
    """The operands that the pre-pass's program names, with -1, and the axes that the mask reads."""
    loads = (x.number for x in expr.walk(mask.score, mask.weight) if x.op == "load")
    return frozenset({-1, *loads}), derived(mask).visible.axes


def new_block_map(
    spec: str,
    operands: Sequence[Tensor | None],
    sizes: Sequence[int],
    shape: Sequence[int],
    device: torch.device,
) -> Tensor:
    """A column for each batch position that the mask tells apart. `blockmap` has its layout."""
    *batch, queries, keys = shape
    panel = tiles.panel(Attention.parse(spec))
    rows, columns = blocks_in(queries, panel), blocks_in(keys, panel)
    length = 2 * (rows + columns) + 4 * rows * columns
    return torch.empty((*batch, length, 1), dtype=torch.int32, device=device)


def _block_map(
    spec: str,
    operands: Sequence[Tensor | None],
    sizes: Sequence[int],
    shape: Sequence[int],
    device: torch.device,
) -> Tensor:
    from attn_rewrite.kernels.triton import flash

    block_map = new_block_map(spec, operands, sizes, shape, device)
    if 0 not in shape:
        given = [block_map if x is None else x for x in operands]  # to fill places that are unread
        flash.map_blocks(Attention.parse(spec), given, sizes, shape, block_map)
    return block_map


BLOCK_MAP = define_opaque_op(
    "block_map(str spec, Tensor?[] operands, SymInt[] sizes, SymInt[] shape, Device device)"
    " -> Tensor",
    real=_block_map,
    fake=new_block_map,
)
