"""Running the graph up to its sites without leaving a trace.

Inputs that the graph writes are copied, random state is restored, collectives never start, and
custom operators never run.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import FOREIGN, Effects, Inputs
from attn_rewrite.graph.splice import symbol_nodes
from attn_rewrite.internals import ambient, dispatch, operators, symbolics, trees
from attn_rewrite.verify.stand_in import repeated, stand_in


class DryRun:
    def __init__(self, module: GraphModule) -> None:
        self.effects, self.machine = Effects(module.graph), Interpreter(module)
        self.symbolic = symbol_nodes(module.graph)
        self.skipped: list[Node] = []  # so far, the nodes whose values were made up

    @property
    def symbols(self) -> dict[Any, int]:
        env = self.machine.env
        return {symbol: env[node] for symbol, node in self.symbolic.items() if node in env}

    def run(
        self, inputs: Sequence[Any], stops: Inputs, visit: Callable[[Node, Mapping[Node, Any]], Any]
    ) -> None:
        """A node in `stops` needs the nodes listed there, and gets `visit(node, values)`."""
        live, env = self.effects.live(stops, roots=stops), self.machine.env
        order = [node for node in self.effects.nodes if node in live]
        last_user = {arg: node for node in order for arg in stops.get(node, node.all_input_nodes)}
        env.update(zip(self.machine.graph.find_nodes(op="placeholder"), inputs, strict=True))
        devices = {x.device for x in inputs if isinstance(x, Tensor) and x.is_cuda}
        alone = LocalCollectives() if _distributed() else contextlib.nullcontext()
        with torch.no_grad(), torch.random.fork_rng(devices), alone:
            for node in order:
                env[node] = visit(node, env) if node in stops else self._value(node)
                for arg in stops.get(node, node.all_input_nodes):
                    if last_user[arg] is node and isinstance(env[arg], Tensor | tuple | list):
                        del env[arg]

    def _value(self, node: Node) -> Any:
        if node.op in ("placeholder", "get_attr"):
            x = self.machine.env[node] if node.op == "placeholder" else self.machine.run_node(node)
            if isinstance(x, Tensor):
                return x.clone() if self.effects.is_written(node) else ambient.saveable(x)
            if isinstance(x, torch.Generator):
                return x.clone_state()
            return symbolics.hint(x) if isinstance(x, torch.SymInt) else x
        # Nothing here records a graph for `autograd.grad` to follow.
        if node.meta.get(FOREIGN) or node.target is torch.autograd.grad:
            self.skipped.append(node)
            arguments = [self.machine.env[x] for x in node.all_input_nodes]
            return stand_in(node, arguments, self.symbols)
        with nodes.modes(node)._replace(grad=False).entered():
            return self.machine.run_node(node)


def _distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class LocalCollectives(dispatch.TorchDispatchMode):
    """Answers collectives from this rank's own data, since other ranks may not be compiling."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(dispatch.is_subclass, trees.tree_leaves(args))):
            return NotImplemented  # a DTensor comes back here as local ops and collectives
        if not operators.is_collective(func):
            return func(*args, **(kwargs or {}))
        local = next(x for x in trees.tree_leaves(args) if isinstance(x, Tensor))
        shapes = func(*trees.tree_map_only(Tensor, lambda x: x.to("meta"), args), **(kwargs or {}))
        return trees.tree_map_only(Tensor, lambda like: repeated(local, like.shape), shapes)
