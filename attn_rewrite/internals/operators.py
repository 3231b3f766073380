"""ATen operators and their schemas."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

no_autocast = torch._C._DisableAutocast
no_autograd = torch._C._AutoDispatchBelowAutograd  # a tenth of the cost of no_grad
cpu_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
safe_softmax = torch.ops.aten._safe_softmax.default
assert_metadata = torch.ops.aten._assert_tensor_metadata.default
sdpa_backend: Callable[..., int] = torch._fused_sdp_choice
NATIVE_ATTENTION = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
SOFTMAXES = ("_softmax", "_safe_softmax", *NATIVE_ATTENTION)
read_scalar = torch.ops.aten._local_scalar_dense.default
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
