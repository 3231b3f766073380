"""What every kernel takes for granted about a problem's values, checked once, outside them all.

Kernels skip hidden pairs, so they could not make these checks themselves. A GPU is never waited
for: there a check that fails is a device-side assertion, as eager's own is for an index.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from attn_rewrite.internals import operators
from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.schedule.evaluate import Evaluator
from attn_rewrite.kernels.storage import chunks, distinct
from attn_rewrite.spec.expr import AGE, KEY_AXIS, QUERY_AXIS, Expr, axis, size, walk, widened
from attn_rewrite.spec.intervals import Interval, interval
from attn_rewrite.spec.visibility import SCORE_LIMIT

CHUNK = 2**17  # values evaluated at once on a CPU, and a 32nd of those on a GPU
Extents = tuple[int, ...]  # of the batch, query and key axes


class OutOfBoundsError(IndexError):
    pass


def check_bounds(problem: Problem) -> None:
    """Raise, as eager does, if any pair would read outside a table."""
    for load, dim in problem.spec.lookups:
        length = problem.operands[load.number].shape[dim]
        message = f"attention looks up an index that is out of bounds for a table of size {length}"
        inside = _stays(load.args[dim], Interval(0, length - 1), problem)
        if isinstance(inside, Tensor):
            operators.assert_async(inside, message)
        elif not inside:
            raise OutOfBoundsError(message)


def wary_if_lifted(problem: Problem, wait: bool = False) -> Problem:
    """`problem`, made wary if a term or a scaled product could lift a key over a finite mask."""
    lifts = problem.spec.lifts
    for term, times_product in lifts:
        is_low = _scaled_products_are_low if times_product else _term_is_low
        low = is_low(term, SCORE_LIMIT / len(lifts), problem)
        if isinstance(low, Tensor) and not wait:
            what = "a scaled query-key product" if times_product else "a term added to the scores"
            operators.assert_async(low, f"in attention, {what} has grown beyond 1e8")
        elif not low:
            return replace(problem, spec=replace(problem.spec, wary=True))
    return problem


def _term_is_low(term: Expr, limit: float, problem: Problem) -> bool | Tensor:
    """Whether `term` is at most `limit`. On a GPU, one that a flag can raise so far never is."""
    meant_to = not problem.q.is_cpu and limit < _highest_with_flags(term) < math.inf
    return not meant_to and _stays(term, Interval(high=limit), problem)


def _scaled_products_are_low(gain: Expr, limit: float, problem: Problem) -> bool | Tensor:
    """Whether `gain` times any product of a query and a key is at most `limit`."""
    device, allowed = problem.q.device, problem.spec.largest_product
    extents = *problem.q.shape[:-1], problem.keys
    values = _values(gain, extents, Evaluator({}, device, problem.sizes, problem.operands))
    highest = torch.stack([part.nan_to_num(0).max() for part in values]).max()
    if device.type == "cpu" and highest.item() * allowed <= limit:
        return True  # by the contract, without a pass over the queries and keys
    product = _longest_row(problem.q) * _longest_row(problem.k)  # |q . k| <= |q| |k|
    low = highest * product.clamp(max=allowed) <= limit
    return bool(low) if device.type == "cpu" else low


def _longest_row(x: Tensor) -> Tensor:
    """The largest norm of a row. One with a NaN or an infinity has no finite product to bound."""
    norms = torch.linalg.vector_norm(x, dim=-1, dtype=widened(x.dtype))
    return norms.nan_to_num(0, 0).max() if norms.numel() else norms.new_zeros(())


def _stays(x: Expr, limits: Interval, problem: Problem) -> bool | Tensor:
    """Whether `x` is within `limits` at every pair. A tensor, if only a GPU could tell."""
    extents, sizes = (*problem.q.shape[:-1], problem.keys), tuple(problem.sizes)
    if (verdict := _stays_by_shape(x, limits, extents, sizes)) is not None:
        return verdict
    device, operands = problem.q.device, problem.operands
    if device.type == "cpu":
        stored = {load: _span(operands[load.number]) for load in _outermost_loads(x)}
        if interval(x, _leaves(extents, sizes) | stored).within(limits):
            return True
    values = _values(x, extents, Evaluator({}, device, sizes, operands))
    inside = ~torch.stack([_strays(part, limits) for part in values]).any()
    return bool(inside) if device.type == "cpu" else inside


@lru_cache(1024)
def _stays_by_shape(x: Expr, limits: Interval, extents: Extents, sizes: Extents) -> bool | None:
    """None where it depends on what the operands hold."""
    if interval(x, _leaves(extents, sizes)).within(limits):
        return True
    if "load" in x.ops:
        return None
    values = _values(x, extents, Evaluator({}, torch.device("cpu"), sizes))
    return not any(_strays(part, limits) for part in values)


@lru_cache(1024)
def _highest_with_flags(term: Expr) -> float:
    """The most that `term` can be if every operand holds only zeros and ones."""
    return interval(term, {x: Interval(0, 1) for x in walk(term) if x.op == "load"}).high


@lru_cache(1024)
def _outermost_loads(x: Expr) -> list[Expr]:
    return [part for part in walk(x, into=lambda part: part.op != "load") if part.op == "load"]


@lru_cache(1024)
def _leaves(extents: Extents, sizes: Extents) -> dict[Expr, Interval]:
    known = {axis(n): Interval(0, extent - 1) for n, extent in enumerate(extents, -len(extents))}
    known[AGE] = Interval(1 - extents[KEY_AXIS], extents[QUERY_AXIS] - 1)
    return known | {size(n): Interval(x, x) for n, x in enumerate(sizes)}


def _span(operand: Tensor) -> Interval:
    low, high = map(Tensor.item, distinct(operand).aminmax())
    return Interval() if math.isnan(high) else Interval(low, high)


def _strays(values: Tensor, limits: Interval) -> Tensor:
    return ((values < limits.low) | (values > limits.high)).any()


def _values(x: Expr, extents: Extents, evaluator: Evaluator) -> Iterator[Tensor]:
    """Every value of `x`, in chunks. One that depends on age takes O(length)."""
    device, sizes, operands = evaluator.device, evaluator.sizes, evaluator.operands
    chunk = CHUNK if device.type == "cpu" else 32 * CHUNK
    leaves = [y for y in walk(x, into=lambda y: y.op != "load") if y.op in ("load", "axis", "age")]
    if len(leaves) == 1 and leaves[0].op == "load" and _reads_whole(load := leaves[0]):
        for part in chunks(distinct(operands[load.number]), chunk):
            yield Evaluator({load: part.to(load.dtype)}, device, sizes)(x)
        return

    def along(n: int, start: int, stop: int) -> Tensor:
        run = torch.arange(start, stop, dtype=torch.int32, device=device)
        return run.view(-1, *[1] * (-1 - n))

    known = {axis(n): along(n, 0, extents[n]) for n in x.axes - {QUERY_AXIS}}
    queries = extents[QUERY_AXIS] if QUERY_AXIS in x.axes else 1
    if x.shift_invariant:
        known[AGE], queries = along(KEY_AXIS, 1 - extents[KEY_AXIS], queries), 1
    rows = max(1, chunk // math.prod(extents[n] for n in x.axes - {QUERY_AXIS}))
    for start in range(0, queries, rows):
        known[axis(QUERY_AXIS)] = along(QUERY_AXIS, start, min(start + rows, queries))
        yield Evaluator(known, device, sizes, operands)(x)


def _reads_whole(load: Expr) -> bool:
    return all(x.op == "axis" for x in load.args) and len(load.axes) == len(load.args)
