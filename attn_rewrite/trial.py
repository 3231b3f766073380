"""Trying matched sites on real inputs: read each mask, settle the kernel, verify."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import Effects
from attn_rewrite.graph.replace.fusion import Fusion, Symbols, problems, symbols_of
from attn_rewrite.graph.splice import concrete, symbol_nodes
from attn_rewrite.internals import dispatch
from attn_rewrite.kernels.registry import KERNELS
from attn_rewrite.kernels.survey import survey
from attn_rewrite.options import Options
from attn_rewrite.report import describe
from attn_rewrite.report.data import SiteReport
from attn_rewrite.spec.expr import TRUE
from attn_rewrite.verify.check import boundary, check
from attn_rewrite.verify.dry_run import dry_run
from attn_rewrite.verify.logsparse import Restriction
from attn_rewrite.verify.replay import Replay, TooLargeError

logger = logging.getLogger("attn_rewrite")


@dataclass
class Candidate:
    fusion: Fusion
    report: SiteReport

    def drop(self, code: str, reason: str) -> None:
        report = self.report
        report.rewritten, report.approximate, report.kernel = False, False, None
        report.code, report.reason, report.rewritten_bytes = code, reason, report.original_bytes

    @property
    def has_shaped_mask(self) -> bool:
        """Whether a look at the mask could change the kernel."""
        masks = [term.spec.visibility for term in self.fusion.site.terms]
        shaped = any(mask.by_age is not TRUE or mask.by_pair is not TRUE for mask in masks)
        return shaped and any(KERNELS[name].is_sparse for name in self.fusion.kernels)


def explained(what: str, error: Exception) -> str:
    """One line for the report. The traceback goes to the log."""
    logger.debug(what, exc_info=error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{what}: {type(error).__name__}: {first_line}"


def try_all(
    module: GraphModule, inputs: Sequence[Any], candidates: Sequence[Candidate], options: Options
) -> None:
    """Updates each candidate, and drops those that fail."""
    pending = {candidate.fusion.site.output: candidate for candidate in candidates}
    symbolic = symbol_nodes(module.graph)
    given = [node for node in symbolic.values() if node.op == "placeholder"]
    sites = {output: candidate.fusion.site for output, candidate in pending.items()}
    needs = {
        output: [*boundary(site), *given, *(symbolic[s] for s in symbols_of(site))]
        for output, site in sites.items()
    }
    needs_grad = Effects(module.graph).needs_grad

    def visit(output: Node, env: Mapping[Node, Any]) -> Tensor:
        candidate = pending.pop(output)
        symbols = {symbol: env[node] for symbol, node in symbolic.items() if node in env}
        values = {node: env[node] for node in needs[output]}
        try:
            return _try(
                candidate, values, symbols, needs_grad if output in needs_grad else (), options
            )
        except Exception as error:
            candidate.drop("kernel-failed", explained("the kernel failed", error))
            return _stand_in(output, symbols)

    try:
        with dispatch.real_tensors():
            dry_run(module, inputs, needs, visit)
    except Exception as error:
        for candidate in pending.values():
            candidate.drop("trace-failed", explained("its inputs could not be computed", error))


def _try(
    candidate: Candidate,
    values: Mapping[Node, Any],
    symbols: Symbols,
    needs_grad: Collection[Node],
    options: Options,
) -> Tensor:
    replay, report = Replay(values, symbols), candidate.report
    inputs = {node: replay(node) for node in candidate.fusion.site.inputs}
    _fit_to_mask(candidate, inputs, symbols)
    fusion = candidate.fusion
    if not options.verify:
        return fusion(inputs, symbols)

    restriction = Restriction(fusion.site, symbols, options.logsparse_window)
    edits = restriction.edits if report.approximate else {}
    try:
        verdict = check(fusion, values, symbols, needs_grad, edits)
    except TooLargeError as step:
        report.findings.append(f"not verified: {step} is too large to replay")
        return fusion(inputs, symbols)
    report.verified, report.error = verdict.passed, verdict.difference.error
    report.sampled_rows, report.weight_lost = verdict.sampled_rows, restriction.weight_lost
    if not verdict.passed:
        candidate.drop("mismatch", f"verification failed: {verdict.difference}")
    elif any(m.spec != m.without_dropout for m in fusion.site.terms):
        fusion(inputs, symbols)  # the variant with dropout must compile too
    return verdict.output


def _fit_to_mask(candidate: Candidate, inputs: Mapping[Node, Tensor], symbols: Symbols) -> None:
    site = candidate.fusion.site
    patterns = [survey(problem) for problem in problems(site, inputs, symbols)]
    terms = [term.changed(seen.hinted) for term, seen in zip(site.terms, patterns, strict=True)]
    candidate.fusion = replace(candidate.fusion, site=replace(site, terms=tuple(terms)))
    kernel = KERNELS[candidate.fusion.kernels[0]]
    if kernel.is_sparse and kernel.is_sparse(problems(candidate.fusion.site, inputs, symbols)[0]):
        candidate.report.kernel = f"{kernel.name}-sparse"
    describe.add_pattern(candidate.report, patterns[0])


def _stand_in(output: Node, symbols: Symbols) -> Tensor:
    """Plausible values for a site that could not run, so that later ones can still be checked."""
    fake = nodes.value(output)
    shape, strides = (concrete(map(nodes.size, x), symbols) for x in (fake.shape, fake.stride()))
    return torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device).normal_()
