"""The report as users hold it."""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from attn_rewrite.report import html, text
from attn_rewrite.report.data import ReportData

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Report(ReportData):
    def to_dict(self) -> dict[str, Any]:
        """Ready for strict JSON: a number that is not finite becomes None."""
        return asdict(self, dict_factory=lambda items: {k: _finite(x) for k, x in items})

    def __str__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        return html.render(self)

    def plot(self) -> "Figure":
        """Peak memory against length. Needs matplotlib."""
        from attn_rewrite.report import plot

        return plot.figure(self)


def _finite(x: Any) -> Any:
    return None if isinstance(x, float) and not math.isfinite(x) else x
