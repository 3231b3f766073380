import pytest
import torch
from torch import nn

from attn_rewrite.cli.inference import infer


def attend(x):
    return (x @ x.mT).softmax(-1) @ x


def heads_last(q, k, v):
    weights = torch.einsum("bqhd,bkhd->bhqk", q, k).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def heads_first(q, k, v, mask):
    return (q @ k.mT).masked_fill(mask, -1e9).softmax(-1) @ v


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(50, 8), nn.Embedding(200, 8)

    def forward(self, ids):
        return attend(self.words(ids) + self.positions(torch.arange(ids.shape[1])[None]))


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch, self.positions = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.zeros(64, 8))

    def forward(self, image):
        return attend(self.patch(image).flatten(2).mT + self.positions)


class Looping(nn.Linear):
    def forward(self, x):
        bias = torch.zeros(x.shape[1], 1)
        for position in range(len(bias)):
            bias[position] = position
        return attend(super().forward(x) + bias)


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: heads_last, [(2, 1024, 8, 64)] * 3),
        (lambda: heads_first, [(2, 8, 1024, 64)] * 3 + [(2, 1, 1, 1024)]),
        (Tokens, [(2, 128)]),
        (Patches, [(2, 3, 32, 32)]),
        (lambda: Looping(8, 8), [(2, 128, 8)]),
        (lambda: nn.MultiheadAttention(16, 2), [(1024, 2, 16)] * 3),
    ],
    ids=["heads last", "heads first", "few positions", "image", "loop", "sequence first"],
)
def test_the_inferred_input_suits_the_model(make, shapes):
    assert [spec.shape for spec in infer(make(), torch.float32).specs] == shapes
