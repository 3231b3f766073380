"""ATen operators and their schemas."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch.fx import Node

no_autocast = torch._C._DisableAutocast
no_autograd = torch._C._AutoDispatchBelowAutograd  # a tenth of the cost of no_grad
cpu_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
safe_softmax = torch.ops.aten._safe_softmax.default
assert_metadata = torch.ops.aten._assert_tensor_metadata.default
assert_async = torch._assert_async  # raises at once on a CPU
sdpa_backend: Callable[..., int] = torch._fused_sdp_choice
encoder_layer: Callable[..., torch.Tensor] = torch._transformer_encoder_layer_fwd
native_self_attention: Callable[..., Any] = torch._native_multi_head_attention
nested_from_mask = torch._nested_tensor_from_mask
nested_sizes = torch.Tensor._nested_tensor_size
NATIVE_ATTENTION = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
read_scalar = torch.ops.aten._local_scalar_dense.default
enter_autocast, exit_autocast = torch.amp._enter_autocast, torch.amp._exit_autocast


def schema(target: object) -> torch.FunctionSchema | None:
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


def call_by_name(op: Any, args: Mapping[str, Any]) -> Any:
    """Call an ATen op with every argument in its schema."""
    named = _keywords(op)
    return op(*(x for k, x in args.items() if k not in named), **{k: args[k] for k in named})


@cache
def _keywords(op: Any) -> set[str]:
    return {arg.name for arg in op._schema.arguments if arg.kwarg_only}


def out_of_place(op: Any) -> Any:
    """The ATen op that gives what `op` gives and writes nothing. None if there is none."""
    found = schema(op)
    if found is None or op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    if not found.is_mutable:
        return op
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet, names = (
        getattr(torch.ops.aten, name, None),
        [(a.name, str(a.type)) for a in found.arguments],
    )
    twins = (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
    alike = (x for x in twins if [(a.name, str(a.type)) for a in x._schema.arguments] == names)
    return next((x for x in alike if not x._schema.is_mutable), None)


def is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags


def returns_first_argument(op: Any) -> bool:
    arguments = op._schema.arguments
    return len(op._schema.returns) == 1 and bool(arguments) and arguments[0].is_write


def is_aten(target: object) -> bool:
    is_op = isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return is_op and str(target).startswith(("aten.", "attn_rewrite.dropout"))


def version(x: torch.Tensor) -> int:
    """Changes when `x` is written in a way that autograd sees."""
    return x._version


def is_foreign(op: Any) -> bool:
    """Whether `op` runs code other than PyTorch's and ours. A higher-order operator may."""
    known = op.namespace in ("aten", "prim", "prims", "profiler", "attn_rewrite")
    return not (known or is_collective(op))


def is_custom_function(target: object) -> bool:
    return getattr(target, "__name__", None) == "autograd_function_apply"


def is_hook(target: object) -> bool:
    """Whether `target` registers a gradient hook, and returns its tensor."""
    return getattr(target, "__name__", target) == "register_hook"


def is_collective(op: Any) -> bool:
    return "c10d" in op.namespace or op.namespace == "_dtensor"


def nesting_change(node: Node) -> int:
    """1 if `node` enters grad, vmap, jvp or forward-mode AD, -1 if it leaves one, or else 0."""
    name = getattr(node.target, "__name__", "")
    if name.endswith(("_increment_nesting", "_enter_dual_level")):
        return 1
    return -1 if name.endswith(("_decrement_nesting", "_exit_dual_level")) else 0


def is_vmap_call(node: Node) -> bool:
    """Whether `node` is one of the calls that `vmap` makes around its function."""
    name = getattr(node.target, "__name__", "")
    others = ("lazy_load_decompositions", "_add_batch_dim", "_remove_batch_dim")
    return name.startswith("_vmap_") or name in others


def is_pullback(node: Node) -> bool:
    """Whether `node` is torch.func's backward pass. That of `vjp` runs after its transform ends."""
    return getattr(node.target, "__name__", "") == "_autograd_grad"


def is_wrapper(x: object) -> bool:
    """Whether `x` is a tensor that one of torch.func's transforms has wrapped."""
    return isinstance(x, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(x)


def checkpoint_op() -> Callable[..., Any]:
    from torch._higher_order_ops.wrap import tag_activation_checkpoint

    return tag_activation_checkpoint
