"""Running a site's original nodes, whole or for a few query rows.

A window of rows is pushed from the result back through the nodes, so only that part of each
intermediate exists. The rules are local to each op and owe nothing to the matcher, whose faults
this is here to catch.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Interpreter, Node
from torch.fx.node import map_arg

from attn_rewrite.graph import nodes, views
from attn_rewrite.graph.match.contraction import PRODUCTS, contraction
from attn_rewrite.graph.match.elements import CONVERSIONS, FILLS
from attn_rewrite.graph.match.lookups import LOOKUPS
from attn_rewrite.graph.match.pointwise import RULES
from attn_rewrite.graph.nodes import is_tensor, name
from attn_rewrite.graph.splice import concrete
from attn_rewrite.internals import operators, trees

_ALONG_A_DIMENSION = frozenset(
    {"softmax", "safe_softmax", "special_softmax", "log_softmax", "special_log_softmax"}
    | {"sum", "amax", "max", "logsumexp", "cat", "concat", "flip", "repeat_interleave"}
    | {"mean", "amin", "min", "any", "all", "cumsum", "cumprod", "topk", "sort", "slice_scatter"}
    | {"split", "split_with_sizes", "chunk"}
)
_ELEMENTWISE = RULES.keys() | CONVERSIONS | {"nan_to_num", "dropout", "getitem", "copy"}


class Window(NamedTuple):
    """A run along `dim`, or the same run in each of its equal `blocks`."""

    dim: int
    start: int
    length: int
    blocks: int = 1

    def of(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return [*map(self.of, x)]
        blocks = x.unflatten(self.dim, (self.blocks, -1))
        return blocks.narrow(self.dim + 1, self.start, self.length).flatten(self.dim, self.dim + 1)


class TooLargeError(Exception):
    """No rule narrows a node, and it is too large to compute whole."""


class Replay:
    """Dropout is left out. With `exact`, everything from the products on runs in float64."""

    def __init__(
        self,
        values: Mapping[Node, Any],
        symbols: Mapping[Any, int],
        limit: float = math.inf,
        exact: bool = False,
        edits: Mapping[Node, Callable[[Tensor, Window | None], Tensor]] | None = None,
    ) -> None:
        self.values, self.symbols, self.limit, self.exact = values, symbols, limit, exact
        self.edits = edits or {}
        self._done: dict[tuple[Node, Window | None], Any] = {}

    def __call__(self, node: Node, window: Window | None = None) -> Any:
        if window and window.blocks * window.length == self._shape(node)[window.dim]:
            window = None
        if node in self.values:
            return window.of(self.values[node]) if window else self.values[node]
        if (node, window) not in self._done:
            x = self._part(node, window) if window else self._whole(node)
            self._done[node, window] = self.edits[node](x, window) if node in self.edits else x
        return self._done[node, window]

    def _shape(self, node: Node) -> list[int]:
        fake = trees.tree_leaves(nodes.value(node))[0]  # max(dim) gives a pair
        return concrete(map(nodes.size, fake.shape), self.symbols)

    def _whole(self, node: Node) -> Any:
        if node.op == "get_attr":
            assert node.graph.owning_module is not None
            return Interpreter(node.graph.owning_module).fetch_attr(str(node.target))
        free = name(node) in views.EXPANDS or not is_tensor(node)
        if not free and math.prod(self._shape(node)) > self.limit:
            raise TooLargeError(nodes.described(node))
        return self._call(node, self)

    def _call(self, node: Node, argument: Callable[[Node], Any], /, **changes: Any) -> Any:
        op = name(node)
        if operators.schema(node.target) is None:
            return node.target(*map_arg(node.args, argument), **map_arg(node.kwargs, argument))  # type: ignore[operator]
        args = {
            k: changes[k] if k in changes else map_arg(x, argument)
            for k, x in nodes.arguments(node).items()
        }
        first = next(iter(args))
        if op == "dropout":
            return args[first]
        if nodes.changes_in_place(node) and op != "detach":
            args[first] = args[first].clone()
        if self.exact:
            args = _in_float64(node, args)
        modes = nodes.modes(node)
        with modes._replace(grad=modes.grad and torch.is_grad_enabled()).entered():
            return operators.call_by_name(node.target, args)

    def _part(self, node: Node, window: Window) -> Any:
        op, shape, dim = name(node), self._shape(node), window.dim
        part = [*shape[:dim], window.blocks * window.length, *shape[dim + 1 :]]
        x = node.all_input_nodes[0] if node.all_input_nodes else node
        args = nodes.arguments(node) if operators.schema(node.target) else {}

        def aligned(arg: Node, at: int = dim - len(shape)) -> Any:
            """`arg` narrowed along dimension `at`, from the end, unless it broadcasts there."""
            own = self._shape(arg) if is_tensor(arg) or op == "getitem" else []
            if len(own) < -at or own[at] == 1:
                return self(arg)
            return self(arg, window._replace(dim=len(own) + at))

        if op in views.RESHAPES:
            if found := _before_reshape(window, shape, self._shape(x)):
                covering, offset = found
                flat = self(x, covering).reshape(math.prod(shape[:dim]) * window.blocks, -1)
                return flat.narrow(1, offset, math.prod(part[dim:]) // window.blocks).reshape(part)
        elif op in views.EXPANDS:
            return aligned(x).expand(part)
        elif op in views.PERMUTATIONS:
            return self._call(
                node, lambda x: self(x, window._replace(dim=views.permutation(node)[dim]))
            )
        elif op in FILLS and op != "copy":  # every row is alike
            fill = FILLS[op]
            fill = map_arg(args[fill], self) if isinstance(fill, str) else fill
            return torch.ones(part, dtype=nodes.dtype(node), device=nodes.value(node).device).fill_(
                fill
            )
        elif op in ("empty", "new_empty"):
            return torch.empty(part, dtype=nodes.dtype(node), device=nodes.value(node).device)
        elif op in ("tril", "triu") and window.blocks == 1:
            shift = {len(shape) - 2: window.start, len(shape) - 1: -window.start}.get(dim, 0)
            return self._call(node, aligned, diagonal=map_arg(args["diagonal"], self) + shift)
        elif op in ("slice", "narrow", "select"):
            along = args["dim"] % len(self._shape(x))
            if op == "select" or along != dim:
                behind = window._replace(dim=dim + (op == "select" and along <= dim))
                return self._call(node, lambda arg: self(arg, behind if arg is x else None))
            if args.get("step", 1) == 1 and window.blocks == 1:
                start = slice(map_arg(args["start"], self), None).indices(self._shape(x)[dim])[0]
                return self(x, window._replace(start=window.start + start))
        elif op in ("pad", "constant_pad_nd", "linear"):
            if dim < len(shape) - len(args.get("pad", "..")) // 2:
                return self._call(node, lambda arg: aligned(arg) if arg is x else self(arg))
            if op != "linear" and window.blocks == 1 and args.get("mode", "constant") == "constant":
                return self._padded(node, window)
        elif op == "cdist" and dim == len(shape) - 2:
            return self._call(node, self, x1=aligned(args["x1"]))
        elif op == "matmul" and len(self._shape(args["other"])) == 1:
            return self._call(node, self, self=self(x, window))
        elif op == "repeat":
            if map_arg(args["repeats"], self)[dim] == 1:
                return self._call(node, aligned)
        elif op in _ALONG_A_DIMENSION and (args.get("dim") is not None or "dims" in args):
            along = trees.tree_leaves(args.get("dim", args.get("dims")))
            rank = len(self._shape(x))
            kept = [d for d in range(rank) if d not in [a % rank for a in along]]
            if rank != len(shape):
                return self._call(node, lambda arg: aligned(arg, kept[dim] - rank))
            if dim in kept:
                return self._call(node, aligned)
            if op == "slice_scatter" and window.blocks == 1 and args["step"] == 1:
                return self._overlaid(node, window)
        elif op in _ELEMENTWISE or operators.is_pointwise(node.target):
            return self._call(node, aligned)
        elif op in PRODUCTS and (product := contraction(node)):
            label = product.labels[dim]
            factors = [
                aligned(f.node, f.labels.index(label) - len(f.labels))
                if label in f.labels
                else self(f.node)
                for f in (product.left, product.right)
            ]
            keys = list(args)[op == "baddbmm" :][:2]
            changes = (
                {"tensors": factors} if op == "einsum" else dict(zip(keys, factors, strict=True))
            )
            return self._call(node, aligned, **changes)
        elif op in LOOKUPS and (found := self._lookup(node, window, aligned)) is not None:
            return found
        return window.of(self(node))

    def _padded(self, node: Node, window: Window) -> Tensor:
        args, at = nodes.arguments(node), 2 * (len(self._shape(node)) - 1 - window.dim)
        amounts, size = list(map_arg(args["pad"], self)), self._shape(args["self"])[window.dim]
        first = window.start - amounts[at]  # in the input, which may lie before its start
        start = min(max(first, 0), size - 1)
        stop = max(min(first + window.length, size), start + 1)
        amounts[at : at + 2] = start - first, first + window.length - stop
        part = self(args["self"], Window(window.dim, start, stop - start))
        wide = torch.constant_pad_nd(
            part, [max(n, 0) for n in amounts], map_arg(args["value"], self) or 0
        )
        return torch.constant_pad_nd(wide, [min(n, 0) for n in amounts])

    def _overlaid(self, node: Node, window: Window) -> Tensor:
        args, dim = nodes.arguments(node), window.dim
        first = slice(map_arg(args["start"], self), None).indices(self._shape(node)[dim])[0]
        start = max(first, window.start)
        stop = min(first + self._shape(args["src"])[dim], window.start + window.length)
        under = self(args["self"], window).contiguous()
        if start >= stop:
            return under
        over = self(args["src"], Window(dim, start - first, stop - start))
        return under.slice_scatter(over, dim, start - window.start, stop - window.start)

    def _lookup(self, node: Node, window: Window, aligned: Callable[..., Any]) -> Any:
        op, args, rank = name(node), nodes.arguments(node), len(self._shape(node))
        table = node.all_input_nodes[0]
        if op == "embedding" and window.dim < rank - 1:
            return self._call(node, self, indices=aligned(args["indices"], window.dim - rank + 1))
        if op == "gather":
            whole_table = window.dim == args["dim"] % rank
            return self._call(
                node, lambda x: self(x, None if x is table and whole_table else window)
            )
        if op == "index_select" and window.dim == args["dim"] % rank:
            return self._call(node, self, index=aligned(args["index"], -1))
        if op == "index":
            dims = [dim for dim, x in enumerate(args["indices"]) if x is not None]
            stop = rank - (len(self._shape(table)) - 1 - dims[-1])
            if dims[-1] - dims[0] < len(dims) and dims[0] <= window.dim < stop:
                indices = map_arg(args["indices"], lambda x: aligned(x, window.dim - stop))
                return self._call(node, self, indices=indices)
        return None


def _before_reshape(window: Window, new: list[int], old: list[int]) -> tuple[Window, int] | None:
    """The window of the input that covers this one, and where this one starts within it."""
    outer, inner = math.prod(new[: window.dim]) * window.blocks, math.prod(new[window.dim + 1 :])
    for dim, size in enumerate(old):
        blocks, ragged = divmod(outer, math.prod(old[:dim]))
        if 0 < blocks < size and not ragged and size % blocks == 0:
            step = math.prod(old[dim + 1 :])
            start, offset = divmod(window.start * inner, step)
            return Window(dim, start, -(-(offset + window.length * inner) // step), blocks), offset
    return None


def _in_float64(node: Node, args: dict[str, Any]) -> dict[str, Any]:
    """Products start float64, and whatever takes one in stays there.

    So does a learned table, whose gradient is a long sum.
    """
    tensors = [x for x in trees.tree_leaves(args) if isinstance(x, Tensor)]
    is_product = name(node) in PRODUCTS or name(node) in ("cdist", "exp", "softmax")
    is_learned = name(node) in LOOKUPS and tensors[0].requires_grad
    if not (is_product or is_learned or any(x.dtype == torch.float64 for x in tensors)):
        return args

    def wide(x: Any) -> Any:
        if isinstance(x, Tensor) and x.is_floating_point():
            return x.to(
                nodes.dtype(node) if is_product and x.dtype != torch.float64 else x.dtype
            ).double()
        return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x

    return trees.tree_map(wide, args)
