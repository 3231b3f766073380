"""Models from transformers, in their hand-written attention mode."""

import pytest
import torch

import attn_rewrite
from tests.support import Compiled, assert_close, assert_fused, largest_allocation

transformers = pytest.importorskip("transformers")

SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 64}
GROUPED = SIZE | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TINY = {
    "bert": SIZE | {"intermediate_size": 32, "max_position_embeddings": 1024} | NO_DROPOUT,
    "bloom": SIZE,
    "gemma2": GROUPED | {"sliding_window": 8},
    "gpt_oss": GROUPED | {"sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 8},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4, "vocab_size": 64},
}
TEXT = ["The river had risen in the night, and by morning the lower road was", "Two and two make"]


class Hidden(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        config = transformers.AutoConfig.for_model(kind, **TINY[kind], pad_token_id=0)
        model = transformers.AutoModel.from_config(config, attn_implementation="eager")
        self.model = model.encoder if kind == "t5" else model
        self.eval()

    def forward(self, tokens, mask):
        return self.model(tokens, attention_mask=mask, use_cache=False)[0]


def padded(n):
    return torch.randint(1, 64, (2, n)), (torch.arange(n) >= torch.tensor([[0], [n // 4]])).long()


@pytest.mark.parametrize("kind", TINY)
def test_every_layer_is_fused(kind):
    assert assert_fused(Hidden(kind), *padded(40), sites=2).module.startswith("model.")


@pytest.mark.parametrize("kind", ["bert", "mistral", "t5"])
@torch.no_grad()
def test_shared_masks_and_tables_are_not_stored(kind):
    compiled, args = Compiled(Hidden(kind)), padded(1024)
    compiled(*args)
    assert largest_allocation(lambda: compiled(*args)) < 1024 * 1024 * 4


def test_checkpointed_layers():
    model = Hidden("bert").train()
    model.model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_fused(model, *padded(40), sites=2)


def pretrained(auto, name, side="right"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = getattr(transformers, auto).from_pretrained(name, attn_implementation="eager")
    batch = tokenizer(TEXT, padding=True, return_tensors="pt", return_token_type_ids=False)
    return model.eval(), dict(batch)


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("auto", "name", "sites"),
    [
        ("AutoModelForCausalLM", "openai-community/gpt2", 12),
        ("AutoModelForMaskedLM", "distilbert/distilbert-base-uncased", 6),
        ("AutoModelForSeq2SeqLM", "google-t5/t5-small", 18),
    ],
)
@torch.no_grad()
def test_pretrained_logits(auto, name, sites):
    model, batch = pretrained(auto, name)
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = batch["input_ids"]
    compiled = Compiled(model, strict=True)
    got, want = compiled(**batch).logits, model(**batch).logits
    assert [site.verified for site in compiled.sites] == [True] * sites
    assert_close(got, want, 1e-5)
    assert torch.equal(got.argmax(-1), want.argmax(-1))


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("auto", "name", "side"),
    [
        ("AutoModelForCausalLM", "openai-community/gpt2", "left"),
        ("AutoModelForSeq2SeqLM", "google-t5/t5-small", "right"),
    ],
)
def test_pretrained_greedy_tokens(auto, name, side):
    model, batch = pretrained(auto, name, side)
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    want = model.generate(**batch, **settings)
    compiled = Compiled(model.forward, strict=True)
    model.forward = compiled.call
    before = len(attn_rewrite.compiled_report().sites)
    assert torch.equal(model.generate(**batch, **settings), want)
    sites = attn_rewrite.compiled_report().sites[before:]
    assert all(site.verified for site in sites)
    assert any(site.shape[-2] == 1 for site in sites)
