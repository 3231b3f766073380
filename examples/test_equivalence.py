"""Guarding a model in its own test suite. Runs on a GPU when there is one.

pytest examples/test_equivalence.py
"""

import pytest
import torch

import attn_rewrite
from examples.standard_attention import StandardAttention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_attention_matches_eager(dtype):
    torch.manual_seed(0)
    model = StandardAttention(d_model=128, n_heads=4).to(DEVICE, dtype)
    x = torch.randn(2, 200, 128, device=DEVICE, dtype=dtype)
    padding = torch.arange(200) >= torch.tensor([[200], [120]])

    attn_rewrite.assert_equivalent(model, x, padding_mask=padding.to(DEVICE))


def test_long_inputs_fit_a_24_gb_card():
    inspector = attn_rewrite.Inspector(device="cuda", train=True, budget="24GB", measure=False)

    report = inspector.inspect(StandardAttention(), torch.zeros(8, 128, 512))

    assert report.budget.original_length < 8192 < report.budget.rewritten_length
