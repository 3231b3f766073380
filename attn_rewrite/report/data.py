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
    code: str | None = None  # why it is declined or stays quadratic: a heading in docs/declined.md
    reason: str | None = None
    original_bytes: int = 0  # allocated between the inputs of attention and its result
    rewritten_bytes: int = 0
    approximate: bool = False
    weight_lost: float | None = None  # the share of attention weight outside the approximation
    findings: list[str] = field(default_factory=list)

    @property
    def fails_strict(self) -> bool:
        """Whether it takes quadratic memory that could matter, without having been asked to."""
        return self.code not in (None, "no-gain", "excluded")

    @property
    def location(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else "an unknown line"
        return f"{self.module} ({place})" if self.module else place


@dataclass
class Peaks:
    """The most memory that one call holds at once, weights and inputs included."""

    original_bytes: int
    rewritten_bytes: int
    measured: bool  # otherwise both are predicted
    length: int | None = None  # None where no axis of the inputs is known to be a length
    shape: list[int] = field(default_factory=list)  # of the first input
    original_seconds: float | None = None  # where measured
    rewritten_seconds: float | None = None


@dataclass
class Budget:
    """The longest inputs that are predicted to fit. 0 means that none does."""

    bytes: int
    original_length: int
    rewritten_length: int
    model_limit: int | None = None  # where the model refuses lengths that the budget allows
    # Each side's predicted bytes by length, up to its longest
    curves: dict[str, list[tuple[int, int]]] = field(default_factory=dict)


@dataclass
class Setup:
    """What was inspected."""

    model: str
    inputs: list[str]
    device: str
    train: bool


@dataclass
class ReportData:
    """`inspect` fills in everything. The backend knows only the sites."""

    sites: list[SiteReport] = field(default_factory=list)
    setup: Setup | None = None
    memory: Peaks | None = None
    lengths: list[Peaks] = field(default_factory=list)
    fuse_bytes: int | None = None  # the peak under `fuse`, where torch.compile misses attention
    budget: Budget | None = None
    verified_length: int | None = None  # set where sites were verified on a shorter input
    output_error: float | None = None  # of the whole model, relative to its largest output
    notes: list[str] = field(default_factory=list)
    usage: str | None = None  # the line of code that serves this model
