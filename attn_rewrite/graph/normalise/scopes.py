"""The `no_grad` and autocast blocks of an exported program, which it holds as nested graphs.

Each is traced in line, under its mode, between two marks. The rewritten graph nests it again.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import Node

from attn_rewrite.graph.nodes import OPAQUE, inherited
from attn_rewrite.internals import exports, tracing


def begin_scope(kind: str, *settings: Any) -> None:
    """Marks the start of a block. `kind` is a key of `exports.SCOPES`."""


def end_scope() -> None:
    """Marks the end of the innermost block."""


@contextlib.contextmanager
def traced_scope(block: Node, kind: str, settings: Sequence[Any]) -> Iterator[None]:
    """Enter a block's mode, and leave only the two marks of that in the trace."""
    _mark(block, begin_scope, kind, *settings)
    with contextlib.ExitStack() as mode:
        with tracing.untraced():
            mode.enter_context(exports.SCOPES[kind].mode(*settings))
        yield
        with tracing.untraced():
            mode.close()
    _mark(block, end_scope)


def _mark(block: Node, target: Any, *args: Any) -> None:
    mark = tracing.tracer().create_node("call_function", target, args, {})
    mark.meta = inherited(block) | {OPAQUE: True}
