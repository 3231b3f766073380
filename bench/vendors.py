"""The chip makers' CPU kernels, as peers for inference. Each is used if it is installed."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor


def ports(causal: bool, like: Tensor) -> dict[str, Any]:
    builders = {"zentorch": _zentorch, "openvino": _openvino}
    return {name: build(causal, like) for name, build in builders.items() if find_spec(name)}


def _zentorch(causal: bool, like: Tensor) -> Any:
    import zentorch  # noqa: F401

    attention = partial(torch.ops.zentorch.zentorch_sdpa, is_causal=causal)
    return lambda q, k, v: attention(q, k, v)[0]


def _openvino(causal: bool, like: Tensor) -> Any:
    import openvino
    from openvino import opset13

    kind = {torch.float32: openvino.Type.f32, torch.bfloat16: openvino.Type.bf16}[like.dtype]
    inputs = [opset13.parameter(list(like.shape), kind) for _ in "qkv"]
    model = openvino.Model(opset13.scaled_dot_product_attention(*inputs, causal=causal), inputs)
    settings = {"INFERENCE_PRECISION_HINT": kind, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()

    def shared(x: Tensor) -> Any:
        return openvino.Tensor(x.detach().view(torch.uint8).numpy(), openvino.Shape(x.shape), kind)

    def port(*qkv: Tensor) -> Tensor:
        for n, x in enumerate(qkv):
            request.set_input_tensor(n, shared(x))
        request.set_output_tensor(shared(out := torch.empty_like(like)))
        request.infer()
        return out

    return port
