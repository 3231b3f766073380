"""The code in docs/recipes.md gives eager's result, with its attention fused."""

import copy
import re
from pathlib import Path

import pytest
import torch

import attn_rewrite
from examples.standard_attention import StandardAttention

transformers = pytest.importorskip("transformers")
PAGE = (Path(__file__).parent.parent / "docs/recipes.md").read_text()
SNIPPETS = re.findall(r"```python\n(.*?)```", PAGE, re.S)
REWRITES = r"(?m)^(attn_rewrite\.fuse|model\.compile|program, report).*"


def given(folder, snippet):
    size = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "vocab_size": 64}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_key_value_heads=2, **size)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    tokens = torch.randint(3, 64, (2, 300))
    names = {"model": model, "tokens": tokens, "folder": folder}
    names |= {"block": StandardAttention(16, 2).eval(), "x": torch.randn(2, 30, 16)}
    if "Trainer" in snippet:
        pytest.importorskip("accelerate")
        names["dataset"] = [{"input_ids": x, "labels": x} for x in tokens]
        names["settings"] = {
            "max_steps": 3,
            "report_to": [],
            "save_strategy": "no",
            "use_cpu": True,
        }
    if "unet" in snippet:
        diffusers = pytest.importorskip("diffusers")
        blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
        unet = diffusers.UNet2DModel(block_out_channels=[32], layers_per_block=1, **blocks)
        for module in filter(lambda x: hasattr(x, "set_processor"), unet.modules()):
            module.set_processor(diffusers.models.attention_processor.AttnProcessor())
        names |= {"unet": unet, "latents": torch.randn(1, 3, 20, 20)}
    return names


def result(snippet, names):
    names = copy.deepcopy(names) | {"torch": torch, "transformers": transformers}
    exec(snippet, names := names | {"attn_rewrite": attn_rewrite})
    return getattr(names["result"], "training_loss", names["result"]), names.get("report")


@pytest.mark.parametrize("snippet", SNIPPETS, ids=range(len(SNIPPETS)))
def test_recipe(snippet, tmp_path):
    names, known = given(tmp_path, snippet), len(attn_rewrite.compiled_report().sites)
    want, _ = result(re.sub(REWRITES, "", snippet), names)
    got, report = result(snippet, names)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    sites = report.sites if report else attn_rewrite.compiled_report().sites[known:]
    assert {site.verified for site in sites} == {True}
