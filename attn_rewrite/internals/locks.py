"""Locks that a forked child never finds held.

A child has only the thread that forked, so nothing there would release another thread's lock, or
finish the work that it protects. A fork therefore waits until it holds every one of ours.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from functools import cached_property
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_registering = threading.RLock()
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_held_for_fork: list[contextlib.ExitStack] = []


def fork_safe_lock() -> contextlib.AbstractContextManager[Any]:
    """A new reentrant lock that forks wait for."""
    lock = threading.RLock()
    make_forks_wait_for(lock)
    return lock


def make_forks_wait_for(lock: Any) -> None:
    """`lock` must be reentrant, as its holder may be the one that forks."""
    with _registering:
        _locks.add(lock)


def _take_all() -> None:
    """Acquire every lock. It waits for one only while it holds no other, so any order is safe."""
    busy: Any = _registering
    while True:
        with contextlib.ExitStack() as taken:
            taken.enter_context(busy)
            for lock in _every_lock():
                if not lock.acquire(blocking=False):
                    busy = lock
                    break
                taken.callback(lock.release)
            else:
                _held_for_fork.append(taken.pop_all())
                return


def _every_lock() -> Iterator[Any]:
    yield _registering  # first, so that the set stays as it is
    yield from list(_locks)


def _release_all() -> None:
    if _held_for_fork:  # unless the wait was interrupted
        _held_for_fork.pop().close()


def _renew_cached_properties() -> None:
    """Give each `cached_property` of ours a new lock. Before Python 3.12 it computes under one."""
    modules = [x for name, x in list(sys.modules.items()) if name.startswith(f"{_PACKAGE}.") and x]
    classes = {x for module in modules for x in vars(module).values() if issubclass(type(x), type)}
    ours = (x for x in classes if x.__module__.startswith(f"{_PACKAGE}."))
    for attribute in (x for owner in ours for x in vars(owner).values()):
        if isinstance(attribute, cached_property):
            vars(attribute)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
    if sys.version_info < (3, 12):
        os.register_at_fork(after_in_child=_renew_cached_properties)
