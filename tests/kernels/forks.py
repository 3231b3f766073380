"""Forks while another thread is in the middle of some work. A script, for a process of its own.

    python -m tests.kernels.forks [PLACE...]

For each place it prints whether the child could compute attention.
"""

import os
import signal
import sys
import threading
from contextlib import contextmanager
from functools import partial
from importlib.machinery import PathFinder
from unittest import mock

import torch

from attn_rewrite import flash_attention, fuse
from attn_rewrite.kernels.cpu import kernel

Q = torch.randn(1, 2, 70, 8)
PATIENCE = 30  # seconds, after which a child counts as hung


def attend(scale):
    """A new scale compiles a new kernel."""
    got = flash_attention(Q, Q, Q, scale=scale, kernel="cpu")
    torch.testing.assert_close(got, (Q @ Q.mT * scale).softmax(-1) @ Q)


def pausing(owner, name, pause):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *x, **y: (pause(), original(*x, **y))[1])


@contextmanager
def importing(pause):
    """It must come first."""

    class Finder:
        def find_spec(name, *_):
            if name == f"{kernel.__package__}.build":  # `launch` is half imported
                spec = PathFinder.find_spec(name, *_)
                pausing(spec.loader, "exec_module", pause).start()
                return spec

    with mock.patch.object(sys, "meta_path", [Finder, *sys.meta_path]):
        yield partial(attend, 0.1), partial(attend, 0.1)


@contextmanager
def compiling(pause):
    from attn_rewrite.kernels.cpu import target

    with pausing(target, "_optimised", pause):
        yield partial(attend, 0.2), partial(attend, 0.2)


@contextmanager
def in_a_cached_property(pause):
    from attn_rewrite.kernels.cpu import build

    with pausing(build, "Executable", pause):
        yield partial(attend, 0.3), partial(attend, 0.4)


@contextmanager
def in_llvmlite(pause):
    from llvmlite import binding

    callbacks = pause, lambda: None
    binding.ffi.register_lock_callback(*callbacks)
    yield binding.get_process_triple, partial(attend, 0.5)
    binding.ffi.unregister_lock_callback(*callbacks)


@contextmanager
def matching(pause):
    from attn_rewrite.kernels.cpu import target

    fused, x = fuse(lambda x: (x @ x.mT).tanh().softmax(-1) @ x), torch.randn(2, 600, 8)
    with pausing(target, "_optimised", pause):
        yield partial(fused, x), partial(fused, x)


def child_finishes(place):
    """`place` gives the thread's work and the child's, and calls `pause` within the first."""
    paused, forked = threading.Event(), threading.Event()

    def pause():
        if not paused.is_set():
            paused.set()
            forked.wait(0.5)  # a fork that waits for this thread comes only afterwards

    with place(pause) as (work, childs_work):
        thread = threading.Thread(target=work)
        thread.start()
        assert paused.wait(PATIENCE)
        if (child := os.fork()) == 0:
            signal.alarm(PATIENCE)
            try:
                childs_work()
                os._exit(0)
            finally:
                os._exit(1)
        forked.set()
        thread.join()
        work()  # the parent has its locks back too
    return os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    torch.set_num_threads(1)  # OpenMP's own threads do not survive a fork
    for name in sys.argv[1:]:
        print(name, child_finishes(globals()[name]), flush=True)
