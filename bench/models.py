"""Whole models, with random weights."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.work import Work, each_backend
from examples.standard_attention import StandardAttention

# model type: what its config calls the longest input, and the number of layers
_CONFIG = {
    "gpt2": ("n_positions", "n_layer"),
    "bert": ("max_position_embeddings", "num_hidden_layers"),
    "t5": ("n_positions", "num_layers"),
}


def standard(batch: int, length: int, dtype: torch.dtype, device: str) -> Work:
    model = StandardAttention().to(device, dtype).eval()

    def ported(x: Tensor) -> Tensor:
        q, k, v = (model.split_heads(f(x)) for f in (model.query, model.key, model.value))
        return model.output(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    x = torch.randn(batch, length, 512, dtype=dtype, device=device)
    return Work(model, (x,), each_backend(ported, device), tuple(model.parameters()))


def transformer(
    kind: str, layers: int, batch: int, length: int, dtype: torch.dtype, device: str, **sizes: int
) -> Work:
    """The library's default size, in its hand-written mode, with its SDPA mode as the port."""
    import transformers

    settings = dict(zip(_CONFIG[kind], (length, layers), strict=True))
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **settings, **sizes)

    def build(attention: str) -> torch.nn.Module:
        auto = transformers.AutoModelForTextEncoding if kind == "t5" else transformers.AutoModel
        model = auto.from_config(copy.deepcopy(config), attn_implementation=attention)
        return model.to(device, dtype).eval()

    def hidden(model: torch.nn.Module, tokens: Tensor, mask: Tensor) -> Tensor:
        return model(tokens, attention_mask=mask)[0]

    model, ported = build("eager"), build("sdpa")
    ported.load_state_dict(model.state_dict(keep_vars=True), assign=True)  # one set of weights
    tokens = torch.randint(1000, (batch, length), device=device)
    mask = torch.ones_like(tokens)
    mask[-1, length * 3 // 4 :] = 0
    ports = {"sdpa": partial(hidden, ported)}
    return Work(partial(hidden, model), (tokens, mask), ports, tuple(model.parameters()))
