"""Running the graph up to its sites without leaving a trace.

Inputs that the graph writes are copied, random state is restored, and collectives never start.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import Effects, Inputs
from attn_rewrite.internals import dispatch, operators, symbolics, trees


def dry_run(
    module: GraphModule,
    inputs: Sequence[Any],
    stops: Inputs,
    visit: Callable[[Node, Mapping[Node, Any]], Any],
) -> None:
    """A node in `stops` needs the nodes listed there, and gets `visit(node, values)`."""
    effects = Effects(module.graph)
    live = effects.live(stops, roots=stops)
    order = [node for node in effects.nodes if node in live]
    last_user = {arg: node for node in order for arg in stops.get(node, node.all_input_nodes)}
    machine = Interpreter(module)
    devices = {x.device for x in inputs if isinstance(x, Tensor) and x.is_cuda}
    alone = LocalCollectives() if _distributed() else contextlib.nullcontext()
    with torch.no_grad(), torch.random.fork_rng(devices), alone:
        for node, x in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
            machine.env[node] = symbolics.hint(x) if isinstance(x, torch.SymInt) else x
        for node in order:
            if node in stops:
                machine.env[node] = visit(node, machine.env)
            elif node.op != "placeholder":
                with autocast_of(node):
                    machine.env[node] = machine.run_node(node)
            if node.op in ("placeholder", "get_attr") and effects.is_written(node):
                machine.env[node] = machine.env[node].clone()
            for arg in stops.get(node, node.all_input_nodes):
                if last_user[arg] is node and arg.op != "placeholder":
                    machine.env.pop(arg, None)


@contextlib.contextmanager
def autocast_of(node: Node) -> Iterator[None]:
    """The autocast state that `node` was traced under, whatever is active now."""
    wanted = dict(nodes.modes(node).autocast)
    with contextlib.ExitStack() as stack:
        for device in wanted.keys() | dict(nodes.Modes.current().autocast).keys():
            state = torch.autocast(
                device, wanted.get(device), device in wanted, cache_enabled=False
            )
            stack.enter_context(state)
        yield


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

        def filled(like: Tensor) -> Tensor:
            copies = -(-like.numel() // max(1, local.numel()))
            return local.flatten().repeat(copies)[: like.numel()].view(like.shape)

        return trees.tree_map_only(Tensor, filled, shapes)
