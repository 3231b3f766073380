"""Running a fused module or function, with the mode on only where it can find something.

The mode costs microseconds for every call into PyTorch. So a scope is watched in full only when
its arguments have new sizes. From then on the mode looks at the functions that mattered. If none
did, it runs with the mode off. The modules that it calls decide for themselves.
"""

import sys
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

from attn_rewrite.internals import ambient, checkpoints, dispatch, dynamo, function_modes
from attn_rewrite.recording.mode import EVERYTHING, WATCHER
from attn_rewrite.recording.recording import settle
from attn_rewrite.recording.running import Call, Findings, Scope, WatchList, thread
from attn_rewrite.recording.signatures import shapes_in, signature_of
from attn_rewrite.recording.watching import NOTHING, is_audit, learn

Function = Callable[..., Any]


def call_scope(scope: Scope, function: Function, args: Any, kwargs: Any, is_training: bool) -> Any:
    """Call `function` as the code of `scope`."""
    parent = thread.call
    if scope.is_excluded or scope.is_compiled:
        return _run(scope, NOTHING, function, args, kwargs)
    if scope.is_plain and parent is not None and parent.watched is not EVERYTHING:
        return _run(scope, NOTHING, function, args, kwargs)
    scope.outermost_calls += parent is None
    audits = is_audit(scope.outermost_calls) if parent is None else parent.is_audit
    signature = signature_of(args, kwargs, is_training)
    if audits or signature not in scope.watch_lists:
        # Nothing starts under a transform, or in what Dynamo compiles, so that teaches nothing.
        to_learn = None if dynamo.frame_handler() or ambient.is_transformed() else signature
        return _run(scope, EVERYTHING, function, args, kwargs, to_learn, audits)
    watched = scope.watch_lists[signature]
    if not watched and parent is not None and parent.is_quiet:
        return function(*args, **kwargs)
    return _run(scope, watched, function, args, kwargs)


def _repeat(scope: Scope, watched: WatchList, function: Function, *args: Any) -> Any:
    return _run(scope, watched, function, args, {})


def _run(
    scope: Scope,
    watched: WatchList,
    function: Function,
    args: Any,
    kwargs: Any,
    to_learn: Hashable = None,
    audits: bool = False,
) -> Any:
    """Call `function` with the mode as `watched` needs it, and learn from it for a signature."""
    if not dispatch.are_functions_enabled():  # as in the backward of a subclass's tensor
        with dispatch.with_functions():
            return _run(scope, watched, function, args, kwargs, to_learn, audits)
    parent, has_failed = thread.call, True
    try:
        call = _enter(scope, watched, sys._getframe())
        if to_learn is not None:
            call.findings, call.is_audit = _new_findings(args, kwargs), audits
        result = function(*args, **kwargs)
        if call.run.unfused:  # before learning, or a call that fails `strict` could pass next time
            call.run.report_unfused()
        if call.findings is not None:
            learn(call, call.findings, to_learn)
        has_failed = False
        return result
    finally:
        _leave(parent, has_failed)


def _enter(scope: Scope, watched: WatchList, frame: FrameType) -> Call:
    call = thread.call = Call(scope, watched, thread.call, frame, _repeat)
    function_modes.switch(WATCHER, bool(watched) or call.run.needs_mode())
    return call


def _leave(parent: Call | None, has_failed: bool) -> None:
    call, thread.call = thread.call, parent
    is_on = parent is not None and (bool(parent.watched) or parent.run.needs_mode())
    function_modes.switch(WATCHER, is_on)
    if call is None or call is parent:  # it was interrupted before it began
        return
    del call.frame  # which holds the call, and its arguments
    if parent is None and call.run.recordings:
        settle(call.run, has_failed)
        if not has_failed:
            call.run.report_unfused()


def _new_findings(args: Any, kwargs: Any) -> Findings:
    return Findings(shapes_in(args, kwargs), checkpoints.may_be_recomputed())


dynamo.never_compile(call_scope, _repeat, _run, callees=False)
dynamo.never_compile(_enter, _leave, _new_findings)
