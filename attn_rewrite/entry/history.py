"""What the backend and `fuse` have met in this process."""

from attn_rewrite.report.report import Report

HISTORY = Report()


def compiled_report() -> Report:
    """Every attention site that the backend or `fuse` has met in this process, in order."""
    return Report(list(HISTORY.sites))
