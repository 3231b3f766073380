"""Every private PyTorch API that the package uses."""

import contextlib
import math
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.fx import GraphModule, Node, Proxy
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.experimental.symbolic_shapes import statically_known_true as known
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as real_tensors
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_subclass
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = [
    "FakeTensorMode",
    "FloorDiv",
    "TorchDispatchMode",
    "is_fake",
    "is_subclass",
    "known",
    "real_tensors",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]

# Operators

no_autocast = torch._C._DisableAutocast
cpu_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
softmax_backward = torch._softmax_backward_data
safe_softmax = torch.ops.aten._safe_softmax.default
assert_metadata = torch.ops.aten._assert_tensor_metadata.default
sdpa_backend: Callable[..., int] = torch._fused_sdp_choice
enter_autocast, exit_autocast = torch.amp._enter_autocast, torch.amp._exit_autocast


def schema(target: object) -> torch.FunctionSchema | None:
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


def call_by_name(op: Any, args: Mapping[str, Any]) -> Any:
    """Call an ATen op with every argument in its schema."""
    named = {arg.name for arg in op._schema.arguments if arg.kwarg_only}
    return op(*(x for k, x in args.items() if k not in named), **{k: args[k] for k in named})


def is_aten(target: object) -> bool:
    is_op = isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return is_op and str(target).startswith("aten.")


def version(x: torch.Tensor) -> object:
    """Changes when `x` is written. Inference tensors keep no count, so theirs always changes."""
    return object() if x.is_inference() else x._version


def is_collective(op: Any) -> bool:
    return "c10d" in op.namespace or op.namespace == "_dtensor"


def is_function_transform(node: Node) -> bool:
    """Whether `node` enters torch.func's grad, vmap or jvp."""
    return getattr(node.target, "__name__", "").endswith("_increment_nesting")


def checkpoint_op() -> Callable[..., Any]:
    from torch._higher_order_ops.wrap import tag_activation_checkpoint

    return tag_activation_checkpoint


# Symbolic numbers


def symbolic(x: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    return x.node.expr


def has_hint(x: torch.SymInt) -> bool:
    return x.node.hint is not None


def hint(x: int | torch.SymInt) -> int:
    """The value on the example inputs, without a guard. One that depends on data counts as 1024."""
    if isinstance(x, int):
        return x
    return 1024 if x.node.hint is None else int(x.node.hint)


def specialised(x: torch.SymFloat | torch.SymBool) -> float | bool | None:
    """The present value, guarded. None if it depends on data, or Dynamo has seen it change.

    Under `dynamic=True` every float is symbolic from the start, so that says nothing of it.
    """
    floats = any(not symbol.is_integer for symbol in symbolic(x).free_symbols)
    if x.node.hint is None or (floats and torch._dynamo.config.assume_static_by_default):
        return None
    return symbolic_shapes.guard_scalar(x)


def is_contiguous(x: torch.Tensor) -> bool:
    """Without a guard."""
    return torch._prims_common.is_contiguous_or_false(x)


class _Arithmetic(PythonReferenceAnalysis):
    """Fills in the operations that the base class leaves to sympy."""

    int_truediv = staticmethod(operator.truediv)

    @staticmethod
    def trunc_to_int(x: Any, dtype: torch.dtype) -> Any:
        return math.trunc(x)


def evaluate(size: Any, symbols: Mapping[Any, Any]) -> Any:
    """A sympy expression's value, given ints or SymInts for its symbols."""
    return size if isinstance(size, int) else sympy_interp(_Arithmetic, dict(symbols), size)


# Tracing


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
    with mode, env.ignore_fresh_unbacked_symbols() if env else contextlib.nullcontext():
        return proxy_tensor.make_fx(lambda *args: function(*args), pre_dispatch=True)(*fakes)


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


# Compilers


def is_restart(error: Exception) -> bool:
    """Whether `error` asks Dynamo to capture the graph again."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def ddp_splitter() -> Any:
    """The DDPOptimizer that is compiling this graph as one piece of a larger one, if any."""
    module = sys.modules.get("torch._dynamo.backends.distributed")
    owners = (
        [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None)] if module else []
    )
    if module and any(isinstance(owner, module.SubmodCompiler) for owner in owners):
        return next(owner for owner in owners if isinstance(owner, module.DDPOptimizer))
    return None


def recapture_unsplit(splitter: Any) -> NoReturn:
    """Have Dynamo capture this one frame again, and hand it over whole."""
    splitter.bucket_bytes_cap = splitter.first_bucket_cap = sys.maxsize
    raise torch._dynamo.exc.TensorifyScalarRestartAnalysis  # the restart that a backend may ask for


def inductor(module: GraphModule, inputs: Sequence[Any], config: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches=config)


def aot_eager(module: GraphModule, inputs: Sequence[Any]) -> Any:
    return torch._dynamo.lookup_backend("aot_eager")(module, inputs)  # type: ignore[arg-type]


def inductor_options() -> list[str]:
    import torch._inductor

    return torch._inductor.list_options()


def inductor_mode(mode: str) -> dict[str, Any]:
    import torch._inductor

    return dict(torch._inductor.list_mode_options(mode))


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


# Inspection

NATIVE_ATTENTION = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
ITEM_LOG = "torch._dynamo.variables.tensor"  # where Dynamo warns of a break at `item()`
SOFTMAXES = ("_softmax", "_safe_softmax", *NATIVE_ATTENTION)
read_scalar = torch.ops.aten._local_scalar_dense.default


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` was given, if it made `model`."""
    return model._orig_mod if isinstance(model, torch._dynamo.OptimizedModule) else model


def is_fake_limit(error: Exception) -> bool:
    """Whether fake tensors raised `error` where real ones might have run."""
    module = type(error).__module__
    return module.startswith(("torch._subclasses", "torch.fx")) or "tensor subclass" in str(error)


def backend_error(error: BaseException) -> BaseException:
    """What a backend raised, from inside Dynamo's wrapping."""
    return getattr(error, "inner_exception", error)


@contextlib.contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """A list, filled on exit, of the bytes given out (positive) and taken back, in order."""
    from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

    # Unlike Kineto, this profiler leaves standard error alone.
    shapes = stacks = flops = modules = False
    flags = shapes, True, stacks, flops, modules
    config = ProfilerConfig(ProfilerState.CPU, *flags, _ExperimentalConfig())
    changes: list[int] = []
    torch.autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    events.sort(key=lambda event: threads[0][0].cpu_elapsed_us(event))
    changes += [event.cpu_memory_usage() for event in events]


@contextlib.contextmanager
def private_dynamo() -> Iterator[None]:
    """Compile without reading, filling or evicting the process's own Dynamo caches.

    Those caches hang on code objects, so functions that have one run a twin of their code.
    """
    import gc
    from types import FunctionType

    from torch._dynamo import convert_frame, eval_frame, pgo

    def compiled_code() -> dict[int, Any]:
        return {id(code): code for ref in convert_frame.input_codes.seen if (code := ref())}

    theirs = {
        key: code
        for key, code in compiled_code().items()
        if eval_frame._debug_get_cache_entry_list(code)
    }
    holders = gc.get_referrers(*theirs.values()) if theirs else []
    functions = {f: f.__code__ for f in holders if isinstance(f, FunctionType)}
    shapes_seen, pgo._CODE_STATE = pgo._CODE_STATE, None
    for function, code in functions.items():
        function.__code__ = code.replace()
    try:
        with torch._dynamo.config.patch(recompile_limit=256, accumulated_recompile_limit=4096):
            yield
    finally:
        for key, code in compiled_code().items():
            if key not in theirs:
                eval_frame.reset_code(code)
        for function, code in functions.items():
            function.__code__ = code
        pgo._CODE_STATE = shapes_seen
