"""The FX pass: normalise, match, try each site on real inputs, replace."""

import fnmatch
import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from attn_rewrite import internals
from attn_rewrite.graph import approximate, nodes, targets
from attn_rewrite.graph.effects import Effects
from attn_rewrite.graph.fusion import Fusion, Symbols, problems, symbols_of
from attn_rewrite.graph.match import match
from attn_rewrite.graph.normalise import normalise
from attn_rewrite.graph.replace import replace as replace_sites
from attn_rewrite.graph.site import Refusal, Site
from attn_rewrite.graph.splice import concrete, symbol_nodes
from attn_rewrite.kernels.choice import choose
from attn_rewrite.kernels.survey import survey
from attn_rewrite.options import Options
from attn_rewrite.report import describe
from attn_rewrite.report.data import Report, SiteReport
from attn_rewrite.spec.expr import TRUE
from attn_rewrite.verify.check import boundary, check
from attn_rewrite.verify.dry_run import dry_run
from attn_rewrite.verify.logsparse import Restriction
from attn_rewrite.verify.replay import Replay, TooLargeError

logger = logging.getLogger("attn_rewrite")
FAULTS = ("mismatch", "kernel-failed", "trace-failed")  # ours, and not the model's


class UnfusedWarning(UserWarning):
    """A site that should have been fused runs as it was written."""


class UnfusedError(RuntimeError):
    """Under `strict`, a site was left unfused."""


def rewrite(
    graph_module: GraphModule, example_inputs: Sequence[Any], **options: Any
) -> tuple[GraphModule, Report]:
    """Fuse the attention in an FX graph. Takes the backend's options as keywords.

    Returns a new graph, or the given one if nothing was fused, and a report. The new graph shares
    the old one's parameters, and is specialised to the examples' shapes, which it checks.
    """
    rewriting = Rewriting(graph_module, example_inputs, Options.parse(options))
    rewriting.try_on(example_inputs)
    rewriting.announce()
    result = rewriting.result()
    if result is not graph_module:
        _assert_shapes(result)
    return result, rewriting.report


@dataclass
class _Candidate:
    fusion: Fusion
    report: SiteReport


class Rewriting:
    """One graph on its way through the pass."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any], options: Options) -> None:
        self.module, self.options = module, options
        self.candidates: dict[Node, _Candidate] = {}
        self.report = Report()
        if not (suspects := targets.softmaxes(module)):
            return
        if any(map(internals.is_function_transform, module.graph.nodes)):
            self._decline(suspects, "inside-transform", "it runs under a torch.func transform")
            return
        try:
            self.traced, self.mode = normalise(module, inputs)
            with self.mode:
                sites, refusals = match(self.traced.graph)
        except Exception as error:
            if internals.is_restart(error):
                raise
            logger.debug("tracing failed", exc_info=True)
            self._decline(suspects, "trace-failed", f"the graph could not be read: {_brief(error)}")
            return

        self.symbols = symbol_nodes(self.traced.graph)
        reports = {refusal.softmax: describe.declined(refusal) for refusal in refusals}
        for site in sites:
            reports[site.output] = self._admit(site)
        self.report.sites += [reports[node] for node in self.traced.graph.nodes if node in reports]
        nested = [x for x in targets.softmaxes(self.traced) if x.graph is not self.traced.graph]
        self._decline(nested, "inside-transform", "it is inside a custom function or a branch")

    def try_on(self, inputs: Sequence[Any]) -> None:
        """Read each site's mask on real `inputs`, and verify it. A site that fails is dropped."""
        wanted = self.options.verify or any(map(_has_shaped_mask, self.candidates.values()))
        if not wanted or not self.candidates or not are_real(inputs):
            return
        sized = [node for node in self.symbols.values() if node.op == "placeholder"]
        needs = {
            output: [
                *boundary(c.fusion.site),
                *sized,
                *map(self.symbols.get, symbols_of(c.fusion.site)),
            ]
            for output, c in self.candidates.items()
        }
        learning = Effects(self.traced.graph).needs_grad
        pending = dict(self.candidates)

        def visit(output: Node, env: Mapping[Node, Any]) -> Tensor:
            symbols = {s: env[node] for s, node in self.symbols.items() if node in env}
            values = {node: env[node] for node in needs[output]}
            try:
                result = self._try(
                    pending[output], values, symbols, learning if output in learning else ()
                )
            except Exception as error:
                logger.debug("the kernel failed", exc_info=True)
                self._drop(output, "kernel-failed", f"the kernel failed: {_brief(error)}")
                result = _stand_in(output, symbols)
            del pending[output]
            return result

        try:
            with internals.real_tensors():
                dry_run(self.traced, inputs, needs, visit)
        except Exception as error:
            logger.debug("the run up to a site failed", exc_info=True)
            for output in pending:
                self._drop(
                    output, "trace-failed", f"its inputs could not be computed: {_brief(error)}"
                )

    def result(self) -> GraphModule:
        fusions = [candidate.fusion for candidate in self.candidates.values()]
        return replace_sites(self.traced, fusions, self.mode) if fusions else self.module

    def announce(self) -> None:
        """Log every site, warn once about our own faults, and enforce `strict`."""
        for site in self.report.sites:
            outcome = (
                f"{site.kernel}: {', '.join(site.recognised)}"
                if site.rewritten
                else f"declined: {site.reason}"
            )
            logger.info("%s: %s", site.location, outcome)
        self.enforce()
        if faults := [site for site in self.report.sites if site.code in FAULTS]:
            warnings.warn(_listed(faults), UnfusedWarning, stacklevel=2)

    def enforce(self) -> None:
        unfused = [site for site in self.report.sites if not site.rewritten]
        if unfused and self.options.strict:
            raise UnfusedError(_listed(unfused))

    def _decline(self, softmaxes: list[Node], code: str, reason: str) -> None:
        self.report.sites += [describe.declined(Refusal(node, code, reason)) for node in softmaxes]

    def _admit(self, site: Site) -> SiteReport:
        if not self.symbols.keys() >= set(symbols_of(site)):
            return describe.declined(
                Refusal(site.softmax, "unsupported-tensor", "a size is not known to the graph")
            )
        report, options = describe.matched(site), self.options
        chosen = any(_inside(report.module, pattern) for pattern in options.logsparse_modules)
        if (
            options.approximate
            and chosen
            and (sparse := approximate.restricted(site, options.logsparse_window))
        ):
            site, report.approximate = sparse, True
        with self.mode:
            symbols = {symbol: nodes.value(node) for symbol, node in self.symbols.items()}
            fakes = problems(site, {node: nodes.value(node) for node in site.inputs}, symbols)
        kernels = [choose(options.kernel, problem, sparse=report.approximate) for problem in fakes]
        report.rewritten, report.kernel = True, kernels[0]
        self.candidates[site.output] = _Candidate(Fusion(site, kernels), report)
        return report

    def _try(
        self, candidate: _Candidate, values: Mapping[Node, Any], symbols: Symbols, learning: Any
    ) -> Tensor:
        site, report, options = candidate.fusion.site, candidate.report, self.options
        inputs = dict(zip(site.inputs, map(Replay(values, symbols), site.inputs), strict=True))
        found = problems(site, inputs, symbols)
        patterns = list(map(survey, found))
        maps = [m.changed(p.hinted) for m, p in zip(site.maps, patterns, strict=True)]
        kernels = [
            "sparse" if kernel == "tiled" and pattern.scattered else kernel
            for kernel, pattern in zip(candidate.fusion.kernels, patterns, strict=True)
        ]
        fusion = candidate.fusion = Fusion(replace(site, maps=tuple(maps)), kernels)
        report.kernel = (
            "triton-sparse" if kernels[0] == "triton" and patterns[0].diagonals else kernels[0]
        )
        describe.add_pattern(report, patterns[0])
        if not options.verify:
            return fusion(inputs, symbols)

        restriction = Restriction(site, symbols, options.logsparse_window)
        try:
            verdict = check(
                fusion, values, symbols, learning, restriction.edits if report.approximate else {}
            )
        except TooLargeError as step:
            report.findings.append(f"not verified: {step} is too large to replay")
            return fusion(inputs, symbols)
        report.verified, report.error = verdict.passed, verdict.difference.error
        report.sampled_rows, report.weight_lost = verdict.sampled_rows, restriction.weight_lost
        if not verdict.passed:
            self._drop(site.output, "mismatch", f"verification failed: {verdict.difference}")
        elif "triton" in kernels and any(m.spec != m.without_dropout for m in maps):
            fusion(inputs, symbols)  # the variant with dropout must compile too
        return verdict.output

    def _drop(self, output: Node, code: str, reason: str) -> None:
        report = self.candidates.pop(output).report
        report.rewritten, report.approximate, report.kernel = False, False, None
        report.code, report.reason, report.rewritten_bytes = code, reason, report.original_bytes


def are_real(inputs: Sequence[Any]) -> bool:
    return not any(internals.is_fake(x) or x.is_meta for x in inputs if isinstance(x, Tensor))


def _has_shaped_mask(candidate: _Candidate) -> bool:
    seen = (map_.spec.visibility for map_ in candidate.fusion.site.maps)
    return "sdpa" not in candidate.fusion.kernels and any(
        v.by_age is not TRUE or v.by_pair is not TRUE for v in seen
    )


def _stand_in(output: Node, symbols: Symbols) -> Tensor:
    """Plausible values for a site that could not run, so that later ones can still be checked."""
    fake = nodes.value(output)
    shape, strides = (concrete(map(nodes.size, x), symbols) for x in (fake.shape, fake.stride()))
    return torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device).normal_()


def _inside(module: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(module, pattern) or fnmatch.fnmatchcase(module, f"{pattern}.*")


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _listed(sites: Sequence[SiteReport]) -> str:
    return "\n".join(f"attention at {site.location} runs unfused: {site.reason}" for site in sites)


def _assert_shapes(module: GraphModule) -> None:
    graph = module.graph
    start = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(start):
        for node in filter(nodes.is_tensor, graph.find_nodes(op="placeholder")):
            if all(isinstance(size, int) for size in nodes.shape(node)):
                graph.call_function(
                    internals.assert_metadata, (node, nodes.shape(node), None, nodes.dtype(node))
                )
    module.recompile()
