"""The fused calls that are running in a thread, and what they share."""

import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, Protocol

import torch

from attn_rewrite.deferred.steps import Node, Values
from attn_rewrite.internals import checkpoints
from attn_rewrite.options import Options, is_named
from attn_rewrite.recording.inputs import Keeper
from attn_rewrite.recording.places import Cause, Match, Origin, Place, model_frame
from attn_rewrite.recording.plans import Plan
from attn_rewrite.report.data import SiteReport
from attn_rewrite.shapes.pairwise import Limits, Pairing

WatchList = frozenset[Any]  # the functions that the mode must look at


class Rewriter(Protocol):
    options: Options
    plans: dict[Hashable, Plan | None]

    def match(self, root: Node, inputs: Values, origin: Origin) -> Match:
        """The pass's way to compute `root` from tensors like `inputs`."""

    def report_unfused(self, place: Place, shape: Any, dtype: Any, cause: Cause) -> None:
        """Report pairwise tensors that were stored."""

    def check_mask(self, site: SiteReport, mask: torch.Tensor) -> None:
        """Report a rewritten `site` if the model has made the pairwise `mask` that it reads."""


class Scope:
    """A fused module or function, and what has been learned about its own code."""

    def __init__(self, rewriter: Rewriter, name: str, limits: Limits) -> None:
        self.rewriter, self.name, self.limits = rewriter, name, limits
        self.is_excluded = is_named(name, rewriter.options.exclude)
        self.is_approximated = is_named(name, rewriter.options.logsparse_modules)
        self.is_compiled = False  # so that a change of mode would have it compiled again
        self.places: dict[Hashable, Place] = {}
        self.watch_lists: dict[Hashable, WatchList] = {}  # by the signature of its arguments
        self.seemed_quiet: set[Hashable] = set()  # signatures, on their first call
        self.outermost_calls = 0
        # A plain scope has been quiet, and no two axes have ever met in it. Within a call of known
        # sizes it is taken to be quiet at any size.
        self.is_plain, self.may_be_plain = False, True


@dataclass
class Findings:
    """What the mode sees of a call that it learns from."""

    shapes: list[torch.Size]  # of the arguments
    is_checkpointed: bool
    has_softmax: bool = False
    pairings: set[Pairing] = field(default_factory=set)  # that might give scores, of any size
    starts: set[tuple[Any, Place]] = field(default_factory=set)  # each with its function
    useful: set[Any] = field(default_factory=set)  # other functions that had to be seen


class Run:
    """What the calls within one outermost call share."""

    def __init__(self) -> None:
        self.keeper = Keeper()
        self.recordings: list[weakref.ref[Any]] = []
        self.open_scores: list[weakref.ref[Origin]] = []  # which have yet to meet their values
        self.has_stored_scores = False
        # Results of unrecorded calls, by their last two sizes. They are scores if a softmax
        # follows. None stands for a shape that a layer has given.
        self.unrecorded: dict[tuple[int, ...], tuple[Place, Cause] | None] = {}
        self.unfused: dict[Place, tuple[Any, Any, Cause]] = {}  # which are yet to be reported

    def note_unfused(self, place: Place, shape: Any, dtype: Any, cause: Cause) -> None:
        """Note that `place` has stored scores. `strict` must not raise while they are half made."""
        if not place.is_reported:
            self.unfused.setdefault(place, (shape, dtype, cause))

    def report_unfused(self) -> None:
        """Report all that has been noted. Under `strict` that raises."""
        unfused, self.unfused = self.unfused, {}
        for place, details in unfused.items():
            place.report(place, *details)

    def needs_mode(self) -> bool:
        """Whether every call must be seen, even in a quiet module."""
        if self.open_scores:
            self.open_scores = [x for x in self.open_scores if (y := x()) and not y.is_consumed]
        if not self.open_scores:
            self.has_stored_scores = False
        return bool(self.open_scores) or (self.keeper.has_facts and self.keeper.has_loans())


class Call:
    """One call of a scope. Only the functions that it has `watched` may start recordings."""

    findings: Findings | None = None
    is_audit = False

    def __init__(
        self,
        scope: Scope,
        watched: WatchList,
        parent: "Call | None",
        frame: FrameType,
        repeat: Callable[..., Any],
    ) -> None:
        """`repeat(scope, watched, function, *args)` calls `function` as this call's own code."""
        self.scope, self.watched, self.parent = scope, watched, parent
        self.is_quiet = not (watched or scope.is_excluded)  # so quiet calls in it need no state
        self.frame, self.repeat = frame, repeat
        self.run: Run = parent.run if parent else Run()

    def place(self, frame: FrameType | None = None) -> Place:
        """The place of the model's running instruction, which is made on first use."""
        scope, frame = self.scope, frame or model_frame()
        key = frame.f_code, frame.f_lasti, torch.is_grad_enabled()
        if key not in scope.places:
            file, report = frame.f_code.co_filename, scope.rewriter.report_unfused
            scope.places[key] = Place(
                scope.name, file, frame.f_lineno, scope.is_approximated, report
            )
        return scope.places[key]

    def note_useful(self, function: Any) -> None:
        """Have `function` watched from now on, though it has started nothing."""
        if self.findings is not None:
            self.findings.useful.add(function)

    def repeat_in_recomputation(self) -> bool:
        """Have the running checkpoints recompute as the code of the calls in which they began.

        Returns False if one that began in this call cannot be reached.
        """
        call: Call | None = self
        inner, reached = sys._getframe(), []
        while call is not None:
            runner = partial(call.repeat, call.scope, call.watched)
            reached.append(checkpoints.recompute_through(runner, inner, call.frame))
            inner, call = call.frame, call.parent
        return reached[0]


class _Thread(threading.local):
    call: Call | None = None  # the innermost


thread = _Thread()
