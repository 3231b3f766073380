"""The report for a notebook."""

from html import escape

from tabulate import tabulate

from attn_rewrite.report import text
from attn_rewrite.report.data import ReportData


def render(report: ReportData) -> str:
    parts = [
        f"<pre>{escape(part)}</pre>"
        if isinstance(part, str)
        else tabulate(part.rows, part.headers, "html", disable_numparse=True)  # which escapes
        for part in text.sections(report)
    ]
    return "\n".join(parts)
