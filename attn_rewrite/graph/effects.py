"""What the graph does besides computing values: writes in place, and gradient flow."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from attn_rewrite.graph.nodes import OPAQUE, arguments, dtype, is_tensor, modes, name, value
from attn_rewrite.internals import operators, trees

WRITES = "attn_rewrite.writes"  # in an opaque node's meta: it changed one of its arguments
LEARNS = "attn_rewrite.learns"  # in an input's meta: it requires a gradient
Inputs = Mapping[Node, Sequence[Node]]


def storages(node: Node) -> set[StorageWeakRef]:
    tensors = [x for x in trees.tree_leaves(value(node)) if isinstance(x, torch.Tensor)]
    return {StorageWeakRef(x.untyped_storage()) for x in tensors if x.layout == torch.strided}


def written(node: Node) -> list[Node]:
    """The arguments that `node` changes in place."""
    if WRITES in node.meta:
        return node.all_input_nodes
    if (schema := operators.schema(node.target)) is None:
        return []
    statistics = ("running_mean", "running_var")  # normalisations do not declare these writes
    names = [a.name for a in schema.arguments if a.is_write or a.name in statistics]
    targets = trees.tree_leaves([arguments(node)[n] for n in names]) if names else []
    return [x for x in targets if isinstance(x, Node)]


class Effects:
    def __init__(self, graph: Graph) -> None:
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

    def is_returned(self, node: Node) -> bool:
        return not storages(node).isdisjoint(self._returned)

    @cached_property
    def _returned(self) -> set[StorageWeakRef]:
        return set().union(*map(storages, self.nodes[-1].all_input_nodes))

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


def has_side_effects(node: Node) -> bool:
    """Whether `node` may be there for something other than its value."""
    if node.op == "get_attr" or name(node) == "getitem":
        return False
    foreign = "." in name(node) or (
        OPAQUE in node.meta and node.target is not torch.ops.aten.alias.default
    )
    return foreign or value(node) is None
