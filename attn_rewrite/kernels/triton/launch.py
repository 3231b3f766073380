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

from attn_rewrite.kernels.ages import at_ages
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.triton import blockmap, tiles
from attn_rewrite.kernels.triton.arguments import Call, Operand, Plan, Reach, View, veiled
from attn_rewrite.kernels.triton.band import band_of
from attn_rewrite.kernels.triton.pointwise import INTERPRETED
from attn_rewrite.kernels.triton.program import program_of
from attn_rewrite.kernels.triton.tiles import Role, Tiles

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
        self.call = Call(self.batch, queries, keys, rows, operands, self._tables(), sizes)
        self.qkv = self.view(q), self.view(problem.k), self.view(problem.v)
        self.sink = None if problem.sink is None else self.view(problem.sink.unsqueeze(-1))

    @staticmethod
    def run(kernel: Any, grid: tuple[int, ...], *args: object, **options: int) -> None:
        if INTERPRETED:
            with warnings.catch_warnings():  # NumPy warns of every infinity
                warnings.simplefilter("ignore")
                kernel.run(*args, grid=grid, warmup=False)
        else:
            kernel.run(*args, grid=grid, warmup=False, **options)

    def view(self, tensor: Tensor) -> View:
        missing = len(self.batch) + 2 - tensor.ndim
        shape = (1,) * missing + tensor.shape[:-2]
        groups = tuple([whole // part for whole, part in zip(self.batch, shape, strict=True)])
        return View(tensor, (0,) * missing + tensor.stride(), groups)

    def fit(self, role: Role, launch: Callable[[Plan, dict[str, int]], None]) -> None:
        """Call `launch` with a plan and Triton's options, with smaller tiles until they fit."""
        problem = self.problem
        q, v = problem.q, problem.v
        shape = max(q.itemsize, v.itemsize), max(q.shape[-1], v.shape[-1])
        owned = problem.keys if role == "dkv" else problem.queries
        first = tiles.choose(self.card, role, *shape, owned, bool(self.band.diagonals))
        key = self.program, self.card, role, shape, first
        chosen = _fitted.get(key, first)
        while True:
            options = {"num_warps": chosen.warps, "num_stages": chosen.stages}
            try:
                with torch.cuda.device(q.device if q.is_cuda else -1):
                    return launch(self._plan(role, chosen), options)
            except OutOfResources:  # raised before the kernel starts
                if (smaller := chosen.smaller()) is None:
                    raise
                _fitted[key] = chosen = smaller

    def route(self, plan: Plan) -> tuple[Reach, View | None]:
        """What a kernel needs to plan its walk. Runs the pre-pass, if the mask is stored."""
        band = self.band
        sign = 1 if plan.owns_keys else -1  # query = key + age
        low, high = (band.youngest, band.oldest)[::sign]
        offsets = [veiled(sign * age) for age in band.diagonals]
        padding = [veiled(0)] * (-len(offsets) % 16)
        numbers = veiled(sign * low), veiled(sign * high), veiled(len(offsets))
        reach = Reach(*numbers, (*offsets, *padding))
        return reach, self._block_map(plan, reach) if self.program.listed else None

    def _plan(self, role: Role, chosen: Tiles) -> Plan:
        q, v, program = self.problem.q, self.problem.v, self.program
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        sparse = bool(self.band.diagonals)
        return Plan(
            program,
            owns_keys=role == "dkv",
            own=chosen.own,
            step=chosen.step,
            width=q.shape[-1],
            value_width=v.shape[-1],
            padded_width=tiles.padded(q.shape[-1]),
            padded_value_width=tiles.padded(v.shape[-1]),
            precision="tf32" if tf32 or q.itemsize == v.itemsize == 2 else "tf32x3",
            # Rounding maximum * log2(e) costs an ulp of the score, which float32 would notice.
            fused=program.scale > 0 and q.itemsize == 2,
            solid=not sparse and (self.band.solid or program.listed),
            sparse=sparse,
        )

    def _tables(self) -> tuple[Operand, ...]:
        if not self.program.tables:
            return ()
        problem = self.problem
        device = problem.q.device
        ages = torch.arange(1 - problem.keys, problem.queries, dtype=torch.int32, device=device)
        return tuple(operand(at_ages(x, ages, problem.sizes)) for x in self.program.tables)

    def _block_map(self, plan: Plan, reach: Reach) -> View:
        call, read = self.call, self.program.mask_axes
        batch = tuple(n if axis in read else 1 for axis, n in enumerate(self.batch, -len(self.batch)))
        owned, walked = (call.keys, call.queries) if plan.owns_keys else (call.queries, call.keys)
        owners, blocks = blocks_in(owned, plan.own), blocks_in(walked, plan.step)
        table = self.problem.q.new_empty((*batch, owners, 2 + 2 * blocks), dtype=torch.int32)
        rows = math.prod(batch) * owners
        self.run(blockmap.classify_blocks, (rows * blocks,), table, batch, owners, blocks, reach, call, plan)
        self.run(blockmap.list_blocks, (rows,), table, blocks)
        return self.view(table)


def _needs_wide_offsets(tensor: Tensor) -> bool:
    """Whether an offset into `tensor`, or into its contiguous gradient, may pass 31 bits."""
    return max(tensor.untyped_storage().nbytes() // tensor.itemsize, tensor.numel()) >= 2**31
