"""Reading nodes of the normalised graph."""

import math
import operator
import os
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from attn_rewrite.internals import dispatch, operators, symbolics, trees
from attn_rewrite.internals.ambient import Modes
from attn_rewrite.kernels import problem

Size = Any  # an int, or a sympy expression under dynamic shapes
OPAQUE = "attn_rewrite.opaque"  # in a node's meta: never look inside
CHECKPOINT = "attn_rewrite.checkpoint"  # in a node's meta: the checkpointed region that holds it
MODES = "attn_rewrite.modes"  # in a node's meta: the Modes that it ran under
RECORDED = "attn_rewrite.recorded"  # in a node's meta: a call on scores, known to be tensor code
KEPT_IN = "attn_rewrite.kept_in"  # in a result's meta: the attribute that the model stores it in
_TORCH = str(Path(torch.__file__).parent) + os.sep


def modes(node: Node) -> Modes:
    return node.meta.get(MODES, Modes())


class OpaqueError(Exception):
    """A node cannot be put into an expression. Carries the reason, for the report."""


def name(node: object) -> str:
    """The ATen op, without its overload or underscores: `add_.Tensor` is "add"."""
    if not isinstance(node, Node) or node.op != "call_function" or OPAQUE in node.meta:
        return ""
    if operators.schema(node.target) is not None:
        op = str(node.target).partition(".")[2]
        return (
            op.partition(".")[0].strip("_") if operators.is_aten(node.target) else str(node.target)
        )
    return getattr(node.target, "__name__", "")


def arguments(node: Node) -> dict[str, Any]:
    """An ATen node's arguments by name, in the schema's order, defaults included."""
    schema = operators.schema(node.target)
    assert schema is not None
    return {
        arg.name: node.args[n]
        if n < len(node.args)
        else node.kwargs.get(arg.name, arg.default_value)
        for n, arg in enumerate(schema.arguments)
    }


def value(node: Node) -> Any:
    return node.meta.get("val")


def example(node: Node) -> Any:
    """The fake value of `node`, in a graph from Dynamo too."""
    return node.meta.get("val", node.meta.get("example_value"))


def stored_entries(fake: torch.Tensor) -> int:
    """The entries of `fake` on the example inputs. Those that are only repeated count once."""
    sizes = example_sizes(fake.shape)
    if fake.layout != torch.strided:
        return math.prod(sizes)
    return math.prod(n for n, step in zip(sizes, example_sizes(fake.stride()), strict=True) if step)


def is_tensor(x: object) -> bool:
    return isinstance(x, Node) and isinstance(value(x), torch.Tensor)


def dtype(node: Node) -> torch.dtype:
    return value(node).dtype


def rounds_to_half(graph: Graph) -> bool:
    return any(is_tensor(x) and dtype(x) in (torch.float16, torch.bfloat16) for x in graph.nodes)


def size(x: int | torch.SymInt | Node) -> Size:
    x = value(x) if isinstance(x, Node) else x
    return _cancelled(symbolics.symbolic(x)) if isinstance(x, torch.SymInt) else x


@lru_cache(4096)
def _cancelled(x: Size) -> Size:
    """`view(-1, ...)` leaves divisions that come out even."""
    return plain(
        x.replace(
            symbolics.FloorDiv, lambda a, b: sympy.S(quotient(a, b) or symbolics.FloorDiv(a, b))
        )
    )


def shape(node: Node) -> tuple[Size, ...]:
    return tuple(map(size, value(node).shape))


def example_shape(node: Node) -> tuple[int, ...]:
    """The shape on the example inputs."""
    return example_sizes(value(node).shape)


def example_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(symbolics.hint, sizes))


def memory_order(node: Node) -> list[int]:
    """The dimensions, outermost first. Later views depend on it."""
    strides = example_sizes(value(node).stride())
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def dense_strides(node: Node) -> list[Size]:
    """The strides of a tensor with `node`'s shape and order in memory, and no gaps."""
    return [*map(plain, problem.dense_strides(shape(node), memory_order(node)))]


def plain(x: Size) -> Size:
    return int(x) if isinstance(x, sympy.Integer) else x


def quotient(a: Size, b: Size) -> Size | None:
    """a / b, if b always divides a."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    ratio = sympy.cancel(sympy.sympify(a) / b)
    return plain(ratio) if ratio.as_numer_denom()[1] == 1 else None


def same(a: Size, b: Size) -> bool:
    return a == b or quotient(a, b) == 1


def reach(start: Iterable[Node], onward: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """`start` and every node that repeated steps lead to, nearest first."""
    found = list(dict.fromkeys(start))
    seen = set(found)
    for node in found:
        for other in onward(node):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found


def source(node: Node) -> tuple[str, int] | None:
    """The innermost line that made `node`, outside PyTorch if there is one."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return (frames[-1][0], int(frames[-1][1])) if frames else None


def inherited(node: Node) -> dict[str, Any]:
    """The meta that a node made in `node`'s place takes over."""
    keys = ("stack_trace", "nn_module_stack", "custom", CHECKPOINT, MODES, RECORDED)
    return {key: node.meta[key] for key in keys if key in node.meta}


def changes_in_place(node: Node) -> bool:
    schema = operators.schema(node.target)
    return schema is not None and schema.is_mutable


def is_plain(node: Node) -> bool:
    """Whether `node` is an ordinary dense tensor."""
    tensors = [x for x in trees.tree_leaves(value(node)) if isinstance(x, torch.Tensor)]
    return not any(
        x.layout != torch.strided or x.is_nested or dispatch.is_subclass(x) for x in tensors
    )


def described(node: Node) -> str:
    """`node` for a message: its op, and the line that called it."""
    if node.target is torch.ops.aten.alias.default and OPAQUE in node.meta:
        what = "a tensor written in place"
    elif operators.is_custom_function(node.target):
        called = re.findall(r"([\w.]+)\.apply\(", node.meta.get("stack_trace") or "")
        what = f"the custom function {called[-1]}" if called else "a custom autograd function"
    elif node.target is operator.getitem and _holds_several(node.args[0]):
        return described(node.all_input_nodes[0])
    else:
        what = name(node) or getattr(node.target, "__name__", str(node.target))
    where = source(node)
    return f"{what} ({Path(where[0]).name}:{where[1]})" if where else what


def _holds_several(x: object) -> bool:
    return isinstance(x, Node) and not isinstance(example(x), torch.Tensor)


def module_path(node: Node) -> str:
    """The module that made `node`, as `named_modules` spells it."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    words = re.findall(r"\w+", paths[-1]) if paths else []
    if words[:1] in (["L"], ["G"]):  # Dynamo's L['self']._modules['layers'][0]
        words = words[2:]
    return ".".join(word for word in words if word not in ("_modules", "_orig_mod", "__self__"))
