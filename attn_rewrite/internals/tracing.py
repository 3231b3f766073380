"""Tracing to ATen, and the notes that Dynamo leaves on a graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.fx import GraphModule, Node, Proxy
from torch.fx.experimental import proxy_tensor


def fake_inputs(module: GraphModule, inputs: Sequence[Any]) -> tuple[FakeTensorMode, list[Any]]:
    """`inputs` as fake tensors, with the symbolic shapes that Dynamo gave them."""
    context = TracingContext.try_get()
    mode = detect_fake_mode(inputs) or FakeTensorMode(allow_non_fake_inputs=True)

    def fake(x: Any, placeholder: Node) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        if not is_fake(x):
            shapes = context.tensor_to_context.get(x) if context else None
            source = getattr(placeholder, "_dynamo_source", None)
            x = mode.from_tensor(
                x, symbolic_context=shapes, source=source, static_shapes=not shapes
            )
        # The compiler reuses these fakes, so tracing must not put them into an autograd graph.
        with mode:
            return x if x.requires_grad or not x.dim() else x.detach()

    return mode, list(map(fake, inputs, module.graph.find_nodes(op="placeholder")))


def copy_source(old: Node, new: Node) -> None:
    """Tell the compiler which of the user's values a placeholder is."""
    new.meta = {key: x for key, x in old.meta.items() if key != "example_value"} | new.meta
    if hasattr(old, "_dynamo_source"):
        new._dynamo_source = old._dynamo_source  # type: ignore[attr-defined]


def copy_sources(old: GraphModule, new: GraphModule) -> None:
    new.meta.update(old.meta)
    for attribute in ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"):
        if hasattr(old, attribute):
            setattr(new, attribute, getattr(old, attribute))
    if (sources := getattr(old, "_param_name_to_source", None)) is not None:
        from torch._dynamo.source import ConstantSource

        # Literal tensors have become buffers, and the compiler wants a source for every buffer.
        names = (name for name, _ in new.named_buffers(remove_duplicate=False))
        new._param_name_to_source = {name: ConstantSource(name) for name in names} | sources


def codegen(graph: torch.fx.Graph) -> Any:
    """How `graph` flattens its arguments and nests its results."""
    return graph._codegen


def trace(function: Callable[..., Any], fakes: Sequence[Any], mode: FakeTensorMode) -> GraphModule:
    """The ATen calls that `function` makes, before autograd, autocast or any decomposition."""
    env = mode.shape_env
    unbacked = env.ignore_fresh_unbacked_symbols() if env else contextlib.nullcontext()
    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    try:
        with mode, unbacked:
            return proxy_tensor.make_fx(lambda *args: function(*args), pre_dispatch=True)(*fakes)
    finally:  # an error inside a torch.func transform skips the node that leaves it
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)


def trace_below_transforms(function: Callable[..., Any], fakes: Sequence[Any]) -> GraphModule:
    """The ATen calls that reach the kernels, where `vmap` has become broadcasting.

    It is called during a `trace`, and leaves nothing in that.
    """
    with untraced(), torch.no_grad():
        # Fresh tensors, because the tracer would merge two arguments that are one object.
        fresh = [x.detach() if isinstance(x, torch.Tensor) else x for x in fakes]
        # With no table, `detach` would be traced as an alias, which lets the gradient through.
        return proxy_tensor.make_fx(lambda *args: function(*args), decomposition_table={})(*fresh)


def tracer() -> Any:
    """The tracer of the `trace` in progress."""
    mode = proxy_tensor.get_proxy_mode()
    assert mode is not None
    return mode.tracer


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    with proxy_tensor.disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
        yield


def bind(result: Any, proxy: Proxy) -> None:
    """Have the trace know the tensors in `result` as `proxy`."""
    proxy_tensor.track_tensor_tree(result, proxy, constant=None, tracer=tracer())
