"""What the LogSparse approximation does to a model that was not trained with it.

    python examples/gpt2_perplexity.py [text file]

The default text is the language reference that ships with Python, from its start.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoTokenizer

import attn_rewrite

MODEL = "openai-community/gpt2"
SETTINGS: dict[str, dict[str, Any]] = {
    "exact rewrite": {},
    "LogSparse": {"approximate": "logsparse"},
    "LogSparse, window 128": {"approximate": "logsparse", "logsparse_window": 128},
    "LogSparse, first 2 layers": {"approximate": "logsparse", "logsparse_modules": ["*.h.[01]"]},
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--length", type=int, default=1024, help="tokens in a passage")
    parser.add_argument("--passages", type=int, default=4)
    options = parser.parse_args()
    text = (
        options.text.read_text(encoding="utf-8-sig")
        if options.text
        else " ".join(" ".join(topics.values()).split())
    )
    wanted = options.length * options.passages
    tokens = AutoTokenizer.from_pretrained(MODEL)(
        text, truncation=True, max_length=wanted
    ).input_ids
    if len(tokens) < wanted:
        parser.error(f"the text has {len(tokens)} tokens, and these passages need {wanted}")
    passages = torch.tensor(tokens).view(-1, 1, options.length)
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager").eval()

    def perplexity(forward: Any) -> float:
        logits = (forward(x, use_cache=False).logits[0, :-1] for x in passages)
        losses = [
            torch.nn.functional.cross_entropy(y, x[0, 1:])
            for y, x in zip(logits, passages, strict=True)
        ]
        return torch.stack(losses).mean().exp().item()

    rows = [["eager", perplexity(model), 0.0]]
    for name, settings in SETTINGS.items():
        fused = torch.compile(
            model, backend="attn_rewrite", options={"compiler": "aot_eager", **settings}
        )
        result = perplexity(fused)
        layers = attn_rewrite.compiled_report().sites[-model.config.n_layer :]
        rows.append([name, result, sum(site.weight_lost or 0 for site in layers) / len(layers)])
    print(
        tabulate(
            rows, ["attention", "perplexity", "mean weight lost"], "github", ("", ".2f", ".0%")
        )
    )


if __name__ == "__main__":
    main()
