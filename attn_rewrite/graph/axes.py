"""The table of axis rules: how the dimensions of an op's operands line up with its result's.

For `scores.softmax(-1)` on [b, i, j], the operand's labels are (0, 1, 2) and `whole` is (2,). So a
few rows of the result need only those rows of the scores, each in full. Regions, verification and
the matcher all read this table, and `kernels.chunked.narrowing` runs each kind of rule.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attn_rewrite.graph import nodes, pointwise, views
from attn_rewrite.graph.nodes import Size, name
from attn_rewrite.internals import operators, trees
from attn_rewrite.kernels.chunked.program import Labels, Step
from attn_rewrite.shapes import products
from attn_rewrite.spec.expr import dtype_name

Args = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    """The fields are those of `kernels.chunked.program.Step`."""

    kind: str
    args: Args
    labels: Sequence[Labels]  # for each tensor in `args`
    whole: Sequence[int] = ()
    combine: str | None = None
    item: int | None = None
    op: Any = field(default=None, compare=False)

    @property
    def operands(self) -> list[Node]:
        return tensors_in(self.args)

    def step(self, shape: Sequence[Any], dtype: torch.dtype, args: Args) -> Step:
        """The step that follows this rule. `args` are the rule's, with no node left in them."""
        op = str(self.op).removeprefix("aten.") if self.op else ""
        labels, whole = [list(own) for own in self.labels], list(self.whole)
        return Step(
            self.kind,
            shape,
            dtype_name(dtype),
            op,
            args,
            (),
            labels,
            whole,
            self.combine,
            self.item,
        )


def tensors_in(args: Any) -> list[Node]:
    return [x for x in trees.tree_leaves(args) if isinstance(x, Node) and fake_of(x) is not None]


def fake_of(node: Node) -> Tensor | None:
    """Its tensor, or the largest of several."""
    found = [x for x in trees.tree_leaves(nodes.value(node)) if isinstance(x, Tensor)]
    return max(found, key=lambda x: math.prod(nodes.example_sizes(x.shape)), default=None)


def shape_of(node: Node) -> tuple[Size, ...]:
    return tuple(map(nodes.size, getattr(fake_of(node), "shape", ())))


def rule_of(node: Node) -> Rule | None:
    """None for an op that is random, opaque or unknown."""
    op = name(node)
    if not op or fake_of(node) is None:
        return None
    if op == "getitem":
        return _item(node)
    target = operators.out_of_place(node.target)
    if operators.schema(node.target) is None or (target is None and op not in _BY_NAME):
        return None
    args = nodes.arguments(node)
    if op in _BY_NAME and (rule := _BY_NAME[op](node, args)):
        return None if rule.kind == "map" and target is None else replace(rule, op=target)
    is_pointwise = op in _POINTWISE or (target and operators.is_pointwise(target))
    if not (is_pointwise and target and nodes.is_tensor(node)):
        return None
    labels = [_broadcast(x, node) for x in tensors_in(args)]
    return Rule("map", args, labels, op=target)


def einsum_of(node: Node) -> tuple[list[tuple[Node, products.Labels]], products.Labels] | None:
    """The labels of each factor and of the result, if `node` is a product."""
    op = name(node)
    if op not in products.PRODUCTS:
        return None
    args = nodes.arguments(node)
    if op == "einsum":
        equation, factors = args["equation"], args["tensors"]
    else:
        factors = list(args.values())[products.PRODUCTS[op].first_factor :][:2]
        equation = products.equation_of(op, *(len(shape_of(x)) for x in factors))
    labels, result = products.parse_einsum(equation, tuple(len(shape_of(x)) for x in factors))
    return list(zip(factors, labels, strict=True)), result


def _broadcast(x: Node, result: Node) -> Labels:
    own, rank = shape_of(x), len(shape_of(result))
    return [None if size == 1 else d for d, size in enumerate(own, rank - len(own))]


def _same(x: Node) -> Labels:
    return [None if size == 1 else d for d, size in enumerate(shape_of(x))]


def _dims(args: Args, rank: int) -> list[int]:
    """No dimension stands for all of them."""
    given = [d for d in trees.tree_leaves(args.get("dim", args.get("dims"))) if d is not None]
    return [d % rank for d in given] or list(range(rank))


def _item(node: Node) -> Rule | None:
    parent, item = node.args
    rule = rule_of(parent) if isinstance(parent, Node) else None
    if rule is None or not isinstance(parent, Node) or not isinstance(item, int):
        return None
    if name(parent) in ("max", "min") and item == 0:
        return replace(rule, item=0, combine=f"first {name(parent)}")
    return Rule("map", {"self": parent}, [_same(parent)], rule.whole, item=item)


def _reshape(node: Node, args: Args) -> Rule | None:
    same_type = nodes.dtype(node) == nodes.dtype(args["self"])
    plain = same_type and not nodes.changes_in_place(node)
    return Rule("reshape", {"self": args["self"]}, []) if plain else None


def _permutation(node: Node, args: Args) -> Rule | None:
    if nodes.changes_in_place(node):
        return None
    order = list(views.permutation(node))
    return Rule("map", args, [[*map(order.index, range(len(order)))]])


def _repeated(node: Node, args: Args) -> Rule:
    """A conversion, an expansion or a fill."""
    fill = views.FILLS.get(name(node), "self" if "empty" not in name(node) else 0)
    value = args[fill] if isinstance(fill, str) else fill
    return Rule("broadcast", {"value": value}, [_broadcast(x, node) for x in tensors_in(value)])


def _along(node: Node, args: Args) -> Rule | None:
    """Tensors of one rank, which interact only along the given dimensions."""
    shape, tensors = shape_of(node), tensors_in(args)
    dims = _dims(args, len(shape)) if shape else []
    others = [d for d in range(len(shape)) if d not in dims]
    lone = () if nodes.name(node).startswith("scatter") else (1,)  # its index covers only a corner
    for own in map(shape_of, tensors):
        if len(own) != len(shape) or any(own[d] not in (*lone, shape[d]) for d in others):
            return None
    return Rule("map", args, [*map(_same, tensors)], dims)


def _gather(node: Node, args: Args) -> Rule | None:
    rule = _along(node, args)
    if rule is None or args.get("sparse_grad"):
        return None
    table, index = rule.labels
    return Rule("map", args, [[None if d in rule.whole else d for d in table], index])


def _reduction(node: Node, args: Args) -> Rule | None:
    x, *more = tensors_in(args)
    rank, op = len(shape_of(x)), name(node)
    if more or not rank:
        return None
    dims, result_rank = _dims(args, rank), len(shape_of(node))
    kept = [d for d in range(rank) if result_rank == rank or d not in dims]
    labels = [result_rank + dims.index(d) if d in dims else kept.index(d) for d in range(rank)]
    return Rule("map", args, [labels], combine=_COMBINES.get(op) if nodes.is_tensor(node) else None)


def _product(node: Node, args: Args) -> Rule | None:
    if (found := einsum_of(node)) is None:
        return None
    factors, result = found
    if any(len(set(labels)) < len(labels) for _, labels in factors):
        return None  # a diagonal
    names: list[Hashable] = [*dict.fromkeys([*result, *(x for _, y in factors for x in y)])]
    labels: list[Labels] = [
        [
            None if size == 1 else names.index(x)
            for x, size in zip(own, shape_of(factor), strict=True)
        ]
        for factor, own in factors
    ]
    product = products.PRODUCTS[name(node)]
    bias = tensors_in(args[product.bias]) if product.bias else []
    for x in bias:
        labels.insert(0 if product.first_factor else len(labels), _broadcast(x, node))
    return Rule("map", args, labels, combine=None if bias or name(node) == "cdist" else "sum")


def _pointwise_convolution(node: Node, args: Args) -> Rule | None:
    rank, (x, *others) = len(shape_of(node)), tensors_in(args)
    flat = set(shape_of(others[0])[2:]) == {1} and shape_of(x)[2:] == shape_of(node)[2:]
    if not flat or rank != len(shape_of(others[0])) or set(args["stride"]) != {1}:
        return None
    return Rule("map", args, [_same(x), *([None] * len(shape_of(y)) for y in others)], [1])


def _normalisation(node: Node, args: Args) -> Rule:
    rank, labels = len(shape_of(node)), [_broadcast(x, node) for x in tensors_in(args)]
    return Rule("map", args, labels, range(rank - len(args["normalized_shape"]), rank))


def _repeat(node: Node, args: Args) -> Rule:
    """Repeating a dimension of size 1 is a broadcast. Any other must be read whole."""
    labels = _broadcast(args["self"], node)
    whole = [d for d, count in enumerate(args["repeats"]) if count != 1]
    if set(whole).isdisjoint(labels):
        return Rule("broadcast", {"value": args["self"]}, [labels])
    return Rule("map", args, [labels], whole)


def _stack(node: Node, args: Args) -> Rule:
    dim, rank = args["dim"] % len(shape_of(node)), len(shape_of(node))
    return Rule("map", args, [[d for d in range(rank) if d != dim]] * len(args["tensors"]), [dim])


def _embedding(node: Node, args: Args) -> Rule | None:
    if args["scale_grad_by_freq"] or args["sparse"]:
        return None
    return Rule("map", args, [[None, len(shape_of(node)) - 1], _same(args["indices"])])


def _index(node: Node, args: Args) -> Rule | None:
    table, rank = shape_of(args["self"]), len(shape_of(node))
    given = {d: x for d, x in enumerate(args["indices"]) if x is not None}
    if any(nodes.dtype(x) not in (torch.int64, torch.int32) for x in given.values()):
        return None
    kept = [d for d in range(len(table)) if d not in given]
    start = min(given) if max(given) - min(given) < len(given) else 0  # scattered ones go in front
    stop = start + rank - len(kept)
    places = dict(zip(kept, [*range(start), *range(stop, rank)], strict=True))
    indices = [
        [None if size == 1 else d for d, size in enumerate(own, stop - len(own))]
        for own in map(shape_of, given.values())
    ]
    return Rule("map", args, [[*map(places.get, range(len(table)))], *indices])


def _index_select(node: Node, args: Args) -> Rule | None:
    if not shape_of(node) or len(shape_of(args["index"])) != 1:
        return None
    dim = args["dim"] % len(shape_of(node))
    return Rule("map", args, [[None if d == dim else d for d in range(len(shape_of(node)))], [dim]])


def _part(node: Node, args: Args) -> Rule | None:
    x, rank = args["self"], len(shape_of(args["self"]))
    dim = args["dim"] % rank
    if len(tensors_in(args)) > 1:
        return None
    if name(node) == "select":
        labels = [None if d == dim else d - (d > dim) for d in range(rank)]
        return Rule("select", {"self": x, "dim": dim, "index": args["index"]}, [labels])
    bounds = {"dim": dim, "start": args["start"], "step": args.get("step", 1)}
    return Rule("slice", {"self": x, **bounds}, [range(rank)])


def _cat(node: Node, args: Args) -> Rule | None:
    rank, pieces = len(shape_of(node)), args["tensors"]
    if any(len(shape_of(x)) != rank for x in pieces):
        return None
    return Rule("cat", {"tensors": pieces, "dim": args["dim"] % rank}, [range(rank)] * len(pieces))


def _pad(node: Node, args: Args) -> Rule | None:
    if args.get("mode", "constant") != "constant":
        return None
    return Rule("pad", args, [range(len(shape_of(node)))])


def _scatter(node: Node, args: Args) -> Rule | None:
    rank = len(shape_of(node))
    if args["step"] != 1:
        return None
    return Rule("scatter", args | {"dim": args["dim"] % rank}, [range(rank)] * 2)


def _dropout(node: Node, args: Args) -> Rule | None:
    """Only with a seed can backward draw the mask again."""
    x, p = node.all_input_nodes[0], args["p"] if args["train"] else 0
    if "seed" not in args or not (nodes.is_tensor(p) or isinstance(p, float | int)):
        return None
    scalars: list[Labels] = [[] for _ in tensors_in([p, args["seed"]])]
    labels = [range(len(shape_of(x))), *scalars]
    return Rule("dropout", {"self": x, "p": p, "seed": args["seed"]}, labels)


def _each(names: str, rule: Callable[[Node, Args], Rule | None]) -> dict[str, Any]:
    return dict.fromkeys(names.split(), rule)


_COMBINES = {"sum": "sum", "nansum": "sum", "mean": "mean", "any": "max", "all": "min"}
_COMBINES |= {"amax": "max", "max": "max", "amin": "min", "min": "min", "count_nonzero": "sum"}
_POINTWISE = pointwise.RULES.keys() | {"detach", "nan_to_num", "elu", "selu", "celu", "relu6"}
_POINTWISE |= {"mish", "hardsigmoid", "hardswish", "threshold", "isfinite", "special_entr"}
_BY_NAME: dict[str, Callable[[Node, Args], Rule | None]] = {
    **dict.fromkeys(views.RESHAPES, _reshape),
    **dict.fromkeys(views.PERMUTATIONS, _permutation),
    **dict.fromkeys([*views.EXPANDS, *views.FILLS], _repeated),
    **_each("to to_copy type_as empty empty_like new_empty", _repeated),
    **_each("softmax special_softmax safe_softmax log_softmax special_log_softmax", _along),
    **_each("cumsum cumprod cummax cummin logcumsumexp flip roll sort argsort topk", _along),
    **_each("split split_with_sizes chunk repeat_interleave scatter scatter_add glu", _along),
    **_each("gather take_along_dim", _gather),
    **dict.fromkeys(_COMBINES, _reduction),
    **_each("logsumexp prod var std norm linalg_vector_norm linalg_norm unbind", _reduction),
    **_each("argmax argmin kthvalue median", _reduction),
    **dict.fromkeys(products.PRODUCTS, _product),
    **_each("conv1d conv2d", _pointwise_convolution),
    **_each("layer_norm rms_norm", _normalisation),
    **_each("tril triu", lambda node, args: Rule("triangle", args, [range(len(shape_of(node)))])),
    **_each("slice narrow select", _part),
    **_each("cat concat concatenate", _cat),
    **_each("pad constant_pad_nd", _pad),
    "eye": lambda node, args: Rule("eye", {}, []),
    "repeat": _repeat,
    "stack": _stack,
    "embedding": _embedding,
    "index": _index,
    "index_select": _index_select,
    "slice_scatter": _scatter,
    "dropout": _dropout,
}
