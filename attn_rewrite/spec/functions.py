"""What each op means, in PyTorch. Arguments share one dtype, a condition apart."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attn_rewrite.spec.expr import Expr

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "floordiv": torch.floor_divide,
    "mod": torch.remainder,
    "pow": torch.pow,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "neg": torch.neg,
    "abs": torch.abs,
    "floor": torch.floor,
    "exp": torch.exp,
    "log": torch.log,
    "log2": torch.log2,
    "log1p": torch.log1p,
    "sqrt": torch.sqrt,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "erf": torch.erf,
    "sin": torch.sin,
    "cos": torch.cos,
    "eq": torch.eq,
    "ne": torch.ne,
    "lt": torch.lt,
    "le": torch.le,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "where": torch.where,
    "detach": torch.clone,
}
COMPARISONS = frozenset({"eq", "ne", "lt", "le"})


def compute(expr: Expr, args: Sequence[Tensor]) -> Tensor:
    """The value of an interior node other than a load, given its arguments' values."""
    if expr.op == "cast":
        return args[0].to(expr.dtype)
    if expr.op == "round":
        return args[0].to(getattr(torch, str(expr.value))).to(expr.dtype)
    return FUNCTIONS[expr.op](*args)
