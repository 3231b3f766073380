"""The report as users hold it."""

import math
from dataclasses import asdict
from typing import Any

from attn_rewrite.report.data import ReportData
from attn_rewrite.report.text import render


class Report(ReportData):
    def to_dict(self) -> dict[str, Any]:
        """Ready for strict JSON: a number that is not finite becomes None."""
        return asdict(self, dict_factory=lambda items: {k: _finite(x) for k, x in items})

    def __str__(self) -> str:
        return render(self)


def _finite(x: Any) -> Any:
    return None if isinstance(x, float) and not math.isfinite(x) else x
