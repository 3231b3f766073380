"""Softmax, called by name or written out."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from attn_rewrite.graph.nodes import arguments, dtype, is_tensor, modes, name, reach, shape
from attn_rewrite.graph.views import EXPANDS


@dataclass(frozen=True)
class Softmax:
    scores: Node
    dim: int
    empty_rows_zero: bool = False
    unshifted: bool = False  # exp is taken without subtracting the maximum, so it can overflow


def softmax(node: Node) -> Softmax | None:
    found = _spelled(node)
    if found is None:
        return None
    # The spelling's steps must agree on whether gradients flow.
    steps = reach([node], lambda x: [] if x is found.scores else x.all_input_nodes[:1])
    return found if len({modes(x).grad for x in steps if x is not found.scores}) == 1 else None


def _spelled(node: Node) -> Softmax | None:
    op = name(node)
    if op in ("softmax", "special_softmax", "safe_softmax") and shape(node):
        return _by_name(node)
    if op == "exp" and isinstance(x := node.args[0], Node):
        if name(x) in ("log_softmax", "special_log_softmax") and shape(x):
            return _by_name(x)  # exp(log_softmax(s))
        if shifted := _minus(x, {"logsumexp"}):
            return Softmax(*_unshifted(*shifted))  # exp(s - logsumexp(s))
    if op in ("div", "true_divide", "divide") and not node.kwargs:
        return _normalised(*node.args[:2])  # e / sum(e)
    if op == "mul" and isinstance(x := node.args[1], Node) and name(x) == "reciprocal":
        return _normalised(node.args[0], x.args[0])  # e * (1 / sum(e))
    return None


def _by_name(node: Node) -> Softmax | None:
    scores, dim = node.args[0], arguments(node)["dim"] % len(shape(node))
    assert isinstance(scores, Node)
    if not dtype(scores).is_floating_point:
        return None
    if name(node) == "safe_softmax":
        return Softmax(scores, dim, empty_rows_zero=True)
    return Softmax(*_unshifted(scores, dim))


def _normalised(e: object, total: object) -> Softmax | None:
    if not isinstance(e, Node) or name(e) != "exp" or (dim := _reduces(total, e, {"sum"})) is None:
        return None
    shifted = e.args[0]
    assert isinstance(shifted, Node)
    scores, _ = _unshifted(shifted, dim)
    return Softmax(scores, dim, unshifted=scores is shifted)


def _unshifted(scores: Node, dim: int) -> tuple[Node, int]:
    """softmax(s - max(s)) = softmax(s), whether or not the maximum is detached."""
    shifted = _minus(scores, {"amax", "max"}, detached=True)
    return shifted if shifted and shifted[1] == dim else (scores, dim)


def _minus(
    node: Node, reductions: Collection[str], detached: bool = False
) -> tuple[Node, int] | None:
    """(s, dim), if `node` is s less a reduction of s along dim."""
    if name(node) not in ("sub", "subtract") or arguments(node)["alpha"] != 1:
        return None
    scores, shift = node.args[:2]
    assert isinstance(scores, Node)
    dim = _reduces(shift, scores, reductions, detached)
    return None if dim is None else (scores, dim)


def _reduces(node: Any, x: Node, reductions: Collection[str], detached: bool = False) -> int | None:
    """The dimension along which `node` reduces `x`, if it broadcasts back along that one."""

    def past(y: Any, *ops: str) -> Any:
        harmless = name(y) in ops or (detached and name(y) == "detach")
        return past(y.args[0], *ops) if harmless else y

    if not is_tensor(node):
        return None
    rank, restored = len(shape(x)), None
    node = past(node, *EXPANDS)
    if name(node) == "unsqueeze":
        node, restored = past(node.args[0]), arguments(node)["dim"] % rank
    if name(node) == "getitem" and node.args[1] == 0:
        node = node.args[0]
    if name(node) not in reductions or past(node.args[0]) is not x:
        return None
    args = arguments(node)
    dims = [args["dim"]] if isinstance(args.get("dim"), int) else args.get("dim") or []
    if len(dims) != 1 or not rank or not (detached or modes(node).grad == modes(x).grad):
        return None
    return dims[0] % rank if restored == (None if args["keepdim"] else dims[0] % rank) else None
