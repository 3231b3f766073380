"""What the backend and `fuse` have met in this process."""

from collections.abc import Iterable
from typing import Any

from attn_rewrite.report.data import SiteReport
from attn_rewrite.report.report import Report

MOST_SITES = 10_000


class _LatestSites(list[SiteReport]):
    """Forgets all but the latest sites. A deque would raise if one thread searched it while
    another added to it."""

    def append(self, site: SiteReport) -> None:
        self.extend([site])

    def extend(self, sites: Iterable[SiteReport]) -> None:
        super().extend(sites)
        del self[:-MOST_SITES]

    def __iadd__(self, sites: Iterable[SiteReport]) -> Any:  # type: ignore[override, misc]
        self.extend(sites)
        return self


HISTORY = Report(_LatestSites())


def compiled_report() -> Report:
    """The latest 10,000 attention sites that the backend or `fuse` has met, in order."""
    return Report(list(HISTORY.sites))
