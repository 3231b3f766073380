"""Keeping an exported program's record of its module calls, which `torch.export.unflatten` reads.

A preserved signature names the nodes that a submodule takes and returns. Each passes through an
opaque mark during the rewrite, so it stays in the graph and no site reads across it.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry
from torch.fx import Graph, GraphModule, Node

from attn_rewrite.graph import nodes, subgraphs

_STACK = "nn_module_stack"  # in a node's meta: the module calls that it is in


def signature_value(x: Any, name: str) -> Any:
    """Marks `x` as the value that a preserved signature calls `name`."""
    return x


def marked(program: ExportedProgram) -> GraphModule:
    """A copy of `program`'s graph with a mark on each value that a preserved signature names."""
    module = subgraphs.copied(program.graph_module)
    names = {argument.name for argument in _arguments(program.module_call_graph)}
    for original, node in zip(program.graph.nodes, list(module.graph.nodes), strict=True):
        if original.name in names and node.op != "placeholder":
            with module.graph.inserting_after(node):
                mark = module.graph.call_function(signature_value, (None, original.name))
            mark.meta = nodes.inherited(node)
            node.replace_all_uses_with(mark)
            mark.update_arg(0, node)
    module.recompile()
    return module


def unmark(program: ExportedProgram, graph: Graph) -> dict[str, Node]:
    """Remove the marks from the rewritten `graph`. Returns its nodes by their signatures' names."""
    names = (node.name for node in program.graph.find_nodes(op="placeholder"))
    named = dict(zip(names, graph.find_nodes(op="placeholder"), strict=True))
    for mark in graph.find_nodes(op="call_function", target=signature_value):
        node, name = mark.args
        named[name] = node
        mark.replace_all_uses_with(node)
        graph.erase_node(mark)
    return named


def renamed_calls(program: ExportedProgram, named: Mapping[str, Node]) -> list[ModuleCallEntry]:
    """`program`'s calls, with the names that their values have in the rewritten graph."""
    calls = copy.deepcopy(program.module_call_graph)
    renamed = [(x, named[x.name].name) for x in _arguments(calls) if x.name in named]
    for argument, name in renamed:
        argument.name = name
    return calls


def _arguments(calls: Sequence[ModuleCallEntry]) -> Iterator[Any]:
    for call in calls:
        if call.signature is not None:
            yield from (*call.signature.inputs, *call.signature.outputs)


def place_in_modules(program: ExportedProgram, graph: Graph, named: Mapping[str, Node]) -> None:
    """Give every node a module, and have each preserved call read only its own arguments.

    The rewrite computes sizes, and stand-ins for shapes, once for the whole graph.
    """
    arguments = {
        call.fqn: [named[x.name] for x in call.signature.inputs if x.name in named]
        for call in program.module_call_graph[1:]  # the first is the root
        if call.signature is not None
    }
    for node in list(graph.nodes):
        if preserved := [call for call in _calls_around(node) if call in arguments]:
            for x in node.all_input_nodes:
                if preserved[-1] not in _calls_around(x):
                    node.replace_input_with(x, _recomputed(x, node, arguments[preserved[-1]]))
    stacks = (node.meta.get(_STACK) for node in graph.nodes)
    root = dict(list(next(filter(None, stacks), {}).items())[:1])
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            node.meta.pop(_STACK, None)
        else:
            node.meta.setdefault(_STACK, root)


def _calls_around(node: Node) -> list[str]:
    """The module calls that `node` is in, outermost first. A second call of "a.b" is "a.b@1"."""
    stack = node.meta.get(_STACK, {})
    return [path + "".join(key.partition("@")[1:]) for key, (path, _) in stack.items()]


def _recomputed(x: Node, user: Node, arguments: Sequence[Node]) -> Node:
    """A size or a stand-in `x`, made again from `arguments` just before `user`. Otherwise `x`."""
    if x in arguments or x.op != "call_function":
        return x
    graph, is_size = x.graph, isinstance(nodes.value(x), torch.SymInt)
    for argument in arguments if is_size else ():
        if not nodes.is_tensor(argument):
            if nodes.size(argument) == nodes.size(x):
                return argument
        elif nodes.size(x) in nodes.shape(argument):
            dim = nodes.shape(argument).index(nodes.size(x))
            with graph.inserting_before(user):
                size = graph.call_function(torch.ops.aten.sym_size.int, (argument, dim))
            size.meta = x.meta | {_STACK: user.meta[_STACK]}
            return size
    is_arithmetic = is_size and not any(map(nodes.is_tensor, x.all_input_nodes))
    if not is_arithmetic and (is_size or _STACK in x.meta):  # a stand-in is in no module
        return x
    inputs = {y: _recomputed(y, user, arguments) for y in x.all_input_nodes}
    with graph.inserting_before(user):
        again = graph.node_copy(x, inputs.__getitem__)
    again.meta[_STACK] = user.meta[_STACK]
    return again
