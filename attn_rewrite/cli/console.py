"""What the command says besides its report: errors, progress and exit codes."""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from enum import IntEnum

from attn_rewrite.report.text import printable


class Exit(IntEnum):
    OK = 0
    MODEL_FAILED = 1
    USAGE = 2
    MISMATCH = 3
    UNFUSED = 4
    INTERRUPTED = 130


class UsageError(Exception):
    """The message is one line that names the cause and the fix. Code to fill in may follow."""

    def __init__(self, message: str, stub: str = "") -> None:
        super().__init__(message)
        self.stub = stub


def complain(message: str, stub: str = "") -> None:
    print(f"attn-rewrite: {printable(message)}", file=sys.stderr)
    if stub:
        print("", *map(printable, stub.splitlines()), sep="\n", file=sys.stderr)


def brief(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:160]}".removesuffix(": ")


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A status line on a terminal, rubbed out at the end."""
    if not sys.stderr.isatty():
        yield lambda step: None
        return
    start = time.monotonic()

    def show(step: str) -> None:
        line = f"[{time.monotonic() - start:.0f} s] {printable(step)} ..."
        width = shutil.get_terminal_size().columns - 1
        print(f"\x1b[K{line[:width]}", end="\r", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        print("\x1b[K", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Send what the model prints to standard error, from C and from child processes too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        if sys.__stdout__:
            sys.__stdout__.flush()
        os.dup2(saved, 1)
        os.close(saved)
