"""Attention that torch.compile never sees, found by recording what runs outside its graphs."""

from dataclasses import replace

from attn_rewrite.entry.fuse import fused
from attn_rewrite.inspection.capture import compiled
from attn_rewrite.inspection.workload import Workload
from attn_rewrite.options import Options
from attn_rewrite.report.data import SiteReport
from attn_rewrite.report.report import Report

REASON = "it runs outside any graph, where torch.compile cannot fuse it; attn_rewrite.fuse can"


def uncaptured(workload: Workload, options: Options) -> list[SiteReport]:
    """From a real step, backward included."""
    report, options = Report(), replace(options, verify=False, strict=False, kernel="auto")
    with workload.seeded(), compiled(lambda graph, _: graph) as through:
        call = workload.instantiate()
        replace(call, model=fused(call.model, options, report, at_any_size=True)).step(through)
    sites = {site.location: site for site in report.sites if site.code != "excluded"}
    return [
        SiteReport(
            *(x.module, x.file, x.line, x.shape, x.dtype),
            code="outside-graph",
            reason=REASON,
            original_bytes=x.original_bytes,
            rewritten_bytes=x.original_bytes,
        )
        for x in sites.values()
    ]
