"""Tracing a Dynamo graph into ATen, where every spelling of a product looks alike."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node, Proxy
from torch.fx.node import map_arg

from attn_rewrite.graph.effects import FOREIGN, LEARNS, WRITES
from attn_rewrite.graph.nodes import CHECKPOINT, MODES, OPAQUE, inherited
from attn_rewrite.graph.normalise import transforms
from attn_rewrite.graph.normalise.scopes import traced_scope
from attn_rewrite.graph.normalise.targets import is_tensor_code
from attn_rewrite.graph.normalise.watch import Watch
from attn_rewrite.internals import dispatch, exports, operators, tracing, trees
from attn_rewrite.internals.ambient import Modes


@dataclass(eq=False)
class Checkpoint:
    """An activation checkpoint. Its body is traced in line, and wrapped again after the rewrite."""

    body: GraphModule
    options: dict[str, Any]


def trace(module: GraphModule, fakes: Sequence[Any], mode: dispatch.FakeTensorMode) -> GraphModule:
    traced = tracing.trace(_Tracing(module).run, fakes, mode)
    for node, x in zip(traced.graph.find_nodes(op="placeholder"), fakes, strict=True):
        node.meta[LEARNS] = getattr(x, "requires_grad", False)
    for node in traced.graph.find_nodes(op="get_attr"):
        x = operator.attrgetter(str(node.target))(traced)
        node.meta[LEARNS] = getattr(x, "requires_grad", False)
    return traced


class _Tracing(Interpreter):
    """Calls that are more than tensor code pass into the trace as they are, marked opaque."""

    def __init__(self, module: GraphModule, region: Checkpoint | None = None) -> None:
        super().__init__(transforms.outline_transforms(module))
        self.region = region
        self.proxies: dict[Node, Proxy] = {}

    def run_node(self, node: Node) -> Any:
        if not node.op.startswith("call"):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target is operators.checkpoint_op():
            body, *inputs = args
            assert isinstance(body, GraphModule)
            return _Tracing(body, self.region or Checkpoint(body, kwargs)).run(*inputs)
        if kind := exports.scope_kind(node.target):
            at = next(n for n, x in enumerate(args) if isinstance(x, GraphModule))
            with traced_scope(node, kind, args[:at]):
                return _Tracing(args[at], self.region).run(*args[at + 1 :])

        meta = {MODES: Modes.current()} | inherited(node)
        meta |= {CHECKPOINT: self.region} if self.region else {}
        last = next(iter(reversed(tracing.tracer().graph.nodes)), None)
        leaves = trees.tree_leaves([args, kwargs, node.meta.get("example_value")])
        is_plain = not any(
            dispatch.is_subclass(x) or isinstance(x, transforms.Escaped) for x in leaves
        )
        if node.target is transforms.function_transform:
            result = self._run_transform(node, args, is_plain)
        elif is_tensor_code(node) and is_plain:
            result = super().run_node(node)
        else:
            result = self._run_opaque(node, [args, kwargs])
        for new in reversed(tracing.tracer().graph.nodes):
            if new is last:
                break
            new.meta.pop("nn_module_stack", None)
            new.meta |= meta
        return result

    def _run_transform(self, node: Node, args: Any, is_plain: bool) -> Any:
        body, *inputs = args
        if is_plain and (lowered := transforms.without_vmap(body, inputs)) is not None:
            return Interpreter(lowered).run(*inputs)
        body.meta[MODES] = Modes.current()
        return self._run_opaque(node, args)

    def _run_opaque(self, node: Node, arguments: Any) -> Any:
        tensors = [x for x in trees.tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        proxy = tracing.tracer().create_proxy(
            node.op, node.target, map_arg(node.args, self._proxy), map_arg(node.kwargs, self._proxy)
        )

        def distinct(x: torch.Tensor) -> torch.Tensor:  # or the argument's later users would follow
            return x.view_as(x) if any(x is argument for argument in tensors) else x

        with tracing.untraced():
            with Watch() as watch:
                result = super().run_node(node)
            if result is None:  # as from a user's Triton kernel, whose writes are not operators
                watch.assume_written(tensors)
            results = [x for x in trees.tree_leaves(result) if isinstance(x, torch.Tensor)]
            if results:
                result = trees.tree_map_only(torch.Tensor, distinct, result)
        foreign = watch.foreign or operators.is_hook(node.target)
        proxy.node.meta |= {OPAQUE: True, WRITES: watch.written, FOREIGN: foreign}
        proxy.node.meta[LEARNS] = any(x.requires_grad for x in results)
        tracing.bind(trees.tree_map_only(transforms.Escaped, lambda _: None, result), proxy)
        self.proxies[node] = proxy
        return result

    def _proxy(self, node: Node) -> Any:
        tracer, x = tracing.tracer(), self.env[node]
        if isinstance(x, GraphModule):
            name = tracer.get_fresh_qualname("body")
            tracer.root.register_module(name, x)
            return tracer.create_proxy("get_attr", name, (), {})
        if node in self.proxies and not isinstance(x, torch.Tensor):
            return self.proxies[node]
        return trees.tree_map(tracer.unwrap_proxy, x)
