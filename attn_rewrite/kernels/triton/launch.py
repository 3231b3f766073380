"""From a problem to kernel arguments."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.schedule.ages import at_ages
from attn_rewrite.kernels.schedule.band import band_of
from attn_rewrite.kernels.schedule.tables import Table
from attn_rewrite.kernels.triton import division, masks, tabulate, tiles
from attn_rewrite.kernels.triton.arguments import SEAL, Call, Operand, Plan, Reach, View, known
from attn_rewrite.kernels.triton.descriptors import described, worth_describing
from attn_rewrite.kernels.triton.division import blocks_in
from attn_rewrite.kernels.triton.hazards import MiscompiledError
from attn_rewrite.kernels.triton.program import program_of
from attn_rewrite.kernels.triton.script import RewriteError, Script
from attn_rewrite.kernels.triton.tiles import Role, Tiles
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.expr import QUERY_AXIS

_LONG = 1024
_MOST_REPLACEMENTS = 1024

# The tiles to use in place of those of a plan that could not be launched
_replacements: dict[tuple[Plan, torch.device, torch.dtype, torch.dtype], Tiles] = {}


def blank(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


class Context:
    """What the kernels of one script share: the generated functions, and what those read."""

    def __init__(
        self,
        script: Script,
        spec: Attention,
        wanted: tuple[int, ...] | None,
        shape: Sequence[int],
        sizes: Sequence[int],
        operands: Sequence[Tensor],
        others: Sequence[Tensor],
        in_vectors: bool,
        cohort: int = 1,
    ) -> None:
        """`shape` is that of the scores. The kernels address `others` besides the operands."""
        *batch, queries, keys = shape
        self.script, self.card, self.sizes = script, tiles.card_of(script.device), tuple(sizes)
        self.batch, self.lengths = tuple(batch), (queries, keys)
        self.program = program_of(spec, wanted, any(map(_needs_wide_offsets, (*operands, *others))))
        mask = masks.mask_of(spec) if masks.is_mapped(spec) else spec  # as the pre-pass saw it
        self.band = band_of(mask, queries, keys, self.sizes)
        # Round lengths make edge blocks cheaper, which repays a compilation only if they are long.
        is_round = min(queries, keys) >= _LONG and math.gcd(queries, keys) % tiles.SMALLEST == 0
        lengths = (known(n, tiles.SMALLEST) if is_round else n for n in self.lengths)
        tables = map(self._new_table, self.program.tables)
        read = (tuple(Operand.of(x, in_vectors) for x in xs) for xs in (operands, tables))
        self.call = Call._make(
            (*read, self.batch, *lengths, math.prod(batch) * queries, self.sizes, cohort, SEAL)
        )
        if not all(x.by_torch for x in self.program.tables):
            self.tabulate(None)

    @classmethod
    def of(
        cls, script: Script, p: Problem, wanted: tuple[int, ...] | None, *others: Tensor
    ) -> "Context":
        operands = p.operands[:-1] if masks.is_mapped(p.spec) else p.operands
        shape, others = (*p.batch, p.queries, p.keys), (p.q, p.k, p.v, *others)
        settings = p.queries > tiles.FEW, division.cohort(p)
        return cls(script, p.spec, wanted, shape, p.sizes, operands, others, *settings)

    def views(self, *tensors: Tensor | None) -> tuple[View | None, ...]:
        return tuple(None if x is None else View.of(x, self.batch) for x in tensors)

    def tabulate(self, buffers: tuple[Operand, ...] | None) -> None:
        """Fill the tables, or given `buffers`, drain their gradients into the operands'."""
        numbered = enumerate(self.batch, QUERY_AXIS - len(self.batch))
        batch = tuple(n if axis in self.program.table_axes else 1 for axis, n in numbered)
        chunks = blocks_in(sum(self.lengths), tabulate.CHUNK.value)
        arguments = buffers, self.call, batch, chunks, self.program
        self.script.launch(tabulate.tabulate, (math.prod(batch) * chunks,), *arguments)

    def reach(self, owns_keys: bool) -> Reach:
        band, sign = self.band, 1 if owns_keys else -1  # query = key + age
        low, high = (band.youngest, band.oldest)[::sign]
        offsets = [sign * age for age in band.diagonals]
        return Reach(sign * low, sign * high, len(offsets), (*offsets, *[0] * (-len(offsets) % 16)))

    def _new_table(self, table: Table) -> Tensor:
        like = blank(*table.shape(self.batch, *self.lengths), dtype=table.expr.dtype)
        if not table.by_torch:
            return self.script.empty(like)
        (queries, keys), device, sizes = self.lengths, self.script.device, self.sizes

        def make() -> Tensor:
            ages = torch.arange(1 - keys, queries, dtype=torch.int32, device=device)
            return at_ages(table.expr, ages, sizes).contiguous()

        return self.script.made(make, like)


class Walker:
    """One of the kernels that own a block of one axis and walk the other, with its tiles."""

    def __init__(
        self,
        context: Context,
        problem: Problem,
        role: Role,
        walked: tuple[Tensor, Tensor],
        packed_rows: int | None = None,
    ) -> None:
        """The kernel steps through matrices laid out as `walked` are."""
        q, v, program = problem.q, problem.v, context.program
        card, sparse = context.card, bool(context.band.diagonals)
        owned = packed_rows or (problem.keys if role == "dkv" else problem.queries)
        uses_tma = card.has_tma and not (sparse or packed_rows) and owned > tiles.FEW
        uses_tma = uses_tma and worth_describing(walked, division.pairs(problem, context.band))
        self.tiles = tiles.choose(card, role, problem, owned, sparse=sparse, uses_tma=uses_tma)
        self.plan = Plan(
            program,
            owns_keys=role == "dkv",
            **self.tiles._asdict(),
            width=q.shape[-1],
            value_width=v.shape[-1],
            padded_width=tiles.padded(q.shape[-1]),
            padded_value_width=tiles.padded(v.shape[-1]),
            panel=tiles.panel(problem.spec),
            precision="tf32" if q.itemsize == v.itemsize == 2 or allows_tf32() else card.precision,
            # Rounding maximum * log2(e) costs an ulp of the score, which float32 would notice.
            folds_scale=program.scale > 0 and q.itemsize == 2,
            has_full_blocks=not sparse and (context.band.has_full_blocks or program.uses_block_map),
            sparse=sparse,
            packed=packed_rows is not None,
            uses_tma=uses_tma,
        )
        self._setting = q.device, q.dtype, v.dtype
        while other := _replacements.get((self.plan, *self._setting)):
            self.tiles, self.plan = other, replace(self.plan, **other._asdict())
        self.blocks = blocks_in(owned, self.plan.own)
        self._context, self._walked = context, walked
        self._block_map = problem.operands[-1] if program.uses_block_map else None

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        views: Sequence[View | None],
        before: Sequence[object],
        after: Sequence[object],
    ) -> None:
        """`kernel` takes views, the block map, `before`, the call, two descriptors, `after`, the
        reach and the plan."""
        context, plan = self._context, self.plan
        descriptors = [described(x, plan.step) if plan.uses_tma else None for x in self._walked]
        first = *views, *context.views(self._block_map), *before, context.call, *descriptors
        try:
            if context.card.family == "sm_90" and self.tiles.faults_on_hopper:
                raise MiscompiledError(f"tiles of {self.tiles} are miscompiled")
            self._launch(kernel, grid, *first, *after, context.reach(plan.owns_keys), plan)
        except (OutOfResources, MiscompiledError) as error:
            fits = isinstance(error, MiscompiledError)
            if (other := self.tiles.without_wgmma() if fits else self.tiles.smaller()) is None:
                raise
            if len(_replacements) >= _MOST_REPLACEMENTS:  # each is found again when it is needed
                _replacements.clear()
            _replacements[(plan, *self._setting)] = other
            raise RewriteError from error

    def follow(self, kernel: Any, grid: tuple[int, ...], *arguments: object) -> None:
        """Launch another kernel over the same blocks, with no descriptors."""
        self._launch(kernel, grid, *arguments, replace(self.plan, uses_tma=False))

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object) -> None:
        plan = self.plan
        options = {"num_warps": plan.warps, "num_stages": plan.stages, "maxnreg": plan.registers}
        self._context.script.launch(kernel, grid, *arguments, **options)


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _needs_wide_offsets(tensor: Tensor) -> bool:
    """Whether an offset into `tensor`, or into its contiguous gradient, may pass 31 bits."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return max(last + 1, tensor.numel()) >= 2**31
