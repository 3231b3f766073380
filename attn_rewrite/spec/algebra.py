"""Building expressions. Each constructor simplifies, so one meaning tends to one form.

Spellings of a mask converge here: `tril(ones) == 0`, `arange[:, None] < arange` and
`1 - keep.float()` all end as comparisons of `age`, which is what `visibility` reads.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping

import torch

from attn_rewrite.internals import dispatch
from attn_rewrite.spec.expr import (
    AGE,
    FALSE,
    KEY,
    QUERY,
    TRUE,
    Expr,
    Number,
    dtype_name,
    node,
    walk,
    widened,
)
from attn_rewrite.spec.functions import COMPARISONS, compute

Term = Expr | Number

# Positions and constants this small survive any short chain of these ops in 32 bits.
SMALL = 2**24
_NON_GROWING = COMPARISONS | {
    *("add", "sub", "neg", "abs", "floordiv", "mod", "minimum", "maximum"),
    *("and", "or", "xor", "not", "shr"),
}


def const(value: Number, dtype: torch.dtype) -> Expr:
    """`value` as `dtype` stores it."""
    return _const(repr(value), value, dtype)


@functools.lru_cache(4096)
def _const(_: str, value: Number, dtype: torch.dtype) -> Expr:
    exact = torch.float64 if isinstance(value, float) else torch.int64
    with dispatch.real_tensors():
        stored = torch.tensor(value, dtype=exact, device="cpu").to(dtype).item()
    return node("const", widened(dtype), value=stored)


def call(op: str, *terms: Term) -> Expr:
    """`op` of `terms`. Bare numbers take the type of the expressions beside them."""
    values = terms[1:] if op == "where" else terms
    dtype = next((term.dtype for term in values if isinstance(term, Expr)), torch.float32)
    args = [term if isinstance(term, Expr) else const(term, dtype) for term in terms]
    assert all(arg.dtype == dtype for arg in args[op == "where" :]), (op, args)
    return _simplified(node(op, torch.bool if op in COMPARISONS else dtype, *args))


def cast(x: Expr, dtype: torch.dtype) -> Expr:
    """`x.to(dtype)`, rounding included."""
    wide = widened(dtype)
    if x.dtype != wide:
        x = call("ne", x, 0) if wide == torch.bool else _simplified(node("cast", wide, x))
    return x if wide == dtype else _simplified(node("round", wide, x, value=dtype_name(dtype)))


def all_of(*conditions: Expr) -> Expr:
    return functools.reduce(functools.partial(call, "and"), conditions, TRUE)


def conjuncts(condition: Expr) -> list[Expr]:
    if condition.op == "and":
        return [part for arg in condition.args for part in conjuncts(arg)]
    return [] if condition is TRUE else [condition]


def transform(root: Expr, change: Callable[[Expr, list[Expr]], Expr | None]) -> Expr:
    """Rebuild bottom-up. `change` gets each node and its new arguments, and may replace it."""
    new: dict[Expr, Expr] = {}
    for expr in walk(root):
        args = [new[arg] for arg in expr.args]
        new[expr] = change(expr, args) or _with(expr, *args)
    return new[root]


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return transform(root, lambda expr, _: replacements.get(expr))


def assuming(root: Expr, condition: Expr) -> Expr:
    """`root` at the positions where `condition` holds."""
    parts = conjuncts(condition)
    return substitute(root, {call("not", c): FALSE for c in parts} | dict.fromkeys(parts, TRUE))


def _with(expr: Expr, *args: Expr) -> Expr:
    if args == expr.args:
        return expr
    return _simplified(node(expr.op, expr.dtype, *args, value=expr.value))


def _simplified(expr: Expr) -> Expr:
    if expr.op == "load":
        return expr
    for rule in (_fold, _identity, _logic, _into_choice, _narrow, _by_age):
        if (result := rule(expr)) is not None:
            return result
    return expr


@functools.lru_cache(4096)
def _fold(expr: Expr) -> Expr | None:
    if any(arg.op != "const" for arg in expr.args):
        return None
    with dispatch.real_tensors():
        args = [torch.tensor(arg.value, dtype=arg.dtype, device="cpu") for arg in expr.args]
        return node("const", expr.dtype, value=compute(expr, args).item())


def _identity(expr: Expr) -> Expr | None:
    match expr.op, expr.args:
        case ("add" | "sub", (x, Expr("const", value=0))) | ("add", (Expr("const", value=0), x)):
            return x  # x + 0
        case ("mul" | "div", (x, Expr("const", value=1))) | ("mul", (Expr("const", value=1), x)):
            return x  # x * 1
        case "mul", (_, Expr("const", value=0) as zero) if not expr.dtype.is_floating_point:
            return zero  # a float could be NaN
        case "mul", (Expr("const") as c, x):
            return call("mul", x, c)  # constants go on the right
        case "div", (x, Expr("const") as c) if (
            x.depends_on_scores and 1e-30 < abs(c.constant or 0) < 1e30
        ):
            return call("mul", x, call("div", 1, c))  # x / c = x * (1 / c), to rounding
        case "mul", (
            Expr("mul", args=(Expr("score") as x, Expr("const") as a)),
            Expr("const") as b,
        ):
            return call("mul", x, call("mul", a, b))  # (s * a) * b = s * (a * b), to rounding
        case "round", (Expr("round") as x,) if x.value == expr.value:
            return x  # rounding twice is rounding once
        case "cast", (Expr("cast", torch.int64, (x,)),) if x.dtype == torch.int32:
            return cast(x, expr.dtype)  # widening on the way loses nothing
        case ("le", (Expr("const", value=0), Expr("axis"))) | (
            "lt",
            (Expr("axis"), Expr("const", value=0)),
        ):
            return TRUE if expr.op == "le" else FALSE  # positions start at 0
        case "detach", (x,) if not x.depends_on_scores and "load" not in x.ops:
            return x  # there is no gradient to stop
    return None


def _logic(expr: Expr) -> Expr | None:
    match expr.op, expr.args:
        case "where", (Expr("const") as c, a, b):
            return a if c is TRUE else b
        case "where", (_, a, b) if a is b:
            return a
        case "where", (Expr("not", args=(c,)), a, b):
            return call("where", c, b, a)
        case "where", (c, a, b) if expr.dtype == torch.bool:
            if TRUE in (a, b):  # c ? 1 : b = c | b
                return call("or", c, b) if a is TRUE else call("or", call("not", c), a)
            return call("or", call("and", c, a), call("and", call("not", c), b))
        case "cast", (c,) if c.dtype == torch.bool:
            return call("where", c, const(1, expr.dtype), const(0, expr.dtype))
        case ("and" | "or", (a, b)) if a is b:
            return a
        case (
            "and" | "or",
            (Expr("const", torch.bool) as c, x) | (x, Expr("const", torch.bool) as c),
        ):
            return x if (c is TRUE) == (expr.op == "and") else c  # x & 1 = x, x & 0 = 0
        case ("eq" | "ne", (x, Expr("const", torch.bool) as c)):
            return x if (c is TRUE) == (expr.op == "eq") else call("not", x)
        case "not", (x,) if x.dtype == torch.bool:
            return _negation(x)
    return None


def _negation(x: Expr) -> Expr | None:
    match x.op, x.args:
        case "not", (a,):
            return a
        case "and" | "or", (a, b):  # De Morgan
            return call("or" if x.op == "and" else "and", call("not", a), call("not", b))
        case "eq" | "ne", (a, b):
            return call("ne" if x.op == "eq" else "eq", a, b)
        case "lt" | "le", (a, b) if not a.dtype.is_floating_point:  # false for NaN
            return call("le" if x.op == "lt" else "lt", b, a)
    return None


def _into_choice(expr: Expr) -> Expr | None:
    """f(c ? a : b, k) = c ? f(a, k) : f(b, k), where a, b and k are constants."""
    varying = {arg for arg in expr.args if arg.op != "const"}
    if expr.op == "where" or len(varying) != 1:
        return None
    match choice := varying.pop():
        case Expr("where", args=(c, Expr("const") as a, Expr("const") as b)):
            sides = (_with(expr, *(k if x is choice else x for x in expr.args)) for k in (a, b))
            return call("where", c, *sides)
    return None


def _as_position(x: Expr) -> Expr | None:
    """The int32 that `x` widens, if it is made of positions, sizes and small constants."""
    if x.constant is not None and abs(x.constant) < SMALL and x.constant % 1 == 0:
        return const(x.constant, torch.int32)
    if x.op == "cast" and x.args[0].dtype == torch.int32:
        inner = x.args[0]
        if inner.ops <= _NON_GROWING | {"axis", "age", "size", "const"}:
            return inner
    return None


def _narrow(expr: Expr) -> Expr | None:
    """f(wide(a), wide(b)) = wide(f(a, b)) on positions. GPUs emulate 64-bit arithmetic."""
    dtype = expr.args[0].dtype
    exact = COMPARISONS | {"add", "sub", "neg", "abs"} if dtype.is_floating_point else _NON_GROWING
    if expr.op not in exact or dtype in (torch.bool, torch.int32):
        return None
    args = [position for arg in expr.args if (position := _as_position(arg))]
    return cast(call(expr.op, *args), expr.dtype) if len(args) == len(expr.args) else None


def _summands(x: Expr, sign: int, into: Counter[Expr]) -> None:
    if x.op in ("add", "sub"):
        _summands(x.args[0], sign, into)
        _summands(x.args[1], sign if x.op == "add" else -sign, into)
    elif x.op == "neg":
        _summands(x.args[0], -sign, into)
    else:
        into[x] += sign


def _by_age(expr: Expr) -> Expr | None:
    """(i + a) - (j + b) = age + (a - b), and likewise across a comparison."""
    if expr.op not in COMPARISONS | {"add", "sub"} or expr.args[0].dtype != torch.int32:
        return None
    terms: Counter[Expr] = Counter()
    _summands(expr.args[0], 1, terms)
    _summands(expr.args[1], 1 if expr.op == "add" else -1, terms)
    sign = terms.pop(QUERY, 0)
    if abs(sign) != 1 or terms.pop(KEY, 0) != -sign:
        return None
    rest = const(0, torch.int32)
    for term, count in terms.items():
        for _ in range(abs(count)):
            rest = call("add" if count > 0 else "sub", rest, term)
    if expr.op not in COMPARISONS:
        return call("add", AGE, rest) if sign > 0 else call("sub", rest, AGE)
    return call(expr.op, AGE, call("neg", rest)) if sign > 0 else call(expr.op, rest, AGE)
