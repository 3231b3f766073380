"""A dropout rate that a graph takes as a tensor, so that one rewrite serves every rate."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import attn_rewrite
from attn_rewrite.kernels.dropout import seeded_dropout
from tests.support import qkv

WEIGHTS = {
    "tiled": torch.softmax,
    "cpu": torch.softmax,
    "triton": torch.softmax,
    "chunked": lambda scores, dim: scores.softmax(dim).cumsum(dim),
}


@pytest.mark.parametrize("kernel", WEIGHTS)
def test_every_rate_gives_the_mask_of_its_float(kernel):
    def attention(q, k, v, p, seed):
        return seeded_dropout(WEIGHTS[kernel](q @ k.mT / 3, -1), p, True, seed) @ v

    device = "cuda" if kernel == "triton" and torch.cuda.is_available() else "cpu"
    inputs, seed = [x.to(device) for x in qkv(70, batch=(1, 2))], torch.tensor(5, device=device)
    examples = *inputs, torch.tensor(0.5, dtype=torch.float64), seed
    traced = make_fx(attention, pre_dispatch=True)(*examples)
    options = {} if kernel == "chunked" else {"kernel": kernel}
    rewritten, report = attn_rewrite.rewrite(traced, examples, **options)
    (site,) = report.sites
    assert (site.kernel, site.verified, "dropout" in site.recognised) == (kernel, True, True)
    for p in 0.1, 0.75:
        got = rewritten(*inputs, torch.tensor(p, dtype=torch.float64), seed)
        want, grad = attention(*inputs, p, seed), torch.randn_like(got)
        results = ((x, *torch.autograd.grad(x, inputs, grad)) for x in (got, want))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
