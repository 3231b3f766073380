"""The names of the ops that compute nothing: they move, repeat, convert or fill elements."""

from collections.abc import Callable, Sequence

from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.nodes import name, shape

CONVERSIONS = frozenset({"to", "to_copy", "type_as", "lift_fresh_copy", "lift_fresh", "detach"})
FILLS = {  # op: the value, or the name of the argument that has it
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    "fill": "value",
    "scalar_tensor": "s",
    "copy": "src",
}
RESHAPES = frozenset(
    {"view", "unsafe_view", "reshape", "view_as", "reshape_as", "flatten", "unflatten"}
    | {"squeeze", "unsqueeze", "contiguous", "clone", "alias"}
)
EXPANDS = frozenset({"expand", "expand_as", "broadcast_to"})


def _swapped(n: int, a: int, b: int) -> list[int]:
    order = list(range(n))
    if n > 1:
        order[a], order[b] = order[b], order[a]
    return order


def _moved(n: int, source: int | Sequence[int], destination: int | Sequence[int]) -> list[int]:
    old, new = ([d % n for d in ([x] if isinstance(x, int) else x)] for x in (source, destination))
    order = [dim for dim in range(n) if dim not in old]
    for to, dim in sorted(zip(new, old, strict=True)):
        order.insert(to, dim)
    return order


# op: (dimensions, *arguments) -> the input dimension behind each of the result's
PERMUTATIONS: dict[str, Callable[..., Sequence[int]]] = {
    "permute": lambda n, dims: [dim % n for dim in dims],
    "numpy_T": lambda n: range(n)[::-1],
    **dict.fromkeys(("transpose", "swapaxes", "swapdims"), _swapped),
    **dict.fromkeys(("t", "mT", "mH", "adjoint"), lambda n: _swapped(n, -2, -1)),
    **dict.fromkeys(("movedim", "moveaxis"), _moved),
}
VIEWS = RESHAPES | EXPANDS | PERMUTATIONS.keys() | {"repeat", "repeat_interleave"}
PARTS = frozenset({"slice", "narrow", "select", "flip"})


def permutation(node: Node) -> Sequence[int]:
    x, *rest = nodes.arguments(node).values()
    return PERMUTATIONS[name(node)](len(shape(x)), *rest)
