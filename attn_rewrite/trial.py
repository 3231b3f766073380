"""Trying matched sites on real inputs: read each mask, settle the kernel, verify."""

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.replace.fusion import Fusion, Replacement, Symbols, problems, symbols_of
from attn_rewrite.graph.splice import concrete, fake_symbols, input_symbols
from attn_rewrite.internals import operators
from attn_rewrite.kernels import tuning
from attn_rewrite.kernels.bounds import OutOfBoundsError, check_bounds, wary_if_lifted
from attn_rewrite.kernels.chunked.plan import SMALLEST, plan_for
from attn_rewrite.kernels.registry import KERNELS
from attn_rewrite.kernels.survey import Pattern, survey
from attn_rewrite.options import Options
from attn_rewrite.report import describe
from attn_rewrite.report.data import SiteReport
from attn_rewrite.spec.expr import TRUE
from attn_rewrite.verify.check import Verdict, boundary, check
from attn_rewrite.verify.dry_run import DryRun
from attn_rewrite.verify.logsparse import Restriction
from attn_rewrite.verify.replay import Replay, TooLargeError
from attn_rewrite.verify.stand_in import stand_in

logger = logging.getLogger("attn_rewrite")


@dataclass
class Candidate:
    replacement: Replacement
    report: SiteReport

    def drop(self, code: str, reason: str) -> None:
        report = self.report
        report.rewritten, report.approximate, report.kernel = False, False, None
        report.code, report.reason, report.rewritten_bytes = code, reason, report.original_bytes

    @property
    def has_shaped_mask(self) -> bool:
        """Whether a look at the mask could change the kernel."""
        if not isinstance(self.replacement, Fusion):
            return False
        masks = [term.spec.visibility for term in self.replacement.site.terms]
        shaped = any(mask.by_age is not TRUE or mask.by_pair is not TRUE for mask in masks)
        return shaped and any(KERNELS[name].is_sparse for name in self.replacement.kernels)


def explained(what: str, error: Exception) -> str:
    """One line for the report. The traceback goes to the log."""
    logger.debug(what, exc_info=error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{what}: {type(error).__name__}: {first_line}"


def try_all(
    module: GraphModule, inputs: Sequence[Any], candidates: Sequence[Candidate], options: Options
) -> None:
    """Updates each candidate, and drops those that fail."""
    pending = {candidate.replacement.site.output: candidate for candidate in candidates}
    dry_run = DryRun(module)
    given = input_symbols(module.graph).values()
    sites = {output: candidate.replacement.site for output, candidate in pending.items()}
    needs = {
        output: [*boundary(site), *given, *(dry_run.symbolic[s] for s in symbols_of(site))]
        for output, site in sites.items()
    }
    needs_grad = dry_run.effects.needs_grad

    def visit(output: Node, env: Mapping[Node, Any]) -> Tensor:
        candidate, symbols = pending.pop(output), dry_run.symbols
        values = {node: env[node] for node in needs[output]}
        made_up = [node for node in dry_run.skipped if not operators.is_hook(node.target)]
        try:
            learners = needs_grad if output in needs_grad else ()
            return _try(candidate, values, symbols, learners, options, made_up)
        except OutOfBoundsError as error:  # the model's mistake, which the call itself will raise
            candidate.report.findings.append(f"not verified: {error}")
        except Exception as error:
            candidate.drop("kernel-failed", explained("the kernel failed", error))
        return stand_in(output, (), symbols)  # so that later sites can still be checked

    try:
        dry_run.run(inputs, needs, visit)
    except Exception as error:
        reason = explained("its inputs could not be computed", error)
        for candidate in pending.values():
            if dry_run.skipped:  # made-up values are the likely cause, and no fault of the site
                candidate.report.findings.append(f"not verified: {reason}")
            else:
                candidate.drop("trace-failed", reason)


def _try(
    candidate: Candidate,
    values: Mapping[Node, Any],
    symbols: Symbols,
    needs_grad: Collection[Node],
    options: Options,
    made_up: Sequence[Node],
) -> Tensor:
    replay, report, site = Replay(values, symbols), candidate.report, candidate.replacement.site
    inputs = {node: replay(node) for node in site.inputs}
    if isinstance(candidate.replacement, Fusion):
        masks = [node for term in site.terms for node, _ in term.operands]
        real = not made_up or set(made_up).isdisjoint(
            nodes.reach(masks, lambda x: x.all_input_nodes)
        )
        candidate.replacement = _fitted(candidate.replacement, inputs, symbols, report, real)
    restriction = Restriction(site, symbols, options.logsparse_window)
    edits = restriction.edits if report.approximate else {}
    verdicts: dict[int, tuple[Replacement, Verdict]] = {}

    def verdict_on(tried: Replacement) -> Verdict:
        if id(tried) not in verdicts:
            exercised = _exercised(tried, symbols)
            verdicts[id(tried)] = tried, check(exercised, values, symbols, needs_grad, edits)
        return verdicts[id(tried)][1]

    try:
        if isinstance(candidate.replacement, Fusion) and options.tunes and len(site.terms) == 1:
            trial = candidate.replacement, inputs, symbols, bool(needs_grad), options.kernel
            candidate.replacement = _tuned(
                *trial, lambda x: not options.verify or verdict_on(x).passed
            )
            report.kernel = _label(candidate.replacement, inputs, symbols)
        replacement = candidate.replacement
        if not options.verify:
            return replacement(inputs, symbols)
        verdict = verdict_on(replacement)
    except TooLargeError as step:
        report.findings.append(f"not verified: {step} is too large to replay")
        return candidate.replacement(inputs, symbols)
    report.verified, report.error = verdict.passed, verdict.difference.error
    report.sampled_rows, report.weight_lost = verdict.sampled_rows, restriction.weight_lost
    if made_up:
        call = nodes.described(made_up[0])
        report.findings.append(f"verified with made-up results for {call}, which must run once")
    if not verdict.passed:
        candidate.drop("mismatch", f"verification failed: {verdict.difference}")
    elif any(term.spec != term.without_dropout for term in site.terms):
        replacement(inputs, symbols)  # the variant with dropout must compile too
    return verdict.output


def _exercised(replacement: Replacement, symbols: Symbols) -> Replacement:
    """A region in several blocks, even where one would do, since later inputs may need them."""
    if isinstance(replacement, Fusion):
        return replacement
    site = replacement.site
    whole = plan_for(site.program, tuple(concrete(site.sizes, symbols)), math.inf).footprint
    return replacement if whole > 32 * SMALLEST else replace(replacement, budget=whole // 32 + 1)


def _fitted(
    fusion: Fusion, inputs: Mapping[Node, Tensor], symbols: Symbols, report: SiteReport, real: bool
) -> Fusion:
    """`fusion`, with what its operands show. Unless they are `real`, its mask goes unread."""
    site, terms, patterns = fusion.site, [], []
    for term, problem in zip(site.terms, problems(site, inputs, symbols), strict=True):
        check_bounds(problem)
        patterns.append(survey(problem) if real else Pattern())
        if not problem.q.is_cpu and wary_if_lifted(problem, wait=True) is not problem:
            term = term.changed(partial(replace, wary=True))  # later calls cannot wait to look
        terms.append(term.changed(patterns[-1].hinted) if real else term)
    fusion = replace(fusion, site=replace(site, terms=tuple(terms)))
    report.kernel = _label(fusion, inputs, symbols)
    describe.add_pattern(report, patterns[0])
    return fusion


def _label(fusion: Fusion, inputs: Mapping[Node, Tensor], symbols: Symbols) -> str:
    kernel, (problem, *_) = KERNELS[fusion.kernels[0]], problems(fusion.site, inputs, symbols)
    return (
        f"{kernel.name}-sparse" if kernel.is_sparse and kernel.is_sparse(problem) else kernel.name
    )


def _tuned(
    fusion: Fusion,
    inputs: Mapping[Node, Tensor],
    symbols: Symbols,
    trains: bool,
    requested: str,
    is_right: Callable[[Fusion], bool],
) -> Fusion:
    """The fastest kernel and settings that give the right result, or else `fusion` as it is."""
    (problem,), (term,) = problems(fusion.site, inputs, symbols), fusion.site.terms
    fakes = {x: nodes.value(x) for x in fusion.site.inputs}
    with nodes.value(fusion.site.output).fake_mode:  # the kernel must serve later sizes too
        (general,) = problems(fusion.site, fakes, fake_symbols(fusion.site.output.graph))
        fit = {name for name, kernel in KERNELS.items() if kernel.obstacle(general) is None}
    memo = tuning.Memo(problem, trains, requested)
    for choice in memo.recalled() or tuning.timed(problem, trains, requested):
        terms = (term.changed(partial(replace, tuning=choice.tuning)),)
        tried = replace(fusion, site=replace(fusion.site, terms=terms)).on(choice.kernel)
        if choice.kernel in fit and is_right(tried):
            memo.keep(choice)
            return tried
    return fusion
