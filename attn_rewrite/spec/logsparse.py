"""The LogSparse pattern: a token sees itself, a local window, and every power-of-two distance."""

from attn_rewrite.spec.algebra import Term, call
from attn_rewrite.spec.expr import Expr


def logsparse(age: Expr, keys: Expr, window: Term | None, restart: int | None = None) -> Expr:
    """Whether a key `age` tokens away, in either direction, is in the pattern.

    The window is log2(keys) by default. The pattern repeats every `restart` tokens.
    """
    distance = call("abs", age)
    if restart is not None:
        distance = call("mod", distance, restart)
    if window is None:  # d <= log2(n) is 2^d <= n
        near = call("le", call("shl", 1, call("minimum", distance, 30)), keys)
    else:
        near = call("le", distance, window)
    return call("or", near, call("eq", call("and", distance, call("sub", distance, 1)), 0))
