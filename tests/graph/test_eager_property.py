"""Generated eager programs under `fuse`. ATTN_REWRITE_SEEDS=start:stop runs more of them."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from attn_rewrite.rewriting import FAULTS
from tests.graph import eager_programs
from tests.graph.programs import SEEDS
from tests.support import TOLERANCE, Fused, assert_close, layout, magnitude

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::FutureWarning")

CALLS = 4  # `fuse` learns from the first calls, and may run the later ones another way
FIRST_THIRD = SEEDS[: len(SEEDS) // 3 + 1]  # unlike a stride, this meets every template in turn


def seeded_inputs(program, n):
    """q, k and v for the nth call. They, and the random state after them, depend only on n."""
    torch.manual_seed(n)
    shape, dtype = program.shape, program.dtype
    return [torch.randn(shape, dtype=dtype, requires_grad=program.train) for _ in "qkv"]


def forward(call, program, n):
    """(inputs, outputs) of the nth call."""
    inputs = seeded_inputs(program, n)
    with torch.set_grad_enabled(program.train):
        return inputs, [x for x in tree_leaves(call(*inputs)) if x is not None]


def cotangent(x):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x.dtype)


def finish(model, inputs, outputs):
    """Run backward, and return by name the lists of tensors that a user could then look at."""
    model.zero_grad()
    roots = [x for x in outputs if x.requires_grad]
    torch.autograd.backward(roots, [cotangent(x) for x in roots])
    seen = {
        "outputs": outputs,
        "gradients": [x.grad for x in (*inputs, *model.parameters())],
        "retained gradients": [x.grad for x in model.retained],
        **{name: tree_leaves(kept) for name, kept in model.seen.items()},
    }
    model.retained.clear()
    return seen


def run_in_turn(call, model, program):
    return [finish(model, *forward(call, program, n)) for n in range(CALLS)]


def run_forwards_first(call, model, program):
    """Whatever `fuse` learns, it learns between a forward and its recomputation."""
    calls = [forward(call, program, n) for n in range(CALLS)]
    return [finish(model, *pending) for pending in calls]


def assert_same(got_calls, want_calls, tolerance):
    for n, (got, want) in enumerate(zip(got_calls, want_calls, strict=True)):
        assert got.keys() == want.keys()
        assert [(layout(x), x.requires_grad) for x in got["outputs"]] == [
            (layout(x), x.requires_grad) for x in want["outputs"]
        ]
        for name in want:
            print(f"call {n}: {name}")
            assert [x is None for x in got[name]] == [x is None for x in want[name]]
            pairs = [(a, b) for a, b in zip(got[name], want[name], strict=True) if b is not None]
            # A gradient that cancels to zero keeps the rounding error of its terms.
            scale = max((magnitude(b) for _, b in pairs), default=0) * (name == "gradients")
            for a, b in pairs:
                assert_close(a, b, tolerance, scale)


def run_fused(program, run=run_in_turn, at_any_size=True, **settings):
    """(what each call showed, the sites)"""
    print(program.source, program.shape, program.dtype, f"train={program.train}")
    model = program.model(**settings)
    fused = Fused(model, at_any_size=at_any_size)
    calls = run(fused, model, program)
    # Verification would turn a fault of the matcher into eager's result, and so hide it.
    assert [site.reason for site in fused.sites if site.code in FAULTS] == []
    if program.fusable:
        assert any(site.rewritten for site in fused.sites), [x.reason for x in fused.sites]
    return calls, fused.sites


def run_eager(program, run=run_in_turn, **settings):
    model = program.model(**settings)
    return run(model, model, program)


@pytest.mark.parametrize("seed", FIRST_THIRD)
@pytest.mark.parametrize("generate", [eager_programs.with_a_loop, eager_programs.with_hooks])
def test_program_matches_eager(generate, seed):
    program = generate(seed)
    want = run_eager(program)
    assert_same(run_fused(program)[0], want, TOLERANCE[program.dtype])


@pytest.mark.parametrize("seed", FIRST_THIRD)
def test_program_without_attention_is_exactly_eager(seed):
    program = eager_programs.without_attention(seed)
    want = run_eager(program)
    got, sites = run_fused(program, at_any_size=False)
    assert_same(got, want, tolerance=0)
    assert [site for site in sites if site.rewritten] == []


def assert_backward_has_forwards_masks(calls, program):
    """The output is linear in v, so <v.grad, v> = <out, cotangent> if both dropped the same."""
    for n, seen in enumerate(calls):
        _, _, v = seeded_inputs(program, n)
        (out,), v_grad = seen["outputs"], seen["gradients"][2]
        terms = out * cotangent(out)
        assert_close((v_grad * v).sum(), terms.sum(), TOLERANCE[program.dtype], magnitude(terms))


@pytest.mark.parametrize("seed", FIRST_THIRD)
def test_checkpoint_recomputes_its_forward(seed):
    program = eager_programs.with_checkpoints(seed)
    run = run_forwards_first if seed % 2 else run_in_turn
    assert_backward_has_forwards_masks(run_eager(program, run, CHECKPOINTED=True), program)
    checkpointed, _ = run_fused(program, run, CHECKPOINTED=True)
    assert_backward_has_forwards_masks(checkpointed, program)
    stored, _ = run_fused(program, run, CHECKPOINTED=False)
    assert_same(checkpointed, stored, TOLERANCE[program.dtype])
