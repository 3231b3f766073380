"""The element of a pointwise op, a factory or a triangle, with eager's roundings."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from attn_rewrite.graph import nodes, pointwise
from attn_rewrite.graph.index import Index
from attn_rewrite.graph.match.lookups import LOOKUPS
from attn_rewrite.graph.match.lowerer import Lowerer
from attn_rewrite.graph.nodes import OpaqueError, arguments, dtype, is_tensor, name, shape, value
from attn_rewrite.graph.splice import attached, free_symbols
from attn_rewrite.graph.views import CONVERSIONS, FILLS
from attn_rewrite.internals import symbolics
from attn_rewrite.kernels.schedule.dropout import scale_on, threshold_on
from attn_rewrite.spec.algebra import SMALL, call, cast, const
from attn_rewrite.spec.dropout import dropout, thresholded
from attn_rewrite.spec.expr import Expr, widened


def element(lower: Lowerer, node: Node, index: Index) -> Expr:
    op = name(node)
    if op in pointwise.RULES:
        return _pointwise(lower, node, index)
    if op in _RULES:
        return _RULES[op](lower, node, index, arguments(node))
    raise OpaqueError("is not pointwise")


def scalar(lower: Lowerer, x: Any, as_type: torch.dtype) -> Expr:
    """A number, or a node that computes one."""
    number = value(x) if isinstance(x, Node) else x
    if isinstance(number, torch.SymInt):
        # Integer arguments are 32 bits wide. The comparison leaves a guard.
        if symbolics.has_hint(number) and -SMALL < number < SMALL:
            return lower.positions.number(nodes.size(number), as_type)
        number = None
    elif isinstance(number, torch.SymFloat | torch.SymBool):
        # A constant is worth a guard, unless it follows the lengths.
        lengths = free_symbols([lower.frame.queries, lower.frame.keys])
        follows = not symbolics.symbolic(number).free_symbols.isdisjoint(lengths)
        number = None if follows else symbolics.specialised(number)
    if number is None:
        one = partial(torch.ones, (), dtype=as_type, device=value(lower.output).device)
        return lower.load(
            attached(x, lower.output, as_type, lambda y: (one() * y).to(as_type), x), ()
        )
    if isinstance(number, complex):
        raise OpaqueError("takes a complex number")
    return const(number, as_type)


def converted(x: Expr, source: torch.dtype, target: torch.dtype) -> Expr:
    """`x.to(target)`. Weights are not rounded: a kernel does that as it multiplies them by V."""
    if source == target or (source.is_floating_point and target.itemsize > 2 and x.dtype == target):
        return x
    return cast(x, widened(target) if "weight" in x.ops else target)


def rounded_sum(total: Expr, as_type: torch.dtype) -> Expr:
    """Scores stay in float32, except that adding a large mask in half precision absorbs them."""
    if total.op not in ("add", "sub") or "weight" in total.ops or as_type == total.dtype:
        return total
    for scores, mask in (total.args, total.args[::-1])[: 1 + (total.op == "add")]:
        if mask.op == "where" and all(side.op == "const" for side in mask.args[1:]):
            return call("where", call("eq", mask, 0), scores, cast(total, as_type))
    return cast(total, as_type)


def _argument(lower: Lowerer, x: Any, index: Index, as_type: torch.dtype, exact: bool) -> Any:
    if x is None or isinstance(x, str):
        return x
    if isinstance(x, list | tuple):
        raise OpaqueError("is a reduction")
    # Arithmetic in half precision takes its scalars in float32.
    wide = widened(as_type) if as_type.is_floating_point and not exact else as_type
    if is_tensor(x):
        return converted(lower.operand(x, index), dtype(x), as_type if shape(x) else wide)
    return scalar(lower, x, wide)


def _pointwise(lower: Lowerer, node: Node, index: Index) -> Expr:
    op, args = name(node), arguments(node)
    if not is_tensor(node) or any(
        len(shape(x)) > len(index) for x in args.values() if is_tensor(x)
    ):
        raise OpaqueError("is not pointwise")
    rule, as_type, exact = pointwise.RULES[op], _computed_in(node), op not in pointwise.ARITHMETIC
    if as_type == torch.bool and op in pointwise.ON_BOOLEANS:
        rule, args = pointwise.ON_BOOLEANS[op], dict(list(args.items())[:2])
    types = {key: torch.bool if key in ("condition", "mask") else as_type for key in args}
    result = rule(*(_argument(lower, x, index, types[key], exact) for key, x in args.items()))
    if not (result.depends_on_scores and result.dtype.is_floating_point):
        return result if exact else cast(result, dtype(node))
    if op in ("add", "sub", "rsub", "subtract"):
        result = rounded_sum(result, as_type)
    return converted(lower.rounded(result, as_type), as_type, dtype(node))


def _computed_in(node: Node) -> torch.dtype:
    """The type that eager converts a pointwise op's arguments to."""

    def example(x: Any) -> Any:
        x = value(x) if isinstance(x, Node) else x
        return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(x), x)

    op = name(node)
    if op in pointwise.LOGIC:
        return torch.bool
    widens = op in pointwise.ARITHMETIC and nodes.changes_in_place(node)  # half += float
    if not (widens or op in pointwise.COMPARISONS):
        return dtype(node)
    first, *others = (example(x) for x in node.args[:2] if not isinstance(x, str))
    common = torch.result_type(first, others[0] if others else first)
    return torch.int32 if common == torch.bool and op in ("lt", "le", "gt", "ge") else common


def _conversion(lower: Lowerer, node: Node, index: Index, args: dict[str, Any]) -> Expr:
    x = converted(lower(args["self"], index), dtype(args["self"]), dtype(node))
    return call("detach", x) if name(node) == "detach" and lower.differentiates else x


def _fill(lower: Lowerer, node: Node, index: Index, args: dict[str, Any]) -> Expr:
    fill = FILLS[name(node)]
    return _argument(lower, args[fill] if isinstance(fill, str) else fill, index, dtype(node), True)


def _arange(lower: Lowerer, node: Node, index: Index, args: dict[str, Any]) -> Expr:
    bounds = args.get("start", 0), args.get("step", 1)
    if any(
        isinstance(value(x) if isinstance(x, Node) else x, float | torch.SymFloat) for x in bounds
    ):
        raise OpaqueError("counts in fractions")
    start, step = (scalar(lower, x, torch.int64) for x in bounds)
    position = cast(lower.positions.of(index[0]), torch.int64)
    return cast(call("add", call("mul", position, step), start), dtype(node))


def _row_and_column(lower: Lowerer, index: Index) -> list[Expr]:
    return [cast(lower.positions.of(digits), torch.int64) for digits in index[-2:]]


def _triangle(lower: Lowerer, node: Node, index: Index, args: dict[str, Any]) -> Expr:
    row, column = _row_and_column(lower, index)
    edge = call("add", row, scalar(lower, args["diagonal"], torch.int64))
    inside = call("le", column, edge) if name(node) == "tril" else call("le", edge, column)
    return call("where", inside, lower(args["self"], index), 0)


def _eye(lower: Lowerer, node: Node, index: Index, args: dict[str, Any]) -> Expr:
    return cast(call("eq", *_row_and_column(lower, index)), dtype(node))


def _nan_to_num(lower: Lowerer, node: Node, index: Index, args: dict[str, Any]) -> Expr:
    x = lower(args["self"], index)
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(dtype(node))
    result = call("where", call("ne", x, x), const(args["nan"] or 0, dtype(node)), x)
    for infinity, fill, default in (
        (math.inf, "posinf", limits.max),
        (-math.inf, "neginf", limits.min),
    ):
        if "weight" not in x.ops:  # a weight is never infinite
            replacement = const(default if args[fill] is None else args[fill], dtype(node))
            result = call("where", call("eq", x, infinity), replacement, result)
    return result


def _dropout(lower: Lowerer, node: Node, index: Index, args: dict[str, Any]) -> Expr:
    x, p = lower(node.all_input_nodes[0], index), args["p"]
    if not args["train"] or p == 0:
        return x
    if "seed" not in args or not x.depends_on_scores or p == 1:
        raise OpaqueError("is random")
    leading = tuple(digit for dimension in index[:-1] for digit in dimension)
    row, column = (cast(lower.positions.of(part), torch.int64) for part in (leading, index[-1]))
    one, seed = const(1, x.dtype), lower.load(args["seed"], ())
    if is_tensor(p):
        factor = thresholded(one, *_loaded_rate(lower, node, p, x.dtype), seed, row, column)
    else:
        factor = dropout(one, p, seed, row, column)
    lower.dropouts.append(factor)
    return call("mul", x, factor)


def _loaded_rate(lower: Lowerer, node: Node, p: Node, as_type: torch.dtype) -> tuple[Expr, Expr]:
    """A dropout's threshold and scale, which the graph computes from the tensor `p`."""
    device = value(node).device
    threshold = attached(node, node, "threshold", partial(threshold_on, device), p)
    scale = attached(node, node, ("scale", as_type), partial(scale_on, device, as_type), p)
    return lower.load(threshold, ()), lower.load(scale, ())


_RULES: dict[str, Callable[[Lowerer, Node, Index, dict[str, Any]], Expr]] = {
    **dict.fromkeys(CONVERSIONS, _conversion),
    **dict.fromkeys(FILLS, _fill),
    **LOOKUPS,
    **dict.fromkeys(("tril", "triu"), _triangle),
    "arange": _arange,
    "eye": _eye,
    "nan_to_num": _nan_to_num,
    "dropout": _dropout,
}
OPS = frozenset(pointwise.RULES | _RULES)
