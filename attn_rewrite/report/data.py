"""The report, as plain data."""

from dataclasses import dataclass, field


@dataclass
class SiteReport:
    """One attention in the model, rewritten or not."""

    module: str  # as named_modules() spells it; empty for the top-level module or a function
    file: str | None
    line: int | None
    shape: list[int]  # of the scores
    dtype: str
    rewritten: bool = False
    recognised: list[str] = field(default_factory=list)
    kernel: str | None = None
    verified: bool | None = None  # None where no comparison was made
    error: float | None = None  # the largest, relative to the original's largest magnitude
    sampled_rows: int | None = None  # None where every query row was compared
    code: str | None = None  # why it was declined: a heading in docs/declined.md
    reason: str | None = None
    original_bytes: int = 0  # allocated between the inputs of attention and its result
    rewritten_bytes: int = 0
    approximate: bool = False
    weight_lost: float | None = None  # the share of attention weight outside the approximation
    findings: list[str] = field(default_factory=list)

    @property
    def location(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else "an unknown line"
        return f"{self.module} ({place})" if self.module else place


@dataclass
class Report:
    sites: list[SiteReport] = field(default_factory=list)
