"""Generated programs against eager. ATTN_REWRITE_SEEDS=start:stop runs more of them.

Half precision is judged by the contract's float64 rule.
"""

import copy

import pytest
import torch

from attn_rewrite.rewriting import FAULTS
from attn_rewrite.verify import check
from tests.graph.programs import SEEDS, generate
from tests.support import Compiled, Fused


def twice(call):
    """Two forwards with other values, on the same state, before one backward."""

    def both(q, k, v, *rest):
        return call(q, k, v, *rest), call(q * 0.5, k * -1, v * 2, *rest)

    return both


def run(program, way=Compiled, **options):
    print(program.source, [(list(x.shape), x.dtype) for x in program.args])
    rewritten = way(program.function, **options).matches_eager(*program.args)
    sites = list(rewritten.sites)
    # Verification would turn a fault of the matcher into eager's result, and so hide it.
    assert [site.reason for site in sites if site.code in FAULTS] == []
    if "state" in program.source:
        again = copy.copy(rewritten)
        again.function, again.call = twice(rewritten.function), twice(rewritten.call)
        again.matches_eager(*program.args)
    return sites


def run_compiled(program, **options):
    sites = run(program, fullgraph=True, **options)
    if program.fusable:
        assert [(site.verified, site.reason) for site in sites] == [(True, None)]
    elif program.linear:
        assert {(site.verified, site.reason) for site in sites} == {(True, None)}


@pytest.mark.parametrize("seed", SEEDS)
def test_program(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(check, "BUDGET", 2**12)  # replay sampled rows
    kernel = "tiled" if seed % 3 == 0 else "auto"
    run_compiled(generate(seed), dynamic=seed % 8 == 3, kernel=kernel)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_program_through_fuse(seed):
    program = generate(seed + 500_000)
    sites = run(program, Fused, at_any_size=True)
    (queries, width), keys = program.args[0].shape[2:], program.args[1].shape[2]
    if program.fusable and min(queries, keys) > 2 * max(width, 8):
        assert {(site.verified, site.reason) for site in sites} == {(True, None)}


@pytest.mark.parametrize("seed", SEEDS[::20])
def test_program_with_effects_through_inductor(seed):
    programs = (generate(10**6 + 100 * seed + n, (torch.float32,)) for n in range(100))
    run_compiled(next(x for x in programs if "state" in x.source), compiler="inductor")


@pytest.mark.parametrize("seed", SEEDS[::8])
def test_program_on_triton(seed):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("these programs make CPU tensors, which need the interpreter")
    dtypes = torch.float32, torch.float32, torch.float16
    run_compiled(generate(-seed - 1, dtypes), kernel="triton")
