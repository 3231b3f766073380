"""The LogSparse pattern: a token sees itself, a local window, and every power-of-two distance."""

import math

from attn_rewrite.spec.algebra import call
from attn_rewrite.spec.expr import Expr


def logsparse(age: Expr, window: Expr, *, causal: bool, restart: int | None = None) -> Expr:
    """Whether a key `age` tokens back is visible. The pattern repeats every `restart` tokens."""
    distance = call("abs", age)
    if restart is not None:
        distance = call("mod", distance, restart)
    power_of_two = call("eq", call("and", distance, call("sub", distance, 1)), 0)
    visible = call("or", call("le", distance, window), power_of_two)
    return call("and", call("le", 0, age), visible) if causal else visible


def default_window(keys: int) -> int:
    return int(math.log2(max(keys, 2)))
