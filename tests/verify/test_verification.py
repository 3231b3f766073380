"""Verification catches our own faults, and leaves no trace of having run."""

import dataclasses

import pytest
import torch
from torch import nn

from attn_rewrite.graph import pointwise, views
from attn_rewrite.kernels.tiled import kernel as tiled
from attn_rewrite.rewriting import UnfusedWarning
from attn_rewrite.verify import check
from attn_rewrite.verify.compare import compare
from tests.support import (
    Compiled,
    ages,
    assert_fused,
    break_kernels,
    largest_allocation,
    leaf,
    plain,
    qkv,
)


def wrong_output(problem):
    out, statistics = tiled.forward(problem)
    return out * 1.001, statistics


def wrong_last_row(problem):
    out, statistics = tiled.forward(problem)
    out[..., -1, :] = 0
    return out, statistics


def wrong_gradient(*args):
    grads = tiled.backward(*args)
    return dataclasses.replace(grads, k=grads.k * 1.01)


def crash(problem):
    raise RuntimeError("out of shared memory")


def assert_falls_back(function, *args, reason):
    compiled = Compiled(function, kernel="tiled")
    with pytest.warns(UnfusedWarning, match=reason) as caught:
        compiled.matches_eager(*args).matches_eager(*args)
    assert [w.category for w in caught].count(UnfusedWarning) == 1
    assert [site.rewritten for site in compiled.sites] == [False]


@pytest.mark.parametrize("budget", [check.BUDGET, 2**10], ids=["whole", "sampled"])
@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        ({"forward": wrong_output}, "output differs by 1.0e-03"),
        ({"forward": wrong_last_row}, "output differs"),
        ({"backward": wrong_gradient}, "gradient of k"),
        ({"forward": crash}, "out of shared memory"),
    ],
)
def test_a_wrong_kernel(monkeypatch, kernel, reason, budget):
    monkeypatch.setattr(check, "BUDGET", budget)
    break_kernels(monkeypatch, **kernel)
    assert_falls_back(plain, *qkv(), reason=reason)


@pytest.mark.parametrize("budget", [check.BUDGET, 2**10], ids=["whole", "sampled"])
def test_a_wrong_match(monkeypatch, budget):
    monkeypatch.setattr(check, "BUDGET", budget)
    monkeypatch.setitem(pointwise.RULES, "lt", pointwise.RULES["le"])  # off by one
    assert_falls_back(
        lambda q, k, v: (q @ k.mT).masked_fill(ages(37) < 0, -1e9).softmax(-1) @ v,
        *qkv(),
        reason="output differs",
    )


def test_a_match_that_loses_a_transpose(monkeypatch):
    monkeypatch.setitem(views.PERMUTATIONS, "permute", lambda n, dims: range(n))
    assert_falls_back(
        lambda q, k, v: (q @ k.mT).permute(1, 0, 2, 3).softmax(-1) @ v,
        *qkv(batch=(2, 2)),
        reason="output differs",
    )


def test_it_can_be_turned_off(monkeypatch):
    break_kernels(monkeypatch, forward=wrong_output)
    compiled, args = Compiled(plain, verify=False), qkv()
    torch.testing.assert_close(compiled(*args), plain(*args) * 1.001)
    assert [site.verified for site in compiled.sites] == [None]


def test_later_calls_pay_nothing(monkeypatch):
    calls = []
    break_kernels(monkeypatch, forward=lambda problem: calls.append(1) or tiled.forward(problem))
    compiled, args = Compiled(plain), qkv()
    for _ in range(3):
        compiled(*args)
    assert len(calls) == 1 + 3


def test_long_inputs_are_sampled_in_bounded_memory():
    def attention(q, k, v):
        hidden = torch.ones(4096, 4096, dtype=torch.bool).triu(1)
        return (q @ k.mT).masked_fill(hidden, -1e9).softmax(-1) @ v

    compiled, args = Compiled(attention), qkv(4096, batch=(4,))
    assert largest_allocation(lambda: compiled(*args)) < 4096 * 4096
    assert [(site.verified, site.sampled_rows) for site in compiled.sites] == [(True, 255)]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(12), nn.Dropout(0.5)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, cache):
        self.calls += 1
        cache[:, 0] += 1
        x = self.drop(self.norm(x + cache)) * self.calls
        return plain(x, x, x)


def test_state_and_random_numbers_are_untouched():
    def outcome(verify):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, cache = Stateful(), torch.zeros(2, 12, 8)
        compiled = Compiled(model, verify=verify)
        out = compiled(leaf(2, 12, 8), cache)
        assert [site.verified for site in compiled.sites] == [verify or None]
        assert all(p.grad is None for p in model.parameters())
        return out, cache, model.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(outcome(True), outcome(False), rtol=0, atol=0)


def test_large_scores_pass_by_the_float64_rule():
    q, k, v = qkv(200, width=64, dtype=torch.bfloat16)
    site = Compiled(plain, kernel="tiled")
    site((q * 8).detach(), k, v)
    assert site.sites[0].verified
    assert site.sites[0].error > 2 * torch.finfo(torch.bfloat16).eps
    assert_fused(plain, q, k, v)


@pytest.mark.parametrize(("ours", "accepted"), [(1.019, True), (0.981, True), (1.03, False)])
def test_an_error_up_to_twice_the_originals_is_accepted(ours, accepted):
    got, want, exact = ({"output": torch.tensor([x])} for x in (ours, 1.01, 1.0))
    assert compare(got, want, 1e-5, lambda: exact)[0] == accepted


@pytest.mark.parametrize("values", [(torch.nan, 1.0), (1.0, torch.nan)])
def test_nan_must_be_in_the_same_places(values):
    got, want = ({"output": torch.tensor([x, 1.0])} for x in values)
    assert not compare(got, want, 1e-5, lambda: want)[0]


def test_a_half_precision_table_is_judged_by_an_exact_sum():
    """Eager sums this gradient in bfloat16, and is the one that errs."""

    def attention(q, k, v, table):
        bias = torch.nn.functional.embedding(ages(600).clamp(-2, 2) + 2, table).permute(2, 0, 1)
        return (q @ k.mT + bias).softmax(-1) @ v

    compiled = Compiled(attention)
    compiled(*qkv(600, batch=(2,), dtype=torch.bfloat16), leaf(5, 2, dtype=torch.bfloat16))
    assert [site.verified for site in compiled.sites] == [True]


def with_empty_rows_zeroed(q, k, v, mask):
    return (q @ k.mT + mask).softmax(-1).nan_to_num() @ v


def mask_with_an_empty_row(row):
    """For the first batch entry only. Under a small budget the sample misses row 9."""
    mask = torch.zeros(2, 1, 37, 37)
    mask[0, :, row] = -torch.inf
    return mask


def nan_gradient(of, where):
    def backward(*args):
        grads = tiled.backward(*args)
        getattr(grads, of)[where] = torch.nan
        return grads

    return backward


@pytest.mark.parametrize("budget", [check.BUDGET, 2**10], ids=["whole", "sampled"])
@pytest.mark.parametrize("empty", [[], [9]], ids=["finite", "with_a_nan_row"])
@pytest.mark.parametrize(("of", "where"), [("q", ...), ("q", (0, 0, 10, 0)), ("k", 1), ("v", 0)])
def test_a_nan_that_only_the_kernel_has(monkeypatch, of, where, empty, budget):
    monkeypatch.setattr(check, "BUDGET", budget)
    break_kernels(monkeypatch, backward=nan_gradient(of, where))
    args = *qkv(), mask_with_an_empty_row(empty)
    assert_falls_back(with_empty_rows_zeroed, *args, reason=f"gradient of {of} .* is not finite")


def test_a_nan_row_outside_the_sample_is_no_fault(monkeypatch):
    monkeypatch.setattr(check, "BUDGET", 2**10)
    q, k, v, mask = *qkv(), mask_with_an_empty_row(9)
    assert assert_fused(with_empty_rows_zeroed, q, k, v, mask).sampled_rows == 3
    (dk,) = torch.autograd.grad(with_empty_rows_zeroed(q, k, v, mask).sum(), k)
    assert dk[0].isnan().all()


def finite_gradients(*args):
    grads = tiled.backward(*args)
    return dataclasses.replace(grads, k=grads.k.nan_to_num())


@pytest.mark.parametrize("backward", [finite_gradients, nan_gradient("k", 1)])
def test_the_tests_own_comparison_sees_where_gradients_are_nan(monkeypatch, backward):
    break_kernels(monkeypatch, backward=backward)
    compiled = Compiled(with_empty_rows_zeroed, verify=False)
    with pytest.raises(AssertionError, match="not close"):
        compiled.matches_eager(*qkv(), mask_with_an_empty_row(9))


def test_an_error_is_judged_by_more_than_one_draw():
    got, want, exact = ({"output": torch.tensor([x])} for x in (1.03, 1.001, 1.0))
    assert compare(got, want, 1e-5, lambda: exact, lambda _: [0.002, 0.02])[0]
    assert not compare(got, want, 1e-5, lambda: exact, lambda _: [0.002, 0.01])[0]


def test_a_gross_error_is_rejected_after_a_few_draws():
    got, want, exact = ({"output": torch.tensor([x])} for x in (2.0, 1.001, 1.0))
    draws = iter([0.001] * 100)
    assert not compare(got, want, 1e-5, lambda: exact, lambda _: draws)[0]
    assert len(list(draws)) > 90


def test_errors_that_span_orders_of_magnitude_are_all_read():
    got, want, exact = ({"output": torch.tensor([x])} for x in (2.0, 1.001, 1.0))
    assert compare(got, want, 1e-5, lambda: exact, lambda _: [1e-2, 1e-5] * 20 + [0.9])[0]
