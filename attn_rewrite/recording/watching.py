"""Learning, from a call that is watched in full, what the mode must look at next time.

A scope is *quiet* at some sizes if nothing need be looked at, so that the mode can be off.
"""

import math
from collections.abc import Hashable

from attn_rewrite.internals import dynamo
from attn_rewrite.recording.mode import ALWAYS_WATCHED, EVERYTHING
from attn_rewrite.recording.running import Call, Findings, WatchList

NOTHING: WatchList = frozenset()
MOST_SIGNATURES = 1024  # of one scope
# A branch can hide attention from a few calls. So these outermost calls are watched in full again.
FIRST_AUDIT, LONGEST_BETWEEN_AUDITS = 8, 256


def is_audit(calls: int) -> bool:
    """Whether to watch all of the outermost call that has this number."""
    return calls >= FIRST_AUDIT and (calls % LONGEST_BETWEEN_AUDITS == 0 or calls.bit_count() == 1)


def learn(call: Call, findings: Findings, signature: Hashable) -> None:
    """Note the watch list for `signature`, once it is clear. It never shrinks again."""
    scope, watched = call.scope, _watch_list(call, findings)
    if watched or findings.starts or findings.pairings:
        scope.is_plain, scope.may_be_plain = False, False
    if watched is None or len(scope.watch_lists) >= MOST_SIGNATURES:
        return
    if watched or signature in scope.seemed_quiet:
        scope.watch_lists[signature] = watched | scope.watch_lists.get(signature, NOTHING)
        scope.is_plain = scope.may_be_plain
    elif len(scope.seemed_quiet) < MOST_SIGNATURES:
        scope.seemed_quiet.add(signature)  # one call could have skipped its attention


def _watch_list(call: Call, findings: Findings) -> WatchList | None:
    """None while a place has yet to show whether it gains anything."""
    if _may_hide_its_length(call, findings):
        return EVERYTHING
    places = [place for _, place in findings.starts]
    if findings.useful or any(place.matters for place in places) or _must_not_miss(call, findings):
        started = {function for function, _ in findings.starts}
        return ALWAYS_WATCHED | (EVERYTHING & (findings.useful | started))
    return NOTHING if all(place.is_resting for place in places) else None


def _may_hide_its_length(call: Call, findings: Findings) -> bool:
    """Whether attention that was too small could be large for arguments of much the same sizes.

    It could not if its queries are few, and the arguments tell their number.
    """
    if not (findings.has_softmax or not findings.shapes) or findings.starts:
        return False
    runs = (x[a:b] for x in findings.shapes for b in range(len(x) + 1) for a in range(b + 1))
    told = {*map(math.prod, runs)}
    return any(
        x.queries not in told or call.scope.limits.is_near(x.queries) for x in findings.pairings
    )


def _must_not_miss(call: Call, findings: Findings) -> bool:
    """Whether a product must be seen in a scope that has shown none worth recording.

    An audit could find one between a checkpoint's two passes, and `strict` cannot wait for one.
    """
    scope = call.scope
    rows = max((math.prod(shape[:-1]) for shape in findings.shapes), default=scope.limits.length)
    return findings.is_checkpointed or (
        scope.rewriter.options.strict and rows >= scope.limits.length
    )


dynamo.never_compile(learn, is_audit)
