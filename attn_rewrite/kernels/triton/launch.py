"""From a problem to kernel arguments. Whatever follows from shapes alone is worked out once.

Nothing here waits for the device, copies to it, or keeps a tensor, so CUDA graphs can capture it.
"""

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
from attn_rewrite.kernels.triton import masks, tabulate, tiles
from attn_rewrite.kernels.triton.arguments import Call, Operand, Plan, Reach, View, known
from attn_rewrite.kernels.triton.compiled import Launch
from attn_rewrite.kernels.triton.descriptors import describer, worth_describing
from attn_rewrite.kernels.triton.division import blocks_in
from attn_rewrite.kernels.triton.hazards import MiscompiledError
from attn_rewrite.kernels.triton.program import program_of
from attn_rewrite.kernels.triton.tiles import Role, Tiles
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.expr import QUERY_AXIS

_LONG = 1024

# The tiles to use in place of those of a plan that could not be launched
_replacements: dict[tuple[Plan, torch.device, torch.dtype, torch.dtype], Tiles] = {}


class RefittedError(Exception):
    """A kernel could not start, and has been given other tiles. Its pass must begin again."""


class Binder:
    """Makes tensors `View`s or `Operand`s, laid out as those that it was first given were."""

    def __init__(self, form: Any, *arguments: object) -> None:
        """`arguments` are for `form.of`."""
        self._form, self._arguments = form, arguments
        self._layouts: list[tuple[Any, ...]] | None = None

    def __call__(self, tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
        form = self._form
        if self._layouts is None:
            self._layouts = [() if x is None else form.of(x, *self._arguments)[1:] for x in tensors]
        pairs = zip(tensors, self._layouts, strict=True)
        return tuple([None if x is None else form(x, *layout) for x, layout in pairs])


class Context:
    """What the kernels of one pass share: the generated functions, and what those read."""

    def __init__(
        self,
        spec: Attention,
        wanted: tuple[int, ...] | None,
        shape: Sequence[int],
        sizes: Sequence[int],
        tensors: Sequence[Tensor],
        in_vectors: bool,
    ) -> None:
        """`shape` is that of the scores. `tensors` are all that the kernels will address."""
        *batch, queries, keys = shape
        self.batch, self.queries, self.keys = tuple(batch), queries, keys
        self.device, self.sizes = tensors[0].device, tuple(sizes)
        self.program = program_of(spec, wanted, any(map(_needs_wide_offsets, tensors)))
        mask = masks.mask_of(spec) if masks.is_mapped(spec) else spec  # as the pre-pass saw it
        self.band = band_of(mask, queries, keys, self.sizes)
        # Round lengths make edge blocks cheaper, which repays a compilation only if they are long.
        is_round = min(queries, keys) >= _LONG and math.gcd(queries, keys) % tiles.SMALLEST == 0
        lengths = (known(n, tiles.SMALLEST) if is_round else n for n in (queries, keys))
        self._extent: Any = self.batch, *lengths, math.prod(batch) * queries, self.sizes
        self._operands, self._tables = (Binder(Operand, in_vectors) for _ in range(2))
        self._fill = None if all(x.by_torch for x in self.program.tables) else self.tabulation()

    def call(self, operands: Sequence[Tensor]) -> Call:
        """With its tables filled."""
        wanted = self.program.tables
        tables = self._tables([*map(self._new_table, wanted)]) if wanted else ()
        call = Call(self._operands(operands) if operands else (), tables, *self._extent)
        if self._fill:
            self._fill(None, call)
        return call

    def tabulation(self) -> Launch:
        numbered = enumerate(self.batch, QUERY_AXIS - len(self.batch))
        batch = tuple(n if axis in self.program.table_axes else 1 for axis, n in numbered)
        chunks = blocks_in(self.queries + self.keys, tabulate.CHUNK.value)
        return Launch(tabulate.tabulate, (math.prod(batch) * chunks,), batch, chunks, self.program)

    def reach(self, owns_keys: bool) -> Reach:
        band, sign = self.band, 1 if owns_keys else -1  # query = key + age
        low, high = (band.youngest, band.oldest)[::sign]
        offsets = [sign * age for age in band.diagonals]
        return Reach(sign * low, sign * high, len(offsets), (*offsets, *[0] * (-len(offsets) % 16)))

    def _new_table(self, table: Table) -> Tensor:
        if table.by_torch:
            ages = torch.arange(1 - self.keys, self.queries, dtype=torch.int32, device=self.device)
            return at_ages(table.expr, ages, self.sizes)
        shape = table.shape(self.batch, self.queries, self.keys)
        return torch.empty(shape, dtype=table.expr.dtype, device=self.device)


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
        card, sparse = tiles.card_of(q.device), bool(context.band.diagonals)
        owned = packed_rows or (problem.keys if role == "dkv" else problem.queries)
        uses_tma = card.has_tma and not (sparse or packed_rows) and worth_describing(walked, owned)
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
            precision="tf32" if q.itemsize == v.itemsize == 2 or allows_tf32() else "tf32x3",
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
        self._views = Binder(View, context.batch)
        self._reach = context.reach(self.plan.owns_keys)
        self._describers = [describer(x, self.plan.step) for x in walked if uses_tma]

    def bind(self, kernel: Any, grid: tuple[int, ...], *fixed: object) -> "Walker":
        """`kernel` takes views, the block map, the other arguments of a call, and two descriptors.

        After those come the `fixed` ones, the reach and the plan.
        """
        self._launch = _planned(kernel, grid, self.plan, *fixed, self._reach)
        return self

    def follower(self, kernel: Any, grid: tuple[int, ...], *fixed: object) -> Launch:
        """Another kernel over the same blocks, with no descriptors."""
        return _planned(kernel, grid, replace(self.plan, uses_tma=False), *fixed)

    def __call__(
        self,
        problem: Problem,
        walked: tuple[Tensor, Tensor],
        matrices: Sequence[Tensor | None],
        *others: object,
    ) -> None:
        block_map = problem.operands[-1] if self.plan.program.uses_block_map else None
        descriptors = [f(x) for f, x in zip(self._describers, walked, strict=False)] or (None, None)
        try:
            self._launch(*self._views((*matrices, block_map)), *others, *descriptors)
        except (OutOfResources, MiscompiledError) as error:
            fits = isinstance(error, MiscompiledError)
            if (other := self.tiles.without_wgmma() if fits else self.tiles.smaller()) is None:
                raise
            _replacements[(self.plan, *self._setting)] = other
            raise RefittedError from error


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _planned(kernel: Any, grid: tuple[int, ...], plan: Plan, *fixed: object) -> Launch:
    options = {"num_warps": plan.warps, "num_stages": plan.stages, "maxnreg": plan.registers}
    return Launch(kernel, grid, *fixed, plan, **options)


def _needs_wide_offsets(tensor: Tensor) -> bool:
    """Whether an offset into `tensor`, or into its contiguous gradient, may pass 31 bits."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return max(last + 1, tensor.numel()) >= 2**31
