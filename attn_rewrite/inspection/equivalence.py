"""The whole compiled model against eager: outputs and gradients."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.inspection.capture import Capture, compiled
from attn_rewrite.inspection.outside import uncaptured
from attn_rewrite.inspection.runs import random_state
from attn_rewrite.inspection.workload import Workload
from attn_rewrite.internals import dynamo
from attn_rewrite.options import Options
from attn_rewrite.report.data import SiteReport
from attn_rewrite.report.report import Report
from attn_rewrite.report.text import printable
from attn_rewrite.rewriting import FAULTS
from attn_rewrite.verify import compare
from attn_rewrite.verify.compare import Difference, difference

_DEPTH = 8  # a model's layers compound the rounding that one site is allowed


@dataclass(frozen=True)
class _Results:
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    random: bool


def check(workload: Workload, options: Options, tolerance: float | None) -> Report:
    """Raises AssertionError unless sites were rewritten and everything agrees."""
    __tracebackhide__ = True  # pytest then points at the user's own line
    want = _run(workload)
    breaks = dynamo.break_count()
    got, report, graphs = _run_compiled(workload, options)
    if graphs != 1 or breaks != dynamo.break_count():
        report.sites += uncaptured(workload, options)
    _assert_rewritten(report.sites, options.strict)
    if options.approximate:
        report.notes.append("Only the sites were compared: an approximation changes the results.")
        return report

    if want.random:  # fused dropout draws another stream, so compare with dropout off
        workload = replace(workload, mode=False)
        want, (got, calm, _) = _run(workload), _run_compiled(workload, options)
        _assert_rewritten(calm.sites, options.strict)
        if want.random and any("dropout" in site.recognised for site in calm.sites):
            report.notes.append("Only the sites were compared: dropout stays on in eval mode.")
            return report

    if tolerance is None:
        dtypes = [x.dtype for x in want.outputs.values()]
        dtypes += [getattr(torch, site.dtype) for site in report.sites if site.rewritten]
        tolerance = _DEPTH * compare.tolerance(dtypes, workload.device)
    # Layers compound the error of a large result, but add little noise to a gradient near zero.
    least = compare.gradient_scale(want.gradients) * 2 / _DEPTH
    outputs = _differences(got.outputs, want.outputs)
    for found in (
        outputs,
        _differences(got.gradients, want.gradients, least),
    ):
        worst = max(found, key=lambda x: x.error, default=None)
        if worst and worst.error > tolerance:
            headline = f"{worst}, beyond the tolerance of {tolerance:.1e}. The rewritten sites:"
            raise _failure(headline, [site for site in report.sites if site.rewritten])
    report.output_error = max((x.error for x in outputs), default=None)
    return report


def largest_difference(got: Mapping[str, Tensor], want: Mapping[str, Tensor]) -> float | None:
    """Among the floating-point outputs that both have."""
    names = [name for name, x in want.items() if x.is_floating_point() and name in got]
    alike = (name for name in names if got[name].shape == want[name].shape)
    return max((difference(name, got[name], want[name]).error for name in alike), default=None)


def _run_compiled(workload: Workload, options: Options) -> tuple[_Results, Report, int]:
    capture = Capture(replace(options, strict=False), compiles=True)
    with compiled(capture) as through:
        return _run(workload, through), capture.report, capture.graphs


def _run(workload: Workload, through: Callable[..., Any] | None = None) -> _Results:
    with workload.seeded():
        call = workload.instantiate()
        state = random_state(workload.device)
        outputs = call.forward(through)
        random = state != random_state(workload.device)
        roots = [x for x in outputs.values() if x.requires_grad and workload.train]
        found = call.backward(roots, compare.cotangents(roots))
    gradients = {f"the gradient of {name}": x for name, x in found.items()}
    return _Results({name: x.detach() for name, x in outputs.items()}, gradients, random)


def _differences(
    got: Mapping[str, Tensor], want: Mapping[str, Tensor], scale: float = 0.0
) -> list[Difference]:
    found = []
    for name, expected in want.items():
        actual = got[name] if name in got else torch.zeros_like(expected)
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            kinds = [f"{x.dtype} {list(x.shape)}" for x in (actual, expected)]
            raise AssertionError(printable(f"{name} is {kinds[0]}, and in eager {kinds[1]}"))
        if expected.is_sparse:
            actual, expected = actual.to_dense(), expected.to_dense()
        if not expected.is_floating_point():
            actual, expected = actual.double(), expected.double()
        found.append(difference(name, actual, expected, scale))
    return found


def _assert_rewritten(sites: Sequence[SiteReport], strict: bool) -> None:
    __tracebackhide__ = True
    if not sites:
        raise AssertionError("no attention was found in the model, so nothing was rewritten")
    if wrong := [site for site in sites if site.verified is False]:
        raise _failure("a rewritten site does not match the original:", wrong)
    unfused = [site for site in sites if site.code]
    ours, lax = any(x.code in FAULTS for x in sites), not any(x.fails_strict for x in sites)
    if ours or (strict and not lax) or not any(site.rewritten for site in sites):
        raise _failure(f"{len(unfused)} of {len(sites)} sites were not rewritten:", unfused)


def _failure(headline: str, sites: Sequence[SiteReport]) -> AssertionError:
    def outcome(site: SiteReport) -> str:
        error = "not verified" if site.error is None else f"error {site.error:.1e}"
        return site.reason or f"{site.kernel}, {error}"

    worst_first = sorted(sites, key=lambda site: -(site.error or 0))
    lines = [headline, *(f"  {site.location}: {outcome(site)}" for site in worst_first)]
    return AssertionError("\n".join(map(printable, lines)))
