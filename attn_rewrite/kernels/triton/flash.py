"""The entry points: allocate the results and launch the kernels.

Each pass is an object that is built for one signature, and then only called. A problem with a
stored mask must come `with_block_map`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.kernels.problem import Gradients, Problem, Result, summed
from attn_rewrite.kernels.triton import blockmap, division, tiles
from attn_rewrite.kernels.triton.arguments import VECTOR, Operand, View, known
from attn_rewrite.kernels.triton.backward import key_gradients, query_gradients
from attn_rewrite.kernels.triton.compiled import Launch
from attn_rewrite.kernels.triton.division import blocks_in
from attn_rewrite.kernels.triton.forward import attend, combine
from attn_rewrite.kernels.triton.launch import Binder, Context, RefittedError, Walker, allows_tf32
from attn_rewrite.spec.attention import Attention

_MAX_PASSES = 1024
_passes: dict[tuple[object, ...], Callable[..., Any]] = {}


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output, and the row statistics that `backward` takes."""
    return _run(_Forward, *_signature(problem), problem)


def backward(
    problem: Problem, out: Tensor, statistics: Tensor, grad_out: Tensor, wanted: Sequence[int]
) -> Gradients:
    """`wanted` numbers the operands that need a gradient."""
    if grad_out.stride(-1) != 1:  # as that of a sum is: a copy costs less than narrow loads
        grad_out = grad_out.contiguous()
    facts, tensors = _signature(problem)
    saved = out, statistics, grad_out
    return _run(_Backward, (*facts, tuple(wanted)), (*tensors, *saved), problem, *saved, wanted)


def map_blocks(
    mask: Attention,
    operands: Sequence[Tensor],
    sizes: Sequence[int],
    shape: Sequence[int],
    block_map: Tensor,
) -> None:
    facts = mask, tuple(sizes), tuple(shape)
    _run(_Mapping, facts, (block_map, *operands), mask, operands, sizes, shape, block_map)


def _signature(problem: Problem) -> tuple[tuple[object, ...], tuple[Tensor, ...]]:
    q, v, sink = problem.q, problem.v, () if problem.sink is None else (problem.sink,)
    tf32 = 4 in (q.itemsize, v.itemsize) and allows_tf32()
    facts = problem.spec, tuple(problem.sizes), tuple(problem.layout), len(sink), tf32
    return facts, (q, problem.k, v, *sink, *problem.operands)


def _run(kind: type, facts: tuple[object, ...], tensors: Sequence[Tensor], *arguments: Any) -> Any:
    """Call the pass that was built for these `facts`, and for `tensors` but for their contents."""
    device = tensors[0].get_device()
    layouts = [(x.shape, x.stride(), x.dtype, x.data_ptr() % VECTOR) for x in tensors]
    key = (kind, device, facts, *layouts)
    with torch.cuda.device(device):
        while True:
            if (built := _passes.get(key)) is None:
                if len(_passes) >= _MAX_PASSES:  # decoding meets each length only for one step
                    _passes.clear()
                built = _passes[key] = kind(*arguments)
            try:
                return built(*arguments)
            except RefittedError:
                _passes.pop(key, None)


def _context(problem: Problem, wanted: tuple[int, ...] | None, *others: Tensor) -> Context:
    shape = (*problem.batch, problem.queries, problem.keys)
    tensors = (problem.q, problem.k, problem.v, *problem.operands, *others)
    return Context(problem.spec, wanted, shape, problem.sizes, tensors, problem.queries > tiles.FEW)


def _operands(problem: Problem, context: Context) -> Sequence[Tensor]:
    """Those that the spec reads."""
    return problem.operands[:-1] if context.program.uses_block_map else problem.operands


def _sink(problem: Problem) -> Tensor | None:
    return None if problem.sink is None else problem.sink.unsqueeze(-1)


class _Forward:
    def __init__(self, problem: Problem) -> None:
        self.context = context = _context(problem, None)
        sharing = division.forward_sharing(problem)
        packed_rows = sharing and sharing.members * problem.queries
        walked, card = (problem.k, problem.v), tiles.card_of(problem.q.device)
        self.attend = walker = Walker(context, problem, "forward", walked, packed_rows or None)
        plan = walker.plan
        programs = math.prod(sharing.groups if sharing else problem.batch) * walker.blocks
        splits = division.splits(problem, context.band, card, walker.tiles, programs)
        walker.bind(attend, (programs, splits), sharing)
        self.parts = (programs, splits, plan.own * (plan.padded_value_width + 2))
        self.combine = None
        if splits > 1:
            self.views = Binder(View, context.batch)
            self.combine = walker.follower(combine, (programs,), splits, sharing)

    def __call__(self, problem: Problem) -> tuple[Tensor, Tensor]:
        out, statistics = problem.new_output(), problem.new_statistics()
        call = self.context.call(_operands(problem, self.context))
        matrices = problem.q, problem.k, problem.v, _sink(problem), out
        parts = statistics.new_empty(self.parts) if self.combine else None
        self.attend(problem, matrices[1:3], matrices, statistics, parts, call)
        if self.combine:
            self.combine(*self.views(matrices), statistics, parts, call)
        return out, statistics


class _Backward:
    def __init__(
        self, problem: Problem, out: Tensor, _: Tensor, grad_out: Tensor, wanted: Sequence[int]
    ) -> None:
        self.context = context = _context(problem, tuple(wanted), out, grad_out)
        self.count = count = math.prod(problem.batch)
        self.sharing = sharing = division.backward_sharing(problem, tiles.card_of(context.device))
        # Rows of whole vectors, so that dK/dV reads them alike at every length
        self.pitch = known(blocks_in(problem.queries, tiles.SMALLEST) * tiles.SMALLEST, 4)
        dq = Walker(context, problem, "dq", (problem.k, problem.v))
        self.dq = dq.bind(query_gradients, (count * dq.blocks,), self.pitch)
        dkv = Walker(context, problem, "dkv", (problem.q, grad_out))
        programs = math.prod(sharing.groups) * dkv.blocks
        self.dkv = dkv.bind(key_gradients, (programs,), self.pitch, sharing)
        extent = context.batch, problem.queries, problem.keys
        self.shapes = [tuple(problem.operands[n].shape) for n in wanted]
        self.shapes += [table.shape(*extent) for table in context.program.summed_tables]
        self.buffers = Binder(Operand)
        self.drain = context.tabulation() if context.program.summed_tables else None

    def __call__(
        self,
        problem: Problem,
        out: Tensor,
        statistics: Tensor,
        grad_out: Tensor,
        wanted: Sequence[int],
    ) -> Gradients:
        q, k, v = problem.q, problem.k, problem.v
        call = self.context.call(_operands(problem, self.context))
        dq = problem.new_gradient("q")
        dsink = None if problem.sink is None else statistics.new_empty(q.shape[:-1])
        sums = [statistics.new_zeros(shape) for shape in self.shapes]
        buffers = self.buffers(sums)
        terms = statistics.new_empty((self.count, 4, self.pitch))
        # For each batch position: how far from the end the starved rows begin, and where they end.
        # Zeroing it also gives autograd's thread the CUDA context that encoding a descriptor needs.
        starved = q.new_zeros((self.count, 2), dtype=torch.int32)
        matrices = q, k, v, _sink(problem), out, grad_out, dq
        self.dq(problem, (k, v), matrices, statistics, dsink, buffers, terms, starved, call)
        if self.drain:
            self.drain(buffers, call)
        dk, dv = self._new_gradient(problem, "k"), self._new_gradient(problem, "v")
        self.dkv(problem, (q, grad_out), (q, k, v, grad_out, dk, dv), terms, starved, call)
        dk, dv = (d if d.shape == x.shape else summed(d, x) for d, x in ((dk, k), (dv, v)))
        return Gradients(dq, dk, dv, dsink, dict(zip(wanted, sums, strict=False)))

    def _new_gradient(self, problem: Problem, of: Result) -> Tensor:
        """One matrix for each group. In float32, if several are still to be summed."""
        like, groups = getattr(problem, of), self.sharing.groups
        if groups == like.shape[:-2]:
            return problem.new_gradient(of)
        return like.new_empty((*groups, *like.shape[-2:]), dtype=torch.float32)


class _Mapping:
    def __init__(
        self,
        mask: Attention,
        operands: Sequence[Tensor],
        sizes: Sequence[int],
        shape: Sequence[int],
        block_map: Tensor,
    ) -> None:
        self.context = context = Context(mask, None, shape, sizes, (block_map, *operands), False)
        batch, panel = context.batch, tiles.panel(mask)
        count, rows, columns = math.prod(batch), *(blocks_in(n, panel) for n in shape[-2:])
        fixed = context.reach(owns_keys=False), context.program, panel
        self.views = Binder(View, batch)
        self.classify = Launch(blockmap.classify_panels, (count * rows * columns,), *fixed)
        self.list = Launch(blockmap.list_panels, (count * (rows + columns),), batch, rows, columns)

    def __call__(self, mask: Attention, operands: Sequence[Tensor], *rest: Any) -> None:
        (block_map,) = self.views(rest[-1:])
        self.classify(block_map, self.context.call(operands))
        self.list(block_map)
