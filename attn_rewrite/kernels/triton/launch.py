"""From a problem to kernel arguments, and launching with tiles that fit.

Nothing here waits for the device, copies to it, or keeps a tensor, so CUDA graphs can capture it.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.schedule.ages import at_ages
from attn_rewrite.kernels.schedule.band import band_of
from attn_rewrite.kernels.schedule.tables import Table
from attn_rewrite.kernels.triton import blockmap, tabulate, tiles
from attn_rewrite.kernels.triton.arguments import Call, Operand, Plan, Reach, View, unspecialised
from attn_rewrite.kernels.triton.descriptors import describe, worth_describing
from attn_rewrite.kernels.triton.pointwise import INTERPRETED
from attn_rewrite.kernels.triton.program import program_of
from attn_rewrite.kernels.triton.tiles import Role, Tiles
from attn_rewrite.spec.expr import QUERY_AXIS

Pair = tuple[Tensor, Tensor]
Route = tuple[object, object, Reach, View | None]  # two descriptors, the reach, and the block map

_fitted: dict[tuple[object, ...], Tiles] = {}  # where the first choice did not fit


def blocks_in(length: int, block: int) -> int:
    return -(-length // block)


def operand(tensor: Tensor) -> Operand:
    return Operand(tensor, tuple(tensor.shape), tensor.stride())


class Launcher:
    """What the launches of one forward or one backward share."""

    def __init__(
        self, problem: Problem, wanted: tuple[int, ...] | None, others: Sequence[Tensor]
    ) -> None:
        """`others` are the tensors besides the problem's that the kernels will address."""
        q, queries, keys = problem.q, problem.queries, problem.keys
        tensors = (q, problem.k, problem.v, *problem.operands, *others)
        wide = any(map(_needs_wide_offsets, tensors))
        sizes = tuple(problem.sizes)
        self.problem = problem
        self.batch = tuple(problem.batch)
        self.card = tiles.card_of(q.device)
        self.program = program_of(problem.spec, wanted, wide)
        self.band = band_of(problem.spec, queries, keys, sizes)
        rows = math.prod(self.batch) * queries
        operands = tuple(map(operand, problem.operands))
        tables = tuple(map(self._new_table, self.program.tables))
        self.call = Call(self.batch, queries, keys, rows, operands, tables, sizes)
        if not all(table.by_torch for table in self.program.tables):
            self.tabulate(None)
        self.qkv = self.view(q), self.view(problem.k), self.view(problem.v)
        self.sink = None if problem.sink is None else self.view(problem.sink.unsqueeze(-1))

    def run(self, kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
        if INTERPRETED:
            with warnings.catch_warnings():  # NumPy warns of every infinity
                warnings.simplefilter("ignore")
                kernel.run(*args, grid=grid, warmup=False)
        else:
            with torch.cuda.device(self.problem.q.device):
                kernel.run(*args, grid=grid, warmup=False, **options)

    def run_planned(self, kernel: Any, grid: tuple[int, ...], plan: Plan, *args: object) -> None:
        """Run a kernel whose last parameters are `call` and `P`."""
        options = {"num_warps": plan.warps, "num_stages": plan.stages, "maxnreg": plan.registers}
        self.run(kernel, grid, *args, self.call, plan, **options)

    def view(self, tensor: Tensor) -> View:
        groups = [whole // part for whole, part in zip(self.batch, tensor.shape[:-2], strict=True)]
        return View(tensor, tensor.stride(), tuple(groups))

    def fit(self, role: Role, walked: Pair, launch: Callable[[Plan, Route], None]) -> None:
        """Call `launch` with smaller tiles until they fit. The kernel steps through `walked`."""
        problem, program, sparse = self.problem, self.program, bool(self.band.diagonals)
        q, v = problem.q, problem.v
        shape = max(q.itemsize, v.itemsize), max(q.shape[-1], v.shape[-1])
        owned = problem.keys if role == "dkv" else problem.queries
        uses_tma = self.card.family == "sm_90" and not sparse and worth_describing(walked, owned)
        lean = uses_tma and program.scale > 0 and not (program.weighted or program.uses_block_map)
        first = tiles.choose(self.card, role, *shape, owned, sparse=sparse, lean=lean)
        key = program, self.card, role, shape, first
        chosen = _fitted.get(key, first)
        while True:
            plan = self._plan(role, chosen, uses_tma)
            try:
                return launch(plan, self._route(plan, walked))
            except OutOfResources:  # raised before the kernel starts
                if (smaller := chosen.smaller()) is None:
                    raise
                _fitted[key] = chosen = smaller

    def _route(self, plan: Plan, walked: Pair) -> Route:
        """Runs the pre-pass, if the mask is stored."""
        band = self.band
        sign = 1 if plan.owns_keys else -1  # query = key + age
        low, high = (band.youngest, band.oldest)[::sign]
        offsets = [unspecialised(sign * age) for age in band.diagonals]
        padding = [unspecialised(0)] * (-len(offsets) % 16)
        numbers = unspecialised(sign * low), unspecialised(sign * high), unspecialised(len(offsets))
        reach = Reach(*numbers, (*offsets, *padding))
        first, second = (describe(x, plan.step) if plan.uses_tma else None for x in walked)
        return (
            first,
            second,
            reach,
            self._block_map(plan, reach) if self.program.uses_block_map else None,
        )

    def _plan(self, role: Role, chosen: Tiles, uses_tma: bool) -> Plan:
        q, v, program = self.problem.q, self.problem.v, self.program
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        sparse = bool(self.band.diagonals)
        return Plan(
            program,
            owns_keys=role == "dkv",
            **chosen._asdict(),
            width=q.shape[-1],
            value_width=v.shape[-1],
            padded_width=tiles.padded(q.shape[-1]),
            padded_value_width=tiles.padded(v.shape[-1]),
            precision="tf32" if tf32 or q.itemsize == v.itemsize == 2 else "tf32x3",
            # Rounding maximum * log2(e) costs an ulp of the score, which float32 would notice.
            folds_scale=program.scale > 0 and q.itemsize == 2,
            has_full_blocks=not sparse and (self.band.has_full_blocks or program.uses_block_map),
            sparse=sparse,
            uses_tma=uses_tma,
        )

    def tabulate(self, buffers: tuple[Operand, ...] | None) -> None:
        call, batch = self.call, self._batch_along(self.program.table_axes)
        chunks = blocks_in(call.queries + call.keys, tabulate.CHUNK.value)
        grid = (math.prod(batch) * chunks,)
        self.run(tabulate.tabulate, grid, buffers, batch, chunks, call, self.program)

    def _new_table(self, table: Table) -> Operand:
        problem = self.problem
        q, queries, keys = problem.q, problem.queries, problem.keys
        if table.by_torch:
            ages = torch.arange(1 - keys, queries, dtype=torch.int32, device=q.device)
            return operand(at_ages(table.expr, ages, problem.sizes))
        return operand(q.new_empty(table.shape(self.batch, queries, keys), dtype=table.expr.dtype))

    def _batch_along(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        """The batch's shape, with 1 along every other axis."""
        numbered = enumerate(self.batch, QUERY_AXIS - len(self.batch))
        return tuple(n if axis in axes else 1 for axis, n in numbered)

    def _block_map(self, plan: Plan, reach: Reach) -> View:
        call, batch = self.call, self._batch_along(self.program.mask_axes)
        owned, walked = (call.keys, call.queries) if plan.owns_keys else (call.queries, call.keys)
        owners, blocks = blocks_in(owned, plan.own), blocks_in(walked, plan.step)
        table = self.problem.q.new_empty((*batch, owners, 2 + 2 * blocks), dtype=torch.int32)
        rows = math.prod(batch) * owners
        arguments = table, batch, owners, blocks, reach, call, plan
        self.run(blockmap.classify_blocks, (rows * blocks,), *arguments)
        self.run(blockmap.list_blocks, (rows,), table, blocks)
        return self.view(table)


def _needs_wide_offsets(tensor: Tensor) -> bool:
    """Whether an offset into `tensor`, or into its contiguous gradient, may pass 31 bits."""
    return max(tensor.untyped_storage().nbytes() // tensor.itemsize, tensor.numel()) >= 2**31
