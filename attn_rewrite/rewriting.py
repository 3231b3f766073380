"""The FX pass: normalise, match, try each site on real inputs, replace."""

import fnmatch
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.match import approximate
from attn_rewrite.graph.match.search import match
from attn_rewrite.graph.normalise import targets
from attn_rewrite.graph.normalise.pipeline import normalise
from attn_rewrite.graph.replace.fusion import Fusion, Symbols, problems, symbols_of
from attn_rewrite.graph.replace.rebuild import replace
from attn_rewrite.graph.site import Refusal, Site
from attn_rewrite.graph.splice import symbol_nodes
from attn_rewrite.internals import dispatch, dynamo, operators
from attn_rewrite.kernels.registry import KernelUnavailableError, choose
from attn_rewrite.options import Options
from attn_rewrite.report import describe
from attn_rewrite.report.data import SiteReport
from attn_rewrite.report.report import Report
from attn_rewrite.trial import Candidate, explained, logger, try_all

FAULTS = ("mismatch", "kernel-failed", "trace-failed")  # ours, and not the model's


class UnfusedWarning(UserWarning):
    """A site that should have been fused runs as it was written."""


class UnfusedError(RuntimeError):
    """Under `strict`, a site was left unfused."""


class Rewriting:
    """One graph on its way through the pass. A fault of ours costs the fusion, never the model."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any], options: Options) -> None:
        self.module, self.options = module, options
        self.report = Report()
        self._candidates: list[Candidate] = []
        if not (suspects := targets.softmaxes(module)):
            return
        if any(map(operators.is_function_transform, module.graph.nodes)):
            self._decline(suspects, "inside-transform", "it runs under a torch.func transform")
            return
        try:
            self._match(inputs)
        except Exception as error:
            if isinstance(error, KernelUnavailableError) or dynamo.is_restart(error):
                raise
            self._candidates.clear()
            self._decline(suspects, "trace-failed", explained("the graph could not be read", error))

    @property
    def candidates(self) -> list[Candidate]:
        return [candidate for candidate in self._candidates if candidate.report.rewritten]

    def try_on(self, inputs: Sequence[Any]) -> None:
        """Read each site's mask on real `inputs`, and verify it. A site that fails is dropped."""
        wanted = any(self.options.verify or c.has_shaped_mask for c in self.candidates)
        if wanted and are_real(inputs):
            try_all(self.traced, inputs, self.candidates, self.options)

    def result(self) -> GraphModule:
        if not self.candidates:
            return self.module
        try:
            return replace(self.traced, [c.fusion for c in self.candidates], self.mode)
        except Exception as error:
            for candidate in self.candidates:
                candidate.drop("trace-failed", explained("the graph could not be rebuilt", error))
            return self.module

    def announce(self) -> None:
        """Log every site, enforce `strict`, and warn once about our own faults."""
        for site in self.report.sites:
            outcome = f"{site.kernel}: {', '.join(site.recognised)}"
            logger.info("%s: %s", site.location, outcome if site.rewritten else site.reason)
        self.enforce()
        if faults := [site for site in self.report.sites if site.code in FAULTS]:
            warnings.warn(_listed(faults), UnfusedWarning, stacklevel=2)

    def enforce(self) -> None:
        unfused = [site for site in self.report.sites if not site.rewritten]
        if unfused and self.options.strict:
            raise UnfusedError(_listed(unfused))

    def _match(self, inputs: Sequence[Any]) -> None:
        self.traced, self.mode = normalise(self.module, inputs)
        graph = self.traced.graph
        with self.mode:
            sites, refusals = match(graph)
            symbols = {symbol: nodes.value(node) for symbol, node in symbol_nodes(graph).items()}
            reports = {refusal.softmax: describe.declined(refusal) for refusal in refusals}
            reports |= {site.output: self._admit(site, symbols) for site in sites}
        self.report.sites += [reports[node] for node in graph.nodes if node in reports]
        nested = [node for node in targets.softmaxes(self.traced) if node.graph is not graph]
        self._decline(nested, "inside-transform", "it is inside a custom function or a branch")

    def _admit(self, site: Site, symbols: Symbols) -> SiteReport:
        if not symbols.keys() >= set(symbols_of(site)):
            reason = "one of its sizes is not known to the graph"
            return describe.declined(Refusal(site.softmax, "unsupported-tensor", reason))
        report, options = describe.matched(site), self.options
        named = any(_inside(report.module, pattern) for pattern in options.logsparse_modules)
        if options.approximate and named:
            sparse = approximate.restricted(site, options.logsparse_window)
            site, report.approximate = sparse or site, sparse is not None
        fakes = problems(site, {node: nodes.value(node) for node in site.inputs}, symbols)
        kernels = [choose(options.kernel, problem) for problem in fakes]
        report.rewritten, report.kernel = True, kernels[0]
        self._candidates.append(Candidate(Fusion(site, kernels), report))
        return report

    def _decline(self, softmaxes: list[Node], code: str, reason: str) -> None:
        self.report.sites += [describe.declined(Refusal(node, code, reason)) for node in softmaxes]


def are_real(inputs: Sequence[Any]) -> bool:
    return not any(dispatch.is_fake(x) or x.is_meta for x in inputs if isinstance(x, Tensor))


def _inside(module: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(module, pattern) or fnmatch.fnmatchcase(module, f"{pattern}.*")


def _listed(sites: Sequence[SiteReport]) -> str:
    return "\n".join(f"attention at {site.location} runs unfused: {site.reason}" for site in sites)
