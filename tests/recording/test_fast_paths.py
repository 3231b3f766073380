"""PyTorch's transformer modules take under `fuse` the path that they take without it."""

import pytest
import torch
from torch import nn

from tests.support import Fused, largest_allocation

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors")


def layer():
    return nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()


class Subclassed(nn.TransformerEncoder):
    def forward(self, x, padding):
        return super().forward(x, src_key_padding_mask=padding)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(layer(), 2)

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)


def in_a_function():
    model = Wrapper().eval()
    return lambda x, padding: model(x, padding)


MODELS = {
    "module": lambda: Wrapper().eval(),
    "subclass": lambda: Subclassed(layer(), 2).eval(),
    "function": in_a_function,
}


@pytest.mark.parametrize("n", [10, 512])
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@torch.no_grad()
def test_the_encoder_keeps_its_zeros_at_padded_positions(make, n):
    fused = Fused(make(), strict=True)
    args = torch.randn(2, n, 32), torch.arange(n) >= torch.tensor([[n], [n // 3]])
    for _ in range(3):
        assert not fused.matches_eager(*args)(*args)[1, -1].any()
    assert [site.verified for site in fused.sites] == [True] * (n > 10)
    assert n == 10 or largest_allocation(lambda: fused(*args)) < n * n * 4


@torch.no_grad()
def test_a_layer_reads_a_float_mask_as_its_fast_path_does():
    fused, mask = Fused(layer(), strict=True), torch.randn(512, 512).tril(-1)
    assert fused.matches_eager(torch.randn(2, 512, 32), mask).sites[0].verified


@pytest.mark.parametrize("needs_weights", [False, True])
@torch.no_grad()
def test_an_empty_sequence_is_as_in_multihead_attentions_fast_path(needs_weights):
    module = nn.MultiheadAttention(32, 2, batch_first=True).eval()
    fused = Fused(lambda x, padding: module(x, x, x, padding, needs_weights), strict=True)
    fused.matches_eager(torch.randn(2, 512, 32), torch.arange(512) >= torch.tensor([[400], [0]]))
    assert fused.sites[0].verified
