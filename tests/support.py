"""Running a function through the backend, beside eager."""

import copy
import itertools
import math
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import attn_rewrite
from attn_rewrite.entry.fuse import fused
from attn_rewrite.kernels.registry import KERNELS
from attn_rewrite.options import Options
from attn_rewrite.report.report import Report
from attn_rewrite.verify import compare

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def qkv(n=37, keys=None, batch=(2, 3), width=8, dtype=torch.float32):
    return tuple(leaf(*batch, m, width, dtype=dtype) for m in (n, keys or n, keys or n))


def ages(n, keys=None):
    return torch.arange(n)[:, None] - torch.arange(keys or n)


def plain(q, k, v):
    return (q @ k.mT / 3).softmax(-1) @ v


class Compiled:
    """A compiled function that knows which sites the backend met on its behalf."""

    def __init__(self, function, *, dynamic=None, fullgraph=False, mode=None, **options):
        options = None if mode else {"compiler": "aot_eager", **options}
        self.function = function
        self.call = torch.compile(
            function,
            backend="attn_rewrite",
            dynamic=dynamic,
            fullgraph=fullgraph,
            mode=mode,
            options=options,
        )
        self.sites = []

    def __call__(self, *args, **kwargs):
        before = len(attn_rewrite.compiled_report().sites)
        try:
            return self.call(*args, **kwargs)
        finally:
            self.sites += attn_rewrite.compiled_report().sites[before:]

    def matches_eager(self, *args, tolerance=None):
        """Outputs, strides, gradients, and the arguments afterwards."""
        got = run(self, self.function, args)
        want = run(self.function, self.function, args)
        dtypes = [x.dtype for x in (*want[0], *tree_leaves(args)) if torch.is_tensor(x)]
        tolerance = tolerance or max(TOLERANCE.get(dtype, 0) for dtype in dtypes)
        halves = {torch.float16, torch.bfloat16}.intersection(dtypes)
        scale = max(map(magnitude, (*want[0], *want[1])), default=0) / 30
        rounding = compare.tolerance(halves, torch.device("cpu"))
        floor = rounding * compare.gradient_scale(
            {n: x.double() for n, x in enumerate((*want[0], *want[1]))}
        )
        for kind, least in enumerate((0, scale, 0)):
            for n, (a, b) in enumerate(zip(got[kind], want[kind], strict=True)):
                assert kind or layout(a) == layout(b)
                if kind == 1 and is_poisoned(args):  # a NaN under the mask need not spread
                    a = a.where(b.isfinite(), b)
                elif kind == 1 and halves and not b.isfinite().all():
                    # A step that overflows in eager's half precision need not, in a fused call.
                    exact = in_float64(self.function, args, 1)[kind][n]
                    a = torch.where(a.isfinite() & exact.isfinite() & ~b.isfinite(), b, a)
                try:
                    assert_close(a, b, tolerance, least)
                except AssertionError:
                    alike = halves and torch.equal(a.isfinite(), b.isfinite())
                    if not (alike and self.errs_as_eager(a, args, kind, n, rounding, floor)):
                        raise
        return self

    def errs_as_eager(self, got, args, kind, n, rounding, floor):
        """The contract's float64 rule, for `got`, which is result `n` of its kind."""

        def exact(args, seed=1):
            return in_float64(self.function, args, seed)[kind][n]

        def eager_error(args, seed=1):
            return compare.error(
                run(self.function, self.function, args, seed)[kind][n], exact(args, seed)
            )

        def expected_errors():
            yield eager_error(args)
            for draw in range(compare.NUDGES):
                yield eager_error(nudged(args, rounding, draw), seed=2 + draw)
                # A flash backward inherits the rounding of the stored output. Eager's does not.
                with stored_outputs_nudged(rounding, draw):
                    moved = run(self, self.function, args)[kind][n]
                yield compare.error(moved, got)

        ours = compare.error(got, exact(args))
        return ours <= floor or compare.is_within_twice(ours, expected_errors())


class Fused(Compiled):
    """As `Compiled`, through `fuse`."""

    def __init__(self, function, at_any_size=False, **options):
        report = Report()
        self.function, self.sites = attn_rewrite.unfuse(copy.deepcopy(function)), report.sites
        self.call = fused(function, Options.parse(options), report, at_any_size)
        if isinstance(function, torch.nn.Module):  # the unfused twin shares its parameters
            self.function.load_state_dict(function.state_dict(keep_vars=True), assign=True)

    def __call__(self, *args, **kwargs):
        return self.call(*args, **kwargs)


WAYS = {"compile": Compiled, "fuse": Fused}


def is_poisoned(args):
    """Whether an argument holds NaN or +inf. A mask's -inf is no poison."""
    floats = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.is_floating_point()]
    return any(not (x < math.inf).all() for x in floats)


def nudged(args, rounding, draw):
    """Nearby arguments, on which every rounding falls differently."""
    noise = torch.Generator().manual_seed(-1 - draw)

    def nudge(x):
        if not x.is_floating_point():
            return x
        return compare.nudged(x, rounding, noise).requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, nudge, args)


@contextmanager
def stored_outputs_nudged(rounding, draw):
    """Give each kernel's backward an output that is off by about its last place."""

    def backward(kernel, problem, out, *rest):
        return kernel.backward(problem, nudged(out, rounding, draw), *rest)

    changed = {name: x._replace(backward=partial(backward, x)) for name, x in KERNELS.items()}
    with mock.patch.dict(KERNELS, changed):
        yield


def in_float64(function, args, seed):
    def wide(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    function = (
        copy.deepcopy(function).double() if isinstance(function, torch.nn.Module) else function
    )
    return run(function, function, tree_map_only(torch.Tensor, wide, args), seed)


def run(call, function, args, seed=1):
    args = tree_map_only(torch.Tensor, copy.deepcopy, args)
    outputs = [x for x in tree_leaves(call(*args)) if torch.is_tensor(x)]
    tensors = [x for x in tree_leaves(args) if torch.is_tensor(x)]
    parameters = function.parameters() if isinstance(function, torch.nn.Module) else ()
    sources = [x for x in (*tensors, *parameters) if x.requires_grad]
    roots = [x for x in outputs if x.requires_grad]
    if not (roots and sources):
        return outputs, [], tensors
    generator = torch.Generator().manual_seed(seed)
    cotangents = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in roots]
    return outputs, torch.autograd.grad(roots, sources, cotangents, materialize_grads=True), tensors


def layout(x):
    return [
        stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1 and x.numel()
    ]


def magnitude(x):
    return x.detach().float().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0


def assert_close(got, want, tolerance, scale=0):
    # Kernels may flush subnormal weights, of which a result may sum hundreds.
    atol = max(tolerance * max(magnitude(want), scale), 2**10 * torch.finfo(torch.float32).tiny)
    torch.testing.assert_close(got, want, rtol=0, atol=atol, equal_nan=True)


def assert_fused(function, *args, sites=1, tolerance=None, **options):
    compiled = Compiled(function, **options).matches_eager(*args, tolerance=tolerance)
    outcomes = [(site.rewritten, site.reason) for site in compiled.sites]
    assert outcomes == [(True, None)] * sites, outcomes
    assert all(site.verified for site in compiled.sites) or options.get("verify") is False
    return compiled.sites[0] if sites else None


def assert_declined(function, *args, code, **options):
    (site,) = Compiled(function, **options).matches_eager(*args).sites
    assert (site.rewritten, site.code) == (False, code), site.reason
    assert site.line
    return site


def allocations(work):
    """The bytes that `work` allocates and frees, in order. Those freed are negative."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    return [x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]


def largest_allocation(work):
    return max(allocations(work))


def peak(work):
    return max(itertools.accumulate(allocations(work)))


def break_kernels(monkeypatch, **functions):
    """Give every kernel these functions in place of its own."""
    for name, kernel in KERNELS.items():
        monkeypatch.setitem(KERNELS, name, kernel._replace(**functions))
