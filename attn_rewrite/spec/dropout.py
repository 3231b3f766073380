"""Dropout as an expression: a hash of the seed and the position.

Every kernel then draws the same mask, whatever its tiling, and backward draws it again. Rows and
columns get 64-bit keys from SplitMix64's finaliser, which leaves each pair five 32-bit operations.
"""

import torch

from attn_rewrite.spec.algebra import call, cast, const
from attn_rewrite.spec.expr import Expr


def dropout(x: Expr, p: float, seed: Expr, row: Expr, column: Expr) -> Expr:
    """`x` dropped with probability `p`. `row` and `column` are int64s that name the element."""
    if p == 1:
        return call("mul", x, 0)
    threshold, scale = threshold_and_scale(p)
    return thresholded(x, const(threshold, torch.int32), const(scale, x.dtype), seed, row, column)


def threshold_and_scale(p: float) -> tuple[int, float]:
    """The least int32 hash of an element that is kept, and what that element is multiplied by."""
    return min(round(p * 2**32), 2**32 - 1) - 2**31, 1 / (1 - p) if p < 1 else 0.0


def thresholded(x: Expr, threshold: Expr, scale: Expr, seed: Expr, row: Expr, column: Expr) -> Expr:
    """As `dropout`, with the rate as two expressions, which may differ from call to call."""
    row_key = _mixed(call("add", seed, row))
    column_key = _mixed(call("sub", call("not", seed), column))
    multiplier = call("or", cast(call("shr", row_key, 32), torch.int32), 1)
    bits = call("xor", cast(row_key, torch.int32), cast(column_key, torch.int32))
    bits = call("mul", bits, multiplier)
    bits = call("mul", call("xor", bits, call("shr", bits, 15)), 0x2C1B3C6D)
    # A product, not a choice: a dropped NaN stays NaN, as in eager.
    return call("mul", x, call("where", call("le", threshold, bits), scale, const(0, x.dtype)))


def _mixed(x: Expr) -> Expr:
    x = call("mul", x, _signed(0x9E3779B97F4A7C15))
    x = call("mul", _folded(x, 30), _signed(0xBF58476D1CE4E5B9))
    x = call("mul", _folded(x, 27), _signed(0x94D049BB133111EB))
    return _folded(x, 31)


def _folded(x: Expr, shift: int) -> Expr:
    return call("xor", x, call("and", call("shr", x, shift), 2 ** (64 - shift) - 1))


def _signed(bits: int) -> int:
    return bits - 2**64
