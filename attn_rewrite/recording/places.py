"""What is learned about each place in the model's code where a recording starts."""

import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from attn_rewrite.internals import checkpoints
from attn_rewrite.report.data import SiteReport
from attn_rewrite.shapes.pairwise import LEAST_MASK, Kind, Pairing

PATIENCE = 2  # recordings in a row that may be computed whole, before the place runs eagerly
SHORTEST_REST, LONGEST_REST = 32, 2048  # starts that run eagerly before the next try
_LIBRARIES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent.parent}/"
_counter = itertools.count()
T = TypeVar("T")


class Match(NamedTuple):
    """What the pass made of a recording."""

    launch: Callable[..., Tensor] | None  # takes the recording's inputs
    sites: Sequence[SiteReport] = ()
    # The positions of the pairwise inputs that each site reads
    masks: Sequence[tuple[int, SiteReport]] = ()
    keeps_changing: bool = False  # so the pass was not asked


class Cause(NamedTuple):
    """Why pairwise tensors are stored."""

    code: str  # a heading in docs/declined.md
    reason: str


KEEPS_CHANGING = Cause(
    "keeps-changing", "its steps or their numbers keep changing, and each change costs a new match"
)


class Place:
    def __init__(
        self, module: str, file: str, line: int, is_approximated: bool, report: Callable[..., None]
    ) -> None:
        """`report` is the `report_unfused` of the model's rewriter."""
        self.module, self.file, self.line, self.report = module, file, line, report
        self.key = file, line, is_approximated  # the same for layers that can share their plans
        self.has_saved = False  # whether a kernel ever took one of its recordings
        self.is_attention = False  # whether its tensors met a softmax and values, or a dropout
        self.has_failed_strict = False
        self.is_reported = False
        self.keeps_changing = False
        self.reader = "a custom function or C++ code"  # which last needed its tensors whole
        self._failures = self._rest = self._failed_entries = 0
        self._is_recording = True
        self._checkpoints: list[weakref.ref[object]] = []

    @property
    def matters(self) -> bool:
        """Whether it must be watched even while it runs eagerly."""
        return self.has_saved or self.is_attention or self.has_failed_strict

    @property
    def cause(self) -> Cause:
        """Why its tensors were last stored."""
        if self.keeps_changing:
            return KEEPS_CHANGING
        return Cause("weights-escape", f"the scores are needed whole by {self.reader}")

    @property
    def is_resting(self) -> bool:
        return not self._is_recording

    def should_record(self, entries: int) -> bool:
        """Whether to record this start. The answer stands while a checkpoint may ask again."""
        if self._checkpoints:
            self._checkpoints = [hook for hook in self._checkpoints if hook() is not None]
        if not self._checkpoints:
            self._rest -= 1
            has_grown = entries > 2 * self._failed_entries
            self._is_recording = self._failures < PATIENCE or self._rest < 0 or has_grown
        if (hook := checkpoints.pack_hook()) is not None:
            self._checkpoints = [*{*self._checkpoints, checkpoints.lifetime_of(hook)}]
        return self._is_recording

    def note_failure(self, entries: int) -> None:
        """A recording was computed whole. Each further failure doubles the rest."""
        self._failures += 1
        self._failed_entries = entries
        self._rest = min(SHORTEST_REST << min(self._failures, 16) >> PATIENCE, LONGEST_REST)

    def note_match(self, match: Match) -> None:
        self.is_reported |= bool(match.sites)
        self.keeps_changing = match.keeps_changing

    def note_success(self) -> None:
        self._failures = 0


class Origin:
    """One start at a place. It lives as long as any tensor that comes from it."""

    is_stored = False  # whether its pairwise tensors have been computed
    is_consumed = False  # whether a product has summed over them
    is_fused = False  # whether a kernel has read them
    has_softmax = False
    is_triangle = False
    is_small = False  # whether it is stored only because blocks would not pay
    reads = 0  # by kernels, as their main origin

    def __init__(self, place: Place, pairing: Pairing, checkpoint: checkpoints.Identity) -> None:
        self.place, self.pairing, self.checkpoint = place, pairing, checkpoint
        self.rank = pairing.kind, next(_counter)

    @property
    def may_be_attention(self) -> bool:
        """Whether its dropout is the kernels'. Any other keeps eager's random numbers."""
        kind = self.pairing.kind
        return kind is Kind.PRODUCT or (kind is not Kind.MASK and self.has_softmax)

    @property
    def may_be_features(self) -> bool:
        """Whether its tensors may be a layer's input, as a table of positions by frequencies is."""
        return not (self.may_be_attention or self.pairing.is_surely_quadratic)

    @property
    def is_quadratic(self) -> bool:
        """Whether storing its tensors is worth a report, even if they never meet values."""
        if self.pairing.kind is Kind.MASK:
            return self.is_triangle and self.pairing.entries >= LEAST_MASK
        if self.has_softmax:
            return not self.pairing.may_be_logits
        return self.pairing.is_surely_quadratic and not self.is_small

    def note_computed(self) -> None:
        if not self.is_stored:
            self.is_stored = True
            self.place.note_failure(self.pairing.entries)

    def __del__(self) -> None:
        if not self.is_stored:
            self.place.note_success()


def model_frame() -> FrameType:
    """The innermost frame of the model's own code."""
    frame = sys._getframe(1)
    while frame.f_back and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def described(function: Any) -> str:
    """`function` for a message: its name, and the line of the model that is calling it."""
    frame, name = model_frame(), getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__"):  # of a property
        name = function.__self__.__name__
    return f"{name} ({Path(frame.f_code.co_filename).name}:{frame.f_lineno})"


def call_cut_off(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, from a frame that forgets its callers once it has ended.

    Tracing leaves tracebacks in cycles. Through their callers they would hold the model's frames,
    and so its tensors, which would then seem to outlive the fused call.
    """
    (result,) = (function(*args) for _ in range(1))  # a generator's frame is such a one
    return result


@lru_cache(1024)
def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES)
