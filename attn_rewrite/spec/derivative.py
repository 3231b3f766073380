"""Reverse-mode differentiation of expressions, with PyTorch's choices at the corners."""

import math
from collections.abc import Callable, Collection
from functools import lru_cache, partial

from attn_rewrite.spec.algebra import Term, call, cast
from attn_rewrite.spec.expr import Expr, node, walk
from attn_rewrite.spec.functions import COMPARISONS

add, sub, mul, div, neg, where, eq, lt = (
    partial(call, op) for op in ("add", "sub", "mul", "div", "neg", "where", "eq", "lt")
)


def _larger(g: Expr, a: Expr, b: Expr) -> Expr:
    """maximum's gradient in `a`. A tie splits it."""
    return where(lt(a, b), 0, where(eq(a, b), mul(g, 0.5), g))


def _power(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    base = where(eq(b, 0), 0, mul(g, mul(b, call("pow", a, sub(b, 1)))))
    return base, where(eq(a, 0), 0, mul(g, mul(y, call("log", a))))


# op: (gradient, result, *arguments) -> each argument's gradient.
RULES: dict[str, Callable[..., tuple[Term | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, neg(g)),
    "mul": lambda g, y, a, b: (mul(g, b), mul(g, a)),
    "div": lambda g, y, a, b: (div(g, b), neg(mul(g, div(y, b)))),
    "mod": lambda g, y, a, b: (g, neg(mul(g, call("floordiv", a, b)))),
    "pow": _power,
    "maximum": lambda g, y, a, b: (_larger(g, a, b), _larger(g, b, a)),
    "minimum": lambda g, y, a, b: (_larger(g, b, a), _larger(g, a, b)),
    "neg": lambda g, y, a: (neg(g),),
    "abs": lambda g, y, a: (where(lt(a, 0), neg(g), where(lt(0, a), g, 0)),),
    "exp": lambda g, y, a: (mul(g, y),),
    "log": lambda g, y, a: (div(g, a),),
    "log2": lambda g, y, a: (div(g, mul(a, math.log(2))),),
    "log1p": lambda g, y, a: (div(g, add(a, 1)),),
    "sqrt": lambda g, y, a: (div(g, mul(y, 2)),),
    "tanh": lambda g, y, a: (mul(g, sub(1, mul(y, y))),),
    "sigmoid": lambda g, y, a: (mul(g, mul(y, sub(1, y))),),
    "erf": lambda g, y, a: (mul(g, mul(call("exp", neg(mul(a, a))), 2 / math.sqrt(math.pi))),),
    "sin": lambda g, y, a: (mul(g, call("cos", a)),),
    "cos": lambda g, y, a: (neg(mul(g, call("sin", a))),),
    "where": lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    "cast": lambda g, y, a: (cast(g, a.dtype),),
    "round": lambda g, y, a: (g,),
}
# These pass no gradient back.
FLAT = COMPARISONS | {"floordiv", "floor", "and", "or", "xor", "not", "shl", "shr", "detach"}


def gradients(root: Expr, operands: Collection[int] = ()) -> dict[Expr, Expr]:
    """The gradient of `root` in its `score` or `weight`, and in each load of `operands`.

    Each is an expression in `grad`, the gradient that reaches `root`. A leaf that receives
    nothing is absent.
    """
    return _gradients(root, frozenset(operands))


@lru_cache(1024)
def _gradients(root: Expr, operands: frozenset[int]) -> dict[Expr, Expr]:
    flowing = {root: node("grad", root.dtype)}
    leaves = {}
    for expr in reversed(walk(root)):
        if (g := flowing.get(expr)) is None:
            continue
        if expr.op in ("score", "weight") or (expr.op == "load" and expr.number in operands):
            leaves[expr] = g
        elif expr.op in RULES:
            for arg, part in zip(expr.args, RULES[expr.op](g, expr, *expr.args), strict=True):
                if isinstance(part, Expr) and arg.dtype.is_floating_point:
                    flowing[arg] = add(flowing[arg], part) if arg in flowing else part
    return leaves
