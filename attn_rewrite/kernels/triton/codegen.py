"""Expressions as Triton source: one assignment for each node.

A generated function takes `query` and `key` as a column and a row, either way round, or as two
columns along a diagonal. Broadcasting then keeps per-row and per-key work off the full tile.
"""

import math
from collections.abc import Mapping

import torch

from attn_rewrite.spec.expr import KEY_AXIS, QUERY_AXIS, Expr, dtype_name, walk

_FORMS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "divide({}, {})",
    "floordiv": "floordiv({}, {})",
    "mod": "mod({}, {})",
    "pow": "power({}, {})",
    "minimum": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "neg": "{} * -1",  # Triton's minus is 0 - x, which loses the sign of a zero
    "abs": "tl.abs({})",
    "floor": "tl.floor({})",
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "log2": "tl.log2({})",
    "log1p": "libdevice.log1p({})",
    "sqrt": "sqrt({})",
    "tanh": "libdevice.tanh({})",
    "sigmoid": "1 / (1 + tl.exp(-{}))",
    "erf": "tl.erf({})",
    "sin": "tl.sin({})",
    "cos": "tl.cos({})",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "~{}",
    "shl": "shift_left({}, {})",
    "shr": "shift_right({}, {})",
    "where": "tl.where({}, {}, {})",
    "detach": "{}",
}
# One-bit arithmetic would wrap, where PyTorch's saturates.
_BOOLEAN = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "abs": "detach"}
_COSTLY = {"exp", "log", "log2", "log1p", "pow", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos"}
_POSITION = "query, key, at, call"


class Module:
    """The source of one spec's functions, and the functions of age that they read from tables."""

    def __init__(self, offset_type: str) -> None:
        self.offset_type = offset_type
        self.tables: list[Expr] = []
        self.functions: dict[str, str] = {}

    def define(self, name: str, inputs: str, result: Expr) -> None:
        """`name(*inputs, query, key, at, call)`, whose result is at least as large as input 0."""
        body = _Body(self, result)
        value = body.names[result]
        if inputs and not result.live:
            value = f"tl.broadcast({value}, {inputs.split(',')[0]})[0]"
        self._add(name, f"{inputs}, {_POSITION}".lstrip(", "), [*body.lines, f"return {value}"])

    def define_scatter(self, name: str, inputs: str, gradients: Mapping[Expr, tuple[int, Expr]]) -> None:
        """A function that adds each load's gradient to its contiguous buffer, given by number."""
        body = _Body(self, *gradients, *(gradient for _, gradient in gradients.values()))
        for load, (number, gradient) in gradients.items():
            buffer, index = f"buffers[{number}]", [body.names[arg] for arg in load.args]
            offset = " + ".join(body.offsets(buffer, index)) or "tl.full((), 0, tl.int32)"
            valid = " & ".join(["valid", *body.bounds(buffer, load.args)])
            body.lines.append(f"accumulate({buffer}.pointer, {offset}, {body.names[gradient]}, {valid})")
        self._add(name, f"{inputs}, valid, buffers, {_POSITION}", body.lines or ["pass"])

    def _add(self, name: str, parameters: str, lines: list[str]) -> None:
        self.functions[name] = f"({parameters}):\n" + "".join(f"    {line}\n" for line in lines)


class _Body:
    def __init__(self, module: Module, *roots: Expr) -> None:
        self.module = module
        self.names: dict[Expr, str] = {}
        self.lines: list[str] = []
        for expr in walk(*roots, into=lambda expr: not _tabulated(expr)):
            self.names[expr] = name = f"x{len(self.names)}"
            self.lines.append(f"{name} = {self._source(expr)}")

    def offsets(self, operand: str, index: list[str]) -> list[str]:
        wide = self.module.offset_type
        return [f"{x}.to({wide}) * {operand}.strides[{n}]" for n, x in enumerate(index)]

    def bounds(self, operand: str, index: tuple[Expr, ...]) -> list[str]:
        """Ragged edges and gathers both stay inside the operand."""
        upper = [f"({self.names[x]} < {operand}.shape[{n}])" for n, x in enumerate(index)]
        return upper + [f"({self.names[x]} >= 0)" for x in index if x.op != "axis"]

    def _source(self, expr: Expr) -> str:
        dtype = _type(expr.dtype)
        if _tabulated(expr):
            return self._lookup(expr)
        args = [self.names[arg] for arg in expr.args]
        match expr.op:
            case "score" | "weight" | "grad":
                return f"{expr.op}.to({dtype})"
            case "axis":
                batch = f"at[len(at) - {QUERY_AXIS - expr.number}]"
                return {QUERY_AXIS: "query", KEY_AXIS: "key"}.get(expr.number, batch)
            case "age":
                return "query - key"
            case "size":
                return f"tl.cast(call.sizes[{expr.number}], tl.int32)"
            case "const":
                finite = math.isfinite(expr.constant or 0)
                number = repr(expr.value) if finite else f"float('{expr.value}')"
                return f"tl.full((), {number}, {dtype})"
            case "load":
                operand = f"call.operands[{expr.number}]"
                address = " + ".join([f"{operand}.pointer", *self.offsets(operand, args)])
                mask = f", {' & '.join(self.bounds(operand, expr.args))}, 0.0" if args else ""
                return f"tl.load({address}{mask}).to({dtype})"
            case "cast":
                return f"{args[0]}.to({dtype})"
            case "round":
                return f"narrowed({args[0]}, tl.{expr.value}).to({dtype})"
        return _form(expr).format(*args)

    def _lookup(self, expr: Expr) -> str:
        if expr not in self.module.tables:
            self.module.tables.append(expr)
        table = f"call.tables[{self.module.tables.index(expr)}]"
        place = "(query - key + (call.keys - 1))"
        inside = f"{place}.to(tl.uint32) < tl.cast({table}.shape[0], tl.uint32)"
        return f"tl.load({table}.pointer + {place}, {inside}, 0).to({_type(expr.dtype)})"


def _form(expr: Expr) -> str:
    integer = not expr.dtype.is_floating_point
    match expr.op, expr.args[-1].constant:
        case op, _ if expr.dtype == torch.bool and op in _BOOLEAN:
            return _FORMS[_BOOLEAN[op]]
        case "floor", _ if integer:
            return "{}"
        case "div", _ if expr.live:
            return "{} / {}"  # within 2 ulp, and the scores are no more exact than that
        case "pow", 2:
            return "{0} * {0}"
        case "pow", 3:
            return "{0} * {0} * {0}"
        case "mod", int(n) if integer and n > 0 and n.bit_count() == 1:
            return f"{{}} & {n - 1}"
        case "floordiv", int(n) if integer and n > 0 and n.bit_count() == 1:
            return f"{{}} >> {n.bit_length() - 1}"
    return _FORMS[expr.op]


def _tabulated(expr: Expr) -> bool:
    """Whether torch should compute this once per age: it is slow, or one ulp moves a bucket."""
    if "age" not in expr.ops or expr.live or not expr.ops.isdisjoint({"axis", "load"}):
        return False
    quantised = "floor" in expr.ops or not expr.dtype.is_floating_point
    return not expr.ops.isdisjoint(_COSTLY) or ("div" in expr.ops and quantised)


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{dtype_name(dtype)}"
