"""One inspection: what to run, what only to predict, and the report of both."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace

from attn_rewrite.inspection import notes
from attn_rewrite.inspection.capture import Capture
from attn_rewrite.inspection.equivalence import largest_difference
from attn_rewrite.inspection.forecast import Extrapolation, Forecast, Progress, at_length
from attn_rewrite.inspection.length import likeliest_length, unrolls, with_length
from attn_rewrite.inspection.outside import uncaptured
from attn_rewrite.inspection.runs import NeedsValuesError, Run, measured, predicted
from attn_rewrite.inspection.workload import InspectionError, Workload
from attn_rewrite.options import Options
from attn_rewrite.report.data import Peaks, Setup, SiteReport
from attn_rewrite.report.memory.ledger import TooLongError
from attn_rewrite.report.memory.measure import room
from attn_rewrite.report.report import Report
from attn_rewrite.rewriting import FAULTS

SHORT_LENGTH = 512  # at which sites are verified when the given length is not run
SMALL_BATCH = 8  # likewise
UNROLLED_LENGTH = 128  # the longest that Dynamo unrolls in good time


class Study:
    """`target` is the kind of device to report on, which this machine may lack."""

    def __init__(
        self,
        workload: Workload,
        target: str,
        options: Options,
        progress: Progress,
        *,
        measures: bool,
        compiles: bool,
    ) -> None:
        self.options, self.progress, self.compiles = options, progress, compiles
        self.report = Report()
        self.note = self.report.notes.append
        self.measures = measures and target == workload.device.type and workload.has_values
        self.longest_compiled: int | None = None

        progress("tracing the model")
        self.workload = workload = with_length(workload)
        self.forecast = Forecast(workload, target, options, progress)
        if workload.length and workload.has_values and unrolls(workload):
            self.longest_compiled = UNROLLED_LENGTH
            self._extrapolate("the model loops over positions in Python", UNROLLED_LENGTH)
            self.note(notes.UNROLLS)
        else:
            self._try_fakes()
        self.report.setup = Setup(workload.name, workload.describe_inputs(), target, workload.train)

    def run(self, lengths: Sequence[int], budget: int | None) -> Report:
        report, length = self.report, self.workload.length
        if (lengths or budget) and not length:
            raise InspectionError(
                "the model takes no other length along any axis of its inputs,"
                " so lengths and a budget do not apply"
            )
        if self._attempts(length):
            report.memory, rewritten = self._measure(length, compare=True)
            report.sites = rewritten.sites
            self._look_outside(rewritten, self.workload.at(length))
        else:
            report.memory = self._predict(length)
            if self.measures and not self._fits(length):
                self.note(notes.too_large(report.memory.original_bytes, room(self.workload.device)))
            self._verify_shorter()
            rewritten = self.forecast.rewritten(length)
        report.notes.extend(notes.on_graph_breaks(rewritten.graphs))
        report.lengths = [peaks for n in sorted(set(lengths)) if (peaks := self._row(n))]
        if budget:
            report.budget = self.forecast.plan(budget)
        report.notes.extend(notes.on_peaks(report, self.forecast, self.compiles))
        report.usage = notes.usage(report, self.options)
        return report

    def _look_outside(self, rewritten: Run, workload: Workload) -> None:
        """Attention that Dynamo cut in two or never saw, and what `fuse` makes of it."""
        if rewritten.whole:
            return
        self.progress("looking for attention outside the graphs")
        self.report.sites += uncaptured(workload, self.options)
        missed = any(site.code in notes.FOR_FUSE for site in self.report.sites)
        if missed and (workload.resized, workload.batch) == (None, None):
            self.report.fuse_bytes = measured(workload, None, self.options).peak

    def _try_fakes(self) -> None:
        try:
            self.forecast.original(self.workload.length)
        except TooLongError as error:
            raise InspectionError(f"the input is too long for the model: {error}") from None
        except Exception as error:
            reads_values = isinstance(error, NeedsValuesError)
            # A length is known only if fakes ran on a shorter input, so this one was refused.
            if not self.workload.has_values or (self.workload.length and not reads_values):
                raise
            self.workload = likeliest_length(self.workload)
            self._extrapolate("the model needs real tensors", 1024)
            if self._runs_short():
                return
            if not reads_values:
                raise
            self.workload = replace(self.workload, axes={})  # it takes the given input or none

    def _runs_short(self) -> bool:
        try:
            self.forecast.original(self.workload.length)
        except Exception:
            return False
        return True

    def _extrapolate(self, why: str, top: int) -> None:
        target = self.forecast.target
        self.forecast = Extrapolation(self.workload, target, self.options, self.progress, why, top)

    def _attempts(self, length: int | None) -> bool:
        if isinstance(self.forecast, Extrapolation) and not self.workload.length:
            return True  # nothing is known, and there is no other way to learn it
        quick = not self.longest_compiled or (length or 0) <= self.longest_compiled
        return self.measures and quick and self._fits(length)

    def _fits(self, length: int | None, batch: int | None = None) -> bool:
        peak = self.forecast.original(length).peak
        # A prediction for CUDA counts fused attention where the CPU's may store its scores.
        elsewhere = self.forecast.target != self.workload.device.type
        if (batch or elsewhere) and type(self.forecast) is Forecast:
            workload = replace(self.workload.at(length), batch=batch)
            peak = predicted(workload, self.workload.device.type).peak
        return peak <= room(self.workload.device)

    def _row(self, length: int) -> Peaks | None:
        if length == self.workload.length:
            return self.report.memory
        try:
            self.forecast.original(length)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            self.note(f"The model does not take length {length:,}: {cause}")
            return None
        return self._measure(length)[0] if self._attempts(length) else self._predict(length)

    def _predict(self, length: int | None) -> Peaks:
        try:
            self.forecast.rewritten(length)
        except NeedsValuesError:  # compiled code can take another path than eager
            self._extrapolate("the compiled model needs real tensors", 1024)
        original, rewritten = self.forecast.original(length), self.forecast.rewritten(length)
        return Peaks(
            original.peak, rewritten.peak, False, length, self.workload.at(length).first_shape
        )

    def _measure(
        self, length: int | None, compare: bool = False, batch: int | None = None
    ) -> tuple[Peaks, Run]:
        workload = replace(self.workload.at(length), batch=batch)
        options = self.options if compare else replace(self.options, verify=False)
        self.progress(f"measuring the original{at_length(length)}")
        try:
            original = measured(workload)
        except Exception as error:
            self._attach_findings(error, length)
            raise
        self.progress(f"rewriting{' and verifying' * options.verify}{at_length(length)}")
        rewritten = measured(workload, Capture(options, self.compiles))
        changed = any(site.rewritten for site in rewritten.sites)
        if compare and changed:
            self._compare(workload, original, rewritten)
        after = rewritten if changed else original
        times = original.seconds, after.seconds
        return Peaks(
            original.peak, after.peak, True, length, workload.first_shape, *times
        ), rewritten

    def _attach_findings(self, error: Exception, length: int | None) -> None:
        """A mistake that the graph shows, such as a fill that overflows, may be why it failed."""
        with contextlib.suppress(Exception):
            sites = self.forecast.rewritten(length).sites if type(self.forecast) is Forecast else []
            found = [f"Finding at {x.location}: {text}" for x in sites for text in x.findings]
            vars(error).setdefault("__notes__", []).extend(dict.fromkeys(found))

    def _compare(self, workload: Workload, original: Run, rewritten: Run) -> None:
        if original.random and self.options.approximate:  # dropout would hide what it changes
            workload = replace(workload, train=False, mode=False)
            capture = Capture(replace(self.options, verify=False), self.compiles)
            original, rewritten = measured(workload), measured(workload, capture)
        if not original.random:
            self.report.output_error = largest_difference(rewritten.outputs, original.outputs)

    def _verify_shorter(self) -> None:
        given, report = self.workload.length, self.report
        report.sites = self.forecast.rewritten(given).sites
        top = min(given or 0, self.longest_compiled or SHORT_LENGTH)
        lengths = [top >> n for n in range(6) if top >> n] if given else [None]
        usable = (n for n in lengths if n is None or self.forecast.accepts(n))
        batch = self._smaller_batch(lengths[0])
        fitting = (n for n in usable if self._fits(n, batch))
        length = next(fitting, 0) if self.workload.has_values else 0
        if length == 0:
            why = "no length fits this machine" if self.workload.has_values else "it has no weights"
            self.note(f"The sites were not verified, because {why}.")
            return
        rewritten = self._measure(length, True, batch)[1]
        short = rewritten.sites
        report.verified_length = length if length != given else None
        if isinstance(self.forecast, Extrapolation):
            report.sites = short
        else:
            _carry_over(short, report.sites)
        self._look_outside(rewritten, replace(self.workload.at(length), batch=batch))

    def _smaller_batch(self, length: int | None) -> int | None:
        """For verifying, where the batch is large and the model takes another."""
        if self.workload.first_shape[:1] <= [SMALL_BATCH] or type(self.forecast) is not Forecast:
            return None
        with contextlib.suppress(Exception):
            predicted(
                replace(self.workload.at(length), batch=SMALL_BATCH), self.workload.device.type
            )
            return SMALL_BATCH
        return None


def _carry_over(short: Sequence[SiteReport], sites: Sequence[SiteReport]) -> None:
    """Give `sites` what only real tensors could show."""
    waiting = list(short)
    for site in sites:
        seen = next((x for x in waiting if x.location == site.location), None)
        if seen is None:
            continue
        waiting.remove(seen)
        if not site.rewritten or not (seen.rewritten or seen.code in FAULTS):
            continue
        known = {re.sub(r"\d+", "", finding) for finding in site.findings}
        site.findings += [x for x in seen.findings if re.sub(r"\d+", "", x) not in known]
        sized = "shape", "original_bytes", "rewritten_bytes", "findings"
        vars(site).update({name: x for name, x in vars(seen).items() if name not in sized})
        if not site.rewritten:
            site.rewritten_bytes = site.original_bytes
