"""Whole models, with random weights."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import attn_rewrite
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

    model, ported, fused = build("eager"), build("sdpa"), attn_rewrite.fuse(build("eager"))
    for twin in ported, fused:
        twin.load_state_dict(model.state_dict(keep_vars=True), assign=True)  # one set of weights
    tokens = torch.randint(1000, (batch, length), device=device)
    mask = torch.ones_like(tokens)
    mask[-1, length * 3 // 4 :] = 0
    work = Work(partial(hidden, model), (tokens, mask), {"sdpa": partial(hidden, ported)})
    work.parameters, work.fused = tuple(model.parameters()), partial(hidden, fused)
    return work


def decoding(layers: int, length: int, dtype: torch.dtype, device: str, **sizes: int) -> Work:
    """GPT-2's logits for eight greedy tokens after a prompt."""
    import transformers

    config = transformers.GPT2Config(n_layer=layers, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model = model.to(device, dtype).eval()
    fused = attn_rewrite.fuse(copy.deepcopy(model))
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    settings |= {"output_logits": True, "return_dict_in_generate": True}

    def logits(model: Any, tokens: Tensor) -> Tensor:
        mask = torch.ones_like(tokens)
        return torch.cat(model.generate(tokens, attention_mask=mask, **settings).logits)

    tokens = torch.randint(1, 1000, (1, length), device=device)
    return Work(partial(logits, model), (tokens,), fused=partial(logits, fused))


def conformer(batch: int, length: int, dtype: torch.dtype, device: str) -> Work:
    """The attention layer of Wav2Vec2-Conformer, with 4 heads of 64 and relative positions."""
    from transformers.models.wav2vec2_conformer import modeling_wav2vec2_conformer as library

    config = library.Wav2Vec2ConformerConfig(hidden_size=256, num_attention_heads=4)
    config._attn_implementation = "eager"
    layer = library.Wav2Vec2ConformerSelfAttention(config).to(device, dtype).eval()
    x = torch.randn(batch, length, 256, dtype=dtype, device=device)
    positions = torch.randn(1, 2 * length - 1, 256, dtype=dtype, device=device)

    def attend(x: Tensor, positions: Tensor) -> Tensor:
        return layer(x, relative_position_embeddings=positions)[0]

    return Work(attend, (x, positions), parameters=tuple(layer.parameters()))
