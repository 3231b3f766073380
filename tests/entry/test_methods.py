"""Every method, property and operator of a tensor acts on ours as it does in eager.

A fixed sample runs by default. ATTN_REWRITE_METHODS='*' runs every case, and a list of globs such
as 'resize* __i*' every case of those names.
"""

import contextlib
import fnmatch
import functools
import os
import zlib
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tests.entry.tensor_uses import USES
from tests.support import TOLERANCE, Compiled, Fused, ages, assert_close, layout, magnitude, qkv

pytestmark = pytest.mark.filterwarnings("ignore")  # many methods are deprecated or in beta

N = 24
SAMPLED_ONE_IN = 24
IN_PLACE_RESHAPES = "as_strided_ resize_ resize_as_ set_ squeeze_ swap*_ t_ transpose_ unsqueeze_"
AUTOGRAD_FLAGS = "backward data detach* grad grad_fn is_leaf register_* requires_grad* retain*"
ALWAYS_RUN = f"{IN_PLACE_RESHAPES} {AUTOGRAD_FLAGS}"


def softmax_of(q, k):
    return (q @ k.mT / 2).softmax(-1)


def with_mask(mask, q, k, v):
    scores = q @ k.mT / 2
    scores = scores.masked_fill(mask, -1e4) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1) @ v


def with_weights(weights, q, k, v):
    return weights @ v


# What is used inside the fused call: (how it is made, how attention goes on from it)
INSIDE = {
    "scores": (lambda q, k: q @ k.mT, lambda scores, q, k, v: scores.softmax(-1) @ v),
    "weights": (softmax_of, with_weights),
    # Softmax saves its result, so only these can be written in place and still have a gradient.
    "scaled weights": (lambda q, k: softmax_of(q, k) * 0.9, with_weights),
    "factory mask": (lambda q, k: torch.full((N, N), -2.0, dtype=q.dtype).triu(1), with_mask),
    "broadcast mask": (lambda q, k: torch.arange(N)[:, None] < torch.arange(N), with_mask),
    "broadcast distances": (lambda q, k: ages(N), with_mask),
}
RETURNED = ["returned by fuse", "returned by compile"]
SUBJECTS = [*INSIDE, *RETURNED]


@pytest.fixture(autouse=True)
def fresh_state():
    """Replaces the fixture that resets the compiler: all cases share two compilations."""


def attend(q, k, v):
    weights = softmax_of(q, k)
    return weights @ v, weights


@functools.cache
def compiled_attend():
    return Compiled(attend, verify=False)


def fuse_afresh(function):
    """`fuse` learns from earlier calls, so no two cases share one."""
    return Fused(function, at_any_size=True, verify=False)


def other_like(shape, dtype):
    generator = torch.Generator().manual_seed(2)
    values = torch.rand(shape, dtype=torch.float64, generator=generator)
    if dtype == torch.bool:
        return values > 0.4
    return values if dtype.is_floating_point else (4 * values + 0.8).long().clamp(min=1)


def use_inside(subject, use, other, q, k, v):
    """Attention goes on from the use's result if that fits, and otherwise from the subject."""
    make, finish = INSIDE[subject]
    x = make(q, k)
    result = use(x, other)
    kind = other.shape, other.dtype, torch.strided
    if isinstance(result, Tensor) and (result.shape, result.dtype, result.layout) == kind:
        return x, result, finish(result, q, k, v)
    if x.numel() == other.numel():
        return x, result, finish(x.reshape(other.shape), q, k, v)
    return x, result, None


def run_use(subject, use, inputs, rewritten):
    """The subject, the use's result, and attention's output."""
    if subject in INSIDE:
        example = INSIDE[subject][0](*inputs[:2])
        program = partial(use_inside, subject, use, other_like(example.shape, example.dtype))
        return (fuse_afresh(program) if rewritten else program)(*inputs)
    if rewritten:
        call = fuse_afresh(attend) if subject == "returned by fuse" else compiled_attend()
        out, weights = call(*inputs)
        assert type(weights) is not Tensor, "the weights were not deferred"
    else:
        out, weights = attend(*inputs)
    if subject == "returned by compile":
        out = out.detach()  # with any backend, its gradient does not pass through another result
    return weights, use(weights, other_like(weights.shape, weights.dtype)), out


def is_dense(x):
    return isinstance(x, Tensor) and x.layout == torch.strided


def values_of(x):
    """A real, dense copy of a tensor."""
    x = x.detach() if is_dense(x) else x.detach().to_dense()
    return torch.view_as_real(x.resolve_conj()).clone() if x.is_complex() else x.clone()


def describe(name, x):
    """What can be compared of any result, by name."""
    if isinstance(x, np.ndarray):
        x = torch.from_numpy(x)
    if isinstance(x, Tensor):
        facts = x.shape, x.dtype, x.layout, x.requires_grad, x.is_leaf
        strides = layout(x) if is_dense(x) else None
        return {f"{name}: facts": facts, f"{name}: strides": strides, name: values_of(x)}
    if isinstance(x, float):
        return {name: torch.tensor(x, dtype=torch.float64)}
    if isinstance(x, int | str | torch.dtype | torch.device | torch.layout | None):
        return {name: x}
    return {name: "an object"}


def backpropagate(tensors):
    generator = torch.Generator().manual_seed(1)
    roots = [x for x in tensors if is_dense(x) and x.requires_grad]
    cotangents = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in roots]
    torch.autograd.backward(roots, cotangents)


def observe(subject, use, train, backward, rewritten=False):
    """Everything that a user could see of one use, by name."""
    torch.manual_seed(0)
    inputs = [x.requires_grad_(train) for x in qkv(N, batch=(1, 2), width=4, dtype=torch.float64)]
    x, result, out = run_use(subject, use, inputs, rewritten)
    results = tree_leaves(result)
    seen = {"result is subject": result is x, **describe("output", out)}
    for n, part in enumerate(results):
        seen |= describe(f"result {n}", part)
    seen |= describe("subject", x)
    if backward:
        backpropagate([out, *results])
    for name, source in zip("qkv", inputs, strict=True):
        grad = torch.zeros_like(source) if source.grad is None else source.grad
        seen[f"gradient of {name}"] = grad
    seen["gradient of subject"] = x.grad if x.is_leaf or x.retains_grad else None
    # A write to the result shows in the subject if, and only if, they share memory.
    for part in results:
        if is_dense(part):
            part.detach().fill_(1)
        elif isinstance(part, np.ndarray):
            part.fill(1)
    return seen | {"subject after a write to the result": values_of(x)}


def accepted_by_eager(name, subject, train):
    """(the first use that eager accepts, whether backward works, what is seen), or None."""
    for use, backward in product(USES[name], (True, False)):
        with contextlib.suppress(Exception):
            return use, backward, observe(subject, use, train, backward)
    return None


def assert_same(got, want):
    assert got.keys() == want.keys()
    tensors = {name: x for name, x in want.items() if isinstance(x, Tensor)}
    facts = want.keys() - tensors.keys()
    assert {name: got[name] for name in facts} == {name: want[name] for name in facts}
    # A gradient that cancels to zero keeps the rounding error of its terms.
    scale = max(magnitude(x) for name, x in tensors.items() if name != "subject")
    for name, expected in tensors.items():
        print(name)
        actual, is_gradient = got[name], name.startswith("gradient")
        assert actual is not None
        if is_gradient:  # see the contract on NaN under a mask
            actual = actual.where(expected.isfinite(), expected)
        assert_close(actual, expected, TOLERANCE.get(expected.dtype, 0), scale * is_gradient)


def matches(name, globs):
    return any(fnmatch.fnmatchcase(name.split()[0], glob) for glob in globs.split())


def is_selected(name, subject, train):
    """The sample goes by a checksum, so that a new method in PyTorch changes no other case."""
    if globs := os.environ.get("ATTN_REWRITE_METHODS"):
        return matches(name, globs)
    checksum = zlib.crc32(f"{name} {subject} {train}".encode())
    return matches(name, ALWAYS_RUN) or checksum % SAMPLED_ONE_IN == 0


CASES = [
    pytest.param(name, subject, train, id=f"{name}-{subject}-{'train' if train else 'infer'}")
    for name, subject, train in product(USES, SUBJECTS, (False, True))
    if is_selected(name, subject, train)
]


@pytest.mark.parametrize(("name", "subject", "train"), CASES)
def test_use(name, subject, train):
    if accepted := accepted_by_eager(name, subject, train):
        use, backward, want = accepted
        assert_same(observe(subject, use, train, backward, rewritten=True), want)
        return
    refused = partial(observe, subject, USES[name][0], train, backward=False)
    with pytest.raises(Exception) as in_eager:
        refused()
    with pytest.raises(in_eager.type):
        refused(rewritten=True)


def test_eager_accepts_every_use_on_some_subject():
    """A name that fails here needs arguments of its own in tensor_uses.py."""
    cases = list(product(INSIDE, (False, True)))
    assert [x for x in USES if not any(accepted_by_eager(x, *case) for case in cases)] == []


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("subject", INSIDE)
def test_attention_on_an_unused_subject_is_rewritten(subject, train):
    """So the sweep meets recorded tensors, and not plain ones."""
    make, finish = INSIDE[subject]
    inputs = [x.requires_grad_(train) for x in qkv(N, batch=(1, 2), width=4, dtype=torch.float64)]
    fused = fuse_afresh(lambda q, k, v: finish(make(q, k), q, k, v)).matches_eager(*inputs)
    assert [site.rewritten for site in fused.sites] == [True]
