"""What the graph does besides computing values: writes in place, and gradient flow."""

import inspect
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from attn_rewrite.graph.nodes import (
    OPAQUE,
    arguments,
    dtype,
    is_tensor,
    modes,
    name,
    reach,
    shape,
    value,
)
from attn_rewrite.internals import operators, trees

WRITES = "attn_rewrite.writes"  # in an opaque node's meta: the storages that it changes
FOREIGN = "attn_rewrite.foreign"  # in an opaque node's meta: its effects may lie outside the graph
LEARNS = "attn_rewrite.learns"  # in an input's or an opaque node's meta: it requires a gradient
PARAMETER = "attn_rewrite.parameter"  # in an input's meta
Inputs = Mapping[Node, Sequence[Node]]


def storages(node: Node) -> set[StorageWeakRef]:
    return storages_in(value(node))


def storages_in(tree: object) -> set[StorageWeakRef]:
    tensors = [x for x in trees.tree_leaves(tree) if isinstance(x, torch.Tensor)]
    return {StorageWeakRef(x.untyped_storage()) for x in tensors if x.layout == torch.strided}


def written(node: Node) -> list[Node]:
    """The arguments that `node` changes in place."""
    if WRITES in node.meta:
        return [x for x in node.all_input_nodes if storages(x) & node.meta[WRITES]]
    if (schema := operators.schema(node.target)) is None:
        return []
    names = written_arguments(schema)
    targets = trees.tree_leaves([arguments(node)[n] for n in names]) if names else []
    return [x for x in targets if isinstance(x, Node)]


def written_arguments(schema: torch.FunctionSchema) -> list[str]:
    statistics = ("running_mean", "running_var")  # normalisations do not declare these writes
    return [a.name for a in schema.arguments if a.is_write or a.name in statistics]


class Effects:
    def __init__(self, graph: Graph, owns_inputs: bool = False) -> None:
        self.owns_inputs = owns_inputs  # so nothing outside the graph will write them
        self.nodes: list[Node] = list(graph.nodes)
        self.order = {node: n for n, node in enumerate(self.nodes)}
        self.needs_grad: set[Node] = set()
        self.writes: dict[StorageWeakRef, list[int]] = defaultdict(list)
        for n, node in enumerate(self.nodes):
            for target in written(node):
                for storage in storages(target):
                    self.writes[storage].append(n)
            differentiable = (
                not is_tensor(node) or dtype(node).is_floating_point or dtype(node).is_complex
            )
            flows = modes(node).grad and differentiable and name(node) != "detach"
            fed = flows and not self.needs_grad.isdisjoint(node.all_input_nodes)
            if fed or node.meta.get(LEARNS):
                self.needs_grad.update([node, *written(node)])

    def last_write(self, node: Node, before: Node) -> Node | None:
        """The last to write `node`'s memory, after `node` and ahead of `before`."""
        first, last = self.order.get(node), self.order[before]
        if first is None or not self.writes:
            return None
        writes = (self.writes.get(storage, []) for storage in storages(node))
        latest = max((w[n - 1] for w in writes if (n := bisect_left(w, last))), default=first)
        return self.nodes[latest] if latest > first else None

    def is_written(self, node: Node) -> bool:
        return not storages(node).isdisjoint(self.writes)

    def is_overwritten(self, node: Node, after: Node) -> bool:
        writes = (self.writes.get(storage) for storage in storages(node))
        return any(places[-1] > self.order[after] for places in writes if places)

    def exposing(self, node: Node) -> Node | None:
        """The nearest tensor that outside code may hold, and that `node` is, idle copies apart."""
        behind = reach([node], lambda x: x.all_input_nodes[:1] if _may_be_idle(x) else ())
        return next((x for x in behind if storages(x) & self._outside), None)

    def may_change(self, node: Node) -> bool:
        """Whether the graph or its caller may write `node`'s memory, once idle copies are gone."""
        ahead = reach([node], lambda x: filter(_may_be_idle, x.users))
        return any(self.is_written(x) or storages(x) & self._outside for x in ahead)

    @cached_property
    def _outside(self) -> set[StorageWeakRef]:
        returned = map(storages, self.nodes[-1].all_input_nodes)
        return set().union(() if self.owns_inputs else self._given, *returned)

    def is_given(self, node: Node) -> bool:
        """Whether `node`'s memory was there before the graph ran."""
        return not storages(node).isdisjoint(self._given)

    @cached_property
    def _given(self) -> set[StorageWeakRef]:
        return set().union(
            *(storages(x) for x in self.nodes if x.op in ("placeholder", "get_attr"))
        )

    @cached_property
    def activations(self) -> set[Node]:
        """The nodes that depend on an input other than a parameter."""
        inputs = (x for x in self.nodes if x.op == "placeholder" and is_tensor(x))
        return set(reach((x for x in inputs if not x.meta.get(PARAMETER)), _readers))

    def is_observed(self, node: Node) -> bool:
        """Whether a hook, or any call that we cannot see into, may act on `node`'s gradient."""
        watchers = (user for user in node.users if OPAQUE in user.meta)
        return node in self.needs_grad and any(map(has_side_effects, watchers))

    @cached_property
    def differentiated_twice(self) -> set[Node]:
        """The nodes under an `autograd.grad` whose result is itself differentiable."""
        found: set[Node] = set()
        for node in self.nodes:
            if node.target is torch.autograd.grad:
                call = inspect.signature(torch.autograd.grad).bind(*node.args, **node.kwargs)
                if call.arguments.get("create_graph"):
                    outputs, inputs = (trees.tree_leaves(x) for x in call.args[:2])
                    behind = reach(outputs, lambda x: x.all_input_nodes)
                    found |= set(behind).intersection(reach(inputs, lambda x: x.users))
        return found

    def live(self, inputs: Inputs, roots: Iterable[Node] | None = None) -> set[Node]:
        """The nodes that must run if those in `inputs` take the inputs given there.

        By default that is for the graph's results and effects. With `roots`, it is for those
        nodes' values alone.
        """
        live = set(roots or ())
        observed: set[StorageWeakRef] = set()
        for node in self.nodes if roots is None else ():
            if node.op in ("placeholder", "get_attr"):
                observed |= storages(node)
        for node in reversed(self.nodes):
            targets = [] if node in inputs else written(node)
            if (
                node.op == "placeholder"
                or (roots is None and (node.op == "output" or has_side_effects(node)))
                or any(storages(target) & observed for target in targets)
            ):
                live.add(node)
            if node in live:
                for arg in inputs.get(node, node.all_input_nodes):
                    live.add(arg)
                    observed |= storages(arg) if self.writes else set()
        return live


def _readers(node: Node) -> Iterable[Node]:
    return (user for user in node.users if not isinstance(value(user), torch.SymInt))


def _may_be_idle(node: Node) -> bool:
    """Whether `node` is a view, or a compiler may make it one: a clone, x * 1, x + 0."""
    tensors = list(filter(is_tensor, node.all_input_nodes))
    if not (is_tensor(node) and tensors):
        return False
    if storages(node) & storages(tensors[0]):
        return True
    if name(node) in ("add", "sub", "mul", "div", "pow"):
        return len(tensors) == 1 and node.args[1] in (0, 1)
    copies = name(node) in ("clone", "to", "to_copy", "repeat", "cat", "pad", "constant_pad_nd")
    return copies and (shape(node), dtype(node)) == (shape(tensors[0]), dtype(tensors[0]))


def has_side_effects(node: Node) -> bool:
    """Whether `node` may be there for something other than its value."""
    if node.op == "get_attr" or name(node) == "getitem":
        return False
    foreign = "." in name(node) or (
        OPAQUE in node.meta and node.target is not torch.ops.aten.alias.default
    )
    return foreign or value(node) is None
