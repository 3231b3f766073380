"""Generated programs against eager. ATTN_REWRITE_SEEDS=start:stop runs more of them.

In a long run, about one program in a hundred fails on a half-precision gradient that cancels to
almost nothing. Compare both sides with float64 before taking that for a fault: eager rounds too.
"""

import os

import pytest
import torch

from attn_rewrite.rewriting import FAULTS
from attn_rewrite.verify import check
from tests.graph.programs import generate
from tests.support import Compiled

SEEDS = range(*map(int, os.environ.get("ATTN_REWRITE_SEEDS", "0:120").split(":")))


def run(program, **options):
    print(program.source, [(list(x.shape), x.dtype) for x in program.args])
    compiled = Compiled(program.function, fullgraph=True, **options).matches_eager(*program.args)
    # Verification would turn a fault of the matcher into eager's result, and so hide it.
    assert [site.reason for site in compiled.sites if site.code in FAULTS] == []
    if program.fusable:
        assert [(site.verified, site.reason) for site in compiled.sites] == [(True, None)]


@pytest.mark.parametrize("seed", SEEDS)
def test_program(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(check, "BUDGET", 2**12)  # replay sampled rows
    run(generate(seed), dynamic=seed % 8 == 3, kernel="tiled" if seed % 3 == 0 else "auto")


@pytest.mark.parametrize("seed", SEEDS[::8])
def test_program_on_triton(seed):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("these programs make CPU tensors, which need the interpreter")
    run(generate(-seed - 1, (torch.float32, torch.float32, torch.float16)), kernel="triton")
