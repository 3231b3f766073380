"""A Transformer classifier with hand-written attention. It knows nothing of attn_rewrite."""

import math

import torch
from torch import Tensor, nn

PAD = 0


class Attention(nn.Module):
    def __init__(self, d_model: int, n_heads: int, dropout: float) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.project = nn.Linear(d_model, 3 * d_model)
        self.output = nn.Linear(d_model, d_model)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / math.sqrt(q.size(-1))
        weights = scores.masked_fill(padding[:, None, None], -1e9).softmax(-1)
        return self.output((self.dropout(weights) @ v).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, d_model: int, n_heads: int, d_ff: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(d_model)
        self.attention = Attention(d_model, n_heads, dropout)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(d_model), nn.Linear(d_model, d_ff), nn.GELU(), nn.Linear(d_ff, d_model)
        )

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        x = x + self.attention(self.norm(x), padding)
        return x + self.feed_forward(x)


class Classifier(nn.Module):
    def __init__(
        self,
        vocab_size: int,
        max_seq_len: int,
        classes: int,
        d_model: int = 512,
        n_heads: int = 8,
        num_layers: int = 6,
        d_ff: int = 2048,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, d_model)
        self.positions = nn.Parameter(0.02 * torch.randn(max_seq_len, d_model))
        self.layers = nn.ModuleList(
            Layer(d_model, n_heads, d_ff, dropout) for _ in range(num_layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(d_model), nn.Linear(d_model, classes))

    def forward(self, input_ids: Tensor) -> Tensor:
        padding = input_ids == PAD
        x = self.tokens(input_ids) + self.positions[: input_ids.size(1)]
        for layer in self.layers:
            x = layer(x, padding)
        real = ~padding[..., None]
        return self.head((x * real).sum(1) / real.sum(1))
