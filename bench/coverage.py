"""Which library models lose their scores, and how much memory that saves.

    python -m bench.coverage docs/models.md

Rewrites the table between `<!-- coverage -->` and `<!-- /coverage -->`. Needs transformers.
"""

import argparse
import contextlib
import copy
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from tabulate import tabulate
from torch import Tensor, nn

import attn_rewrite
from attn_rewrite.internals import allocator

LENGTH = 1024
SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 64}
ENCODER = SMALL | {"intermediate_size": 64, "max_position_embeddings": LENGTH + 2}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 128}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
TEXT: dict[str, dict[str, Any]] = {
    "bert": ENCODER,
    "deberta": ENCODER | RELATIVE,
    "deberta-v2": ENCODER | RELATIVE | {"position_buckets": 16, "share_att_key": True},
    "xlnet": {"d_model": 64, "n_layer": 1, "n_head": 4, "d_inner": 64, "vocab_size": 64},
    "t5": {
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 64,
        "num_layers": 1,
        "num_heads": 4,
        "vocab_size": 64,
    },
    "gpt2": SMALL,
    "gptj": SMALL | {"rotary_dim": 8},
    "gpt_neox": ENCODER,
    "opt": SMALL | {"ffn_dim": 64, "word_embed_proj_dim": 64},
    "bloom": SMALL,
    "falcon": SMALL,
    "llama": DECODER,
    "mistral": DECODER,
    "gemma2": DECODER,
    "gpt_oss": DECODER | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "diffllama": DECODER,
}
Case = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]


def _library(kind: str, settings: dict[str, Any]) -> nn.Module:
    config = transformers.AutoConfig.for_model(kind, pad_token_id=0, use_cache=False, **settings)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    return model.encoder if kind == "t5" else model


def case(name: str) -> Case:
    real, x = torch.arange(LENGTH) < torch.tensor([[LENGTH], [768]]), torch.randn(2, LENGTH, 64)
    if name in TEXT:
        return (
            _library(name, TEXT[name]),
            (torch.randint(1, 64, real.shape),),
            {"attention_mask": real.long()},
        )
    if name == "vit":
        return (
            _library(name, ENCODER | {"image_size": 128, "patch_size": 4}),
            (torch.randn(2, 3, 128, 128),),
            {},
        )
    if name == "wav2vec2-conformer":
        return _library(name, ENCODER | {"layerdrop": 0.0}).encoder, (x,), {}
    if name == "nn.MultiheadAttention":
        return (
            nn.MultiheadAttention(64, 4, batch_first=True),
            (x, x, x),
            {"key_padding_mask": ~real},
        )
    return (
        nn.TransformerEncoderLayer(64, 4, 64, batch_first=True),
        (x,),
        {"src_key_padding_mask": ~real},
    )


NAMES = [*TEXT, "vit", "wav2vec2-conformer", "nn.MultiheadAttention", "nn.TransformerEncoderLayer"]
WAYS: dict[str, Callable[[nn.Module], Any]] = {
    "inductor": torch.compile,
    "ours": lambda model: torch.compile(model, backend="attn_rewrite"),
    "fuse": attn_rewrite.fuse,
}


def allocations(model: Any, args: Any, kwargs: Any) -> tuple[int, int]:
    """The largest allocation and the peak of one training step."""

    def step() -> None:
        out = model(*args, **kwargs)
        (out if isinstance(out, Tensor) else out[0]).sum().backward()

    for _ in range(2):  # a model may cache something, and compile again
        step()
    with allocator.cpu_allocations() as changes:
        step()
    return max(changes), max(itertools.accumulate(changes))


def row(name: str) -> list[str]:
    model, *call = case(name)
    largest, peak = allocations(model.train(), *call)
    cells = [name, f"{peak / 2**20:.0f}"]
    for way in WAYS.values():
        torch.compiler.reset()
        cells.append("fails")
        with contextlib.suppress(torch._dynamo.exc.TorchDynamoException):
            found = allocations(way(copy.deepcopy(model)), *call)
            mark = "**" * (found[0] <= 0.6 * largest)
            cells[-1] = f"{mark}{found[1] / 2**20:.0f}{mark}"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("page", type=Path)
    page = parser.parse_args().page
    rows = [row(name) for name in NAMES]
    counts = [sum("**" in cells[n] for cells in rows) for n in range(2, 2 + len(WAYS))]
    rows.append(["without stored scores", "0", *(f"{n} of {len(NAMES)}" for n in counts)])
    table = tabulate(rows, ["model", "eager", *WAYS], "github", disable_numparse=True)
    marked = r"(?<=<!-- coverage -->\n).*(?=<!-- /coverage -->)"
    page.write_text(re.sub(marked, f"{table}\n", page.read_text(), flags=re.S))
    print(table)


if __name__ == "__main__":
    main()
