"""The FX pass: normalise, find the attention, try each site on real inputs, replace."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from attn_rewrite.graph import nodes, sizes
from attn_rewrite.graph.cover import Cover, cover, pointless
from attn_rewrite.graph.effects import Effects
from attn_rewrite.graph.match import approximate
from attn_rewrite.graph.normalise import targets, unread
from attn_rewrite.graph.normalise.pipeline import normalise
from attn_rewrite.graph.replace.fusion import Chunking, Fusion, Symbols, problems, symbols_of
from attn_rewrite.graph.replace.rebuild import replace
from attn_rewrite.graph.seeding import seed_dropouts
from attn_rewrite.graph.site import Refusal, RefusedError, Region, Replaced
from attn_rewrite.graph.splice import fake_symbols
from attn_rewrite.internals import ambient, dispatch, dynamo
from attn_rewrite.kernels.registry import KernelUnavailableError, choose
from attn_rewrite.options import Options, is_named
from attn_rewrite.report import describe
from attn_rewrite.report.data import SiteReport
from attn_rewrite.report.report import Report
from attn_rewrite.trial import Candidate, explained, logger, try_all

FAULTS = ("mismatch", "kernel-failed", "trace-failed")  # ours, and not the model's


class UnfusedWarning(UserWarning):
    """A site that should have been fused runs as it was written."""


class UnfusedError(RuntimeError):
    """Under `strict`, some attention still takes quadratic memory."""


class Rewriting:
    """One graph on its way through the pass. A fault of ours costs the fusion, never the model.

    With `defers`, weights that leave the graph are computed when they are read.
    """

    def __init__(
        self, module: GraphModule, inputs: Sequence[Any], options: Options, defers: bool = True
    ) -> None:
        self.module, self.options = module, options
        self.report = Report()
        self._candidates: list[Candidate] = []
        self._deferred: list[Region] = []
        # Each pairwise input, by its position, with the report on an attention that reads it
        self.given_masks: list[tuple[int, SiteReport]] = []
        self._has_seeded = False  # whether a dropout draws our stream, even if nothing is fused
        if targets.has_nested_tensors(module):  # whose ragged sizes are no numbers
            reason = "its graph holds a nested tensor"
            self._decline(unread.attention_by_name(module), "unsupported-tensor", reason)
            return
        softmaxes = targets.softmaxes(module)
        if not (
            softmaxes
            or targets.births(module)
            or targets.may_drop_weights(module)
            or targets.triangles(module)
        ):
            return
        if ambient.has_dual_level():
            reason = "its inputs may be dual tensors"
            self._decline(unread.attention_by_shape(module), "inside-transform", reason)
            return
        try:
            with ambient.unobserved():
                self._find(inputs, defers and not options.approximate)
        except Exception as error:
            if isinstance(error, KernelUnavailableError) or dynamo.is_restart(error):
                raise
            self._candidates.clear()
            reason = explained("the graph could not be read", error)
            self._decline(softmaxes or targets.births(module)[:1], "trace-failed", reason)

    @property
    def candidates(self) -> list[Candidate]:
        return [candidate for candidate in self._candidates if candidate.report.rewritten]

    def try_on(self, inputs: Sequence[Any]) -> None:
        """Read each site's mask on real `inputs`, and verify it. A site that fails is dropped."""
        tried = self.candidates
        always = self.options.verify or self.options.tunes
        if any(always or c.has_shaped_mask for c in tried) and are_real(inputs):
            with ambient.neutral():
                try_all(self.traced, inputs, tried, self.options)
        if len(self.candidates) < len(tried):  # its scores are back, for any site that shares them
            sites = [*(c.replacement.site for c in self.candidates), *self._deferred]
            idle = pointless(sites, Effects(self.traced.graph))
            self._deferred = [site for site in self._deferred if site.output not in idle]
            for candidate in self.candidates:
                if why := idle.get(candidate.replacement.site.output):
                    candidate.drop(why.code, str(why))

    def check_given_masks(self, inputs: Sequence[Any]) -> None:
        """Report each attention that reads a pairwise input which an earlier graph has made."""
        for position, report in self.given_masks:
            if describe.add_mask_if_made(report, inputs[position]) and not report.rewritten:
                self.report.sites.append(report)

    def result(self, owns_inputs: bool = False, portable: bool = False) -> GraphModule:
        """With `portable`, the kernels are chosen where the graph runs."""
        if not self.candidates:
            return self._unfused()
        replacements = [*(c.replacement for c in self.candidates), *map(Chunking, self._deferred)]
        if portable:
            replacements = [
                x.on(self.options.kernel) if isinstance(x, Fusion) else x for x in replacements
            ]
        try:
            with ambient.unobserved():
                return replace(self.traced, replacements, self.mode, owns_inputs)
        except Exception as error:
            for candidate in self.candidates:
                candidate.drop("trace-failed", explained("the graph could not be rebuilt", error))
            return self._unfused()

    def announce(self) -> None:
        announce(self.report.sites, self.options)

    def enforce(self) -> None:
        _enforce(self.report.sites, self.options)

    def _unfused(self) -> GraphModule:
        """The graph with no site replaced. Its weights are dropped as a fused site's would be."""
        if not self._has_seeded:
            return self.module
        try:
            with ambient.unobserved():
                return replace(self.traced, [], self.mode)
        except Exception:
            logger.debug("the graph could not be rebuilt with its seeds", exc_info=True)
            return self.module

    def _find(self, inputs: Sequence[Any], defers: bool) -> None:
        self.traced, self.mode = normalise(self.module, inputs)
        graph = self.traced.graph
        self._has_seeded = seed_dropouts(graph, self.mode, self._is_excluded)
        self._symbols: Symbols = fake_symbols(graph)
        self._needs_grad = Effects(graph).needs_grad
        with self.mode:
            found = cover(graph, self._veto, defers)
            self._deferred = [x for x in found.sites if isinstance(x, Region) and x.deferred]
            reports = [(x.anchor, self._declined(x)) for x in found.refusals]
            reports += [(x.output, self._admit(x, found)) for x in found.sites if not x.deferred]
        self.report.sites += [report for _, report in sorted(reports, key=lambda x: x[0])]
        self._check_pytorch_attention(found)
        self._decline_unread()

    def _check_pytorch_attention(self, found: Cover) -> None:
        """Look at each pairwise mask that goes to one of PyTorch's fused kernels."""
        for call, mask in found.pytorch_masks.items():
            if not self._is_excluded(call):
                report = describe.pytorch_attention(call, mask, found)
                self._note_if_given(found.sources[mask], report)
                if report.code is not None:
                    self.report.sites.append(report)

    def _note_if_given(self, mask: Node, report: SiteReport) -> None:
        """Add `mask` to `given_masks`, if it is an input of the graph."""
        if mask.op == "placeholder":
            position = mask.graph.find_nodes(op="placeholder").index(mask)
            self.given_masks.append((position, report))

    def _decline_unread(self) -> None:
        """Report the attention in calls that the trace has not looked into."""
        reason = "it is inside a torch.func transform, a custom function or a branch"
        self._decline(unread.attention_in_nested_graphs(self.traced), "inside-transform", reason)
        on_subclasses = unread.attention_on_subclasses(self.module)
        self._decline(on_subclasses, "unsupported-tensor", "an input is a tensor subclass")

    def _is_excluded(self, node: Node) -> bool:
        return is_named(nodes.module_path(node), self.options.exclude)

    def _veto(self, site: Replaced) -> RefusedError | None:
        if self._is_excluded(site.output):
            return _EXCLUDED
        if not self._symbols.keys() >= set(symbols_of(site)):
            return RefusedError("unsupported-tensor", "one of its sizes is not known to the graph")
        chosen = self.options.kernel != "auto" or self.options.approximate or site.deferred
        if not chosen and sizes.gains_nothing(site, site.output in self._needs_grad):
            return RefusedError("no-gain", "its scores are too small beside its inputs")
        return None

    def _admit(self, site: Replaced, found: Cover) -> SiteReport:
        report, options = describe.replaced(site, found), self.options
        for mask in sorted(site.pairwise) if describe.is_long(site.anchor) else ():
            self._note_if_given(found.sources[mask], report)
        if isinstance(site, Region):
            self._candidates.append(Candidate(Chunking(site), report))
            return report
        if options.approximate and is_named(report.module, options.logsparse_modules):
            sparse = approximate.restricted(site, options.logsparse_window)
            site, report.approximate = sparse or site, sparse is not None
        fakes = problems(site, {node: nodes.value(node) for node in site.inputs}, self._symbols)
        kernels = [choose(options.kernel, problem) for problem in fakes]
        report.kernel = kernels[0]
        self._candidates.append(Candidate(Fusion(site, kernels), report))
        return report

    def _declined(self, refusal: Refusal) -> SiteReport:
        if self._is_excluded(refusal.anchor):
            refusal = Refusal(refusal.anchor, _EXCLUDED.code, str(_EXCLUDED), refusal.stored)
        return describe.declined(refusal)

    def _decline(self, anchors: list[Node], code: str, reason: str) -> None:
        self.report.sites += [self._declined(Refusal(node, code, reason)) for node in anchors]


_EXCLUDED = RefusedError("excluded", "the option `exclude` names its module")


def announce(sites: Sequence[SiteReport], options: Options) -> None:
    """Log every site, enforce `strict`, and warn once about our own faults."""
    for site in sites:
        outcome = f"{site.kernel}: {', '.join(site.recognised)}"
        logger.info("%s: %s", site.location, site.reason or outcome)
    _enforce(sites, options)
    if faults := [site for site in sites if site.code in FAULTS]:
        warnings.warn(_listed(faults), UnfusedWarning, stacklevel=2)


def _enforce(sites: Sequence[SiteReport], options: Options) -> None:
    unfused = [site for site in sites if site.fails_strict]
    if unfused and options.strict:
        raise UnfusedError(_listed(unfused))


def are_real(inputs: Sequence[Any]) -> bool:
    return not any(dispatch.is_fake(x) or x.is_meta for x in inputs if isinstance(x, Tensor))


def _listed(sites: Sequence[SiteReport]) -> str:
    outcomes = {True: "stays quadratic", False: "runs unfused"}
    return "\n".join(
        f"attention at {x.location} {outcomes[x.rewritten]}: {x.reason}" for x in sites
    )
