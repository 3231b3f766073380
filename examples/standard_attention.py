"""Multi-head attention as it is usually first written, with the whole score matrix in memory.

attn-rewrite inspect examples/standard_attention.py
"""

import math

import torch
from torch import nn


class StandardAttention(nn.Module):
    def __init__(self, d_model=512, n_heads=8, dropout=0.1):
        super().__init__()
        self.n_heads = n_heads
        self.query = nn.Linear(d_model, d_model)
        self.key = nn.Linear(d_model, d_model)
        self.value = nn.Linear(d_model, d_model)
        self.output = nn.Linear(d_model, d_model)
        self.dropout = nn.Dropout(dropout)

    def split_heads(self, x):
        return x.unflatten(-1, (self.n_heads, -1)).transpose(1, 2)

    def forward(self, x, padding_mask=None):
        """x is [batch, length, d_model]. padding_mask is [batch, length], True where hidden."""
        q = self.split_heads(self.query(x))
        k = self.split_heads(self.key(x))
        v = self.split_heads(self.value(x))

        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        if padding_mask is not None:
            scores = scores.masked_fill(padding_mask[:, None, None, :], -1e9)
        weights = self.dropout(scores.softmax(dim=-1))
        return self.output((weights @ v).transpose(1, 2).flatten(2))


if __name__ == "__main__":
    model = StandardAttention().eval()
    fused = torch.compile(model, backend="attn_rewrite")
    x = torch.randn(2, 1024, 512)
    with torch.no_grad():
        print(f"largest difference from eager: {(fused(x) - model(x)).abs().max():.1e}")
