"""Expressions as Triton source: one assignment for each node.

A generated function takes `query` and `key` as a column and a row, either way round, or as two
columns along a diagonal. Broadcasting then keeps per-row and per-key work off the full tile.
"""

import math
from collections.abc import Mapping, Sequence

import torch

from attn_rewrite.kernels.triton.tables import Table, table_for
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
    "exp": "libdevice.exp({})",  # Triton's own loses digits as its argument grows
    "log": "tl.log({})",
    "log2": "tl.log2({})",
    "log1p": "libdevice.log1p({})",
    "sqrt": "sqrt({})",
    "tanh": "tanh({})",
    "sigmoid": "1 / (1 + libdevice.exp(-{}))",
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
_POSITION = "query, key, at, call"
_ALONG = {"query": "query", "key": "key", "age": "(query - key + (call.keys - 1))"}


class Module:
    """The source of one spec's functions, and the tables that they read.

    Gradients go to `buffers`: one for each of `wanted`, then one for each of `summed_tables`.
    """

    def __init__(self, offset_type: str, wanted: Sequence[int]) -> None:
        self.offset_type = offset_type
        self.wanted = wanted
        self.tables: list[Table] = []
        self.summed_tables: list[Table] = []
        self.functions: list[str] = []

    @property
    def source(self) -> str:
        return "\n\n".join(self.functions)

    def define(self, name: str, inputs: Sequence[str], result: Expr) -> None:
        """A function whose result is at least as large as its first input."""
        body = _Body(self, [result])
        value = body.names[result]
        if inputs and not result.live:
            value = f"tl.broadcast({value}, {inputs[0]})[0]"
        self._add(name, ", ".join([*inputs, _POSITION]), [*body.lines, f"return {value}"])

    def define_scatter(self, name: str, live: str, gradients: Mapping[Expr, Expr]) -> None:
        """A function that adds each load's gradient to the buffer of its operand, or its table."""
        indices = [x for load in gradients if not table_for(load) for x in load.args]
        body = _Body(self, [*indices, *gradients.values()])
        for load, gradient in gradients.items():
            if table := table_for(load):
                row = body.row(self._buffer_of(table), table)
                body.lines.append(
                    f"accumulate_by_age({row} + (call.keys - 1), "
                    f"{body.names[gradient]}, valid, query, key)"
                )
            else:
                body.scatter(load, body.names[gradient])
        self._add(name, f"{live}, grad, valid, buffers, {_POSITION}", body.lines)

    def define_tables(self) -> frozenset[int]:
        """Defines `fill` and `drain`, last of all. Returns the batch axes that they must cover."""
        filled = [table for table in self.tables if not table.by_torch]
        axes = frozenset(x.number for table in filled for x in table.batch_axes)
        fill, drain = [], []
        for table in filled:
            operand = f"call.tables[{self.tables.index(table)}]"
            valid = [f"(position < {operand}.shape[{len(table.batch_axes)}])"]
            valid += [f"({_batch(n)} == 0)" for n in sorted(axes - table.expr.axes)]
            key = "call.keys - 1" if table.line == "age" else "position"
            start = [f"query, key = position, {key}", f"valid = {_mask(valid)}"]

            body = _Body(self, [table.expr], filling=True)
            value = body.names[table.expr]
            fill += [*start, *body.lines]
            fill.append(f"tl.store({body.row(operand, table)} + position, {value}, valid)")
            if table in self.summed_tables:
                body = _Body(self, table.expr.args, filling=True)
                row = body.row(self._buffer_of(table), table)
                body.scatter(table.expr, f"tl.load({row} + position, valid)")
                drain += [*start, *body.lines]
        self._add("fill", "position, at, call", fill)
        self._add("drain", "position, buffers, at, call", drain)
        return axes

    def _buffer_of(self, table: Table) -> str:
        return f"buffers[{len(self.wanted) + _number(table, self.summed_tables)}]"

    def _add(self, name: str, parameters: str, lines: list[str]) -> None:
        body = "".join(f"    {line}\n" for line in lines or ["pass"])
        self.functions.append(f"def {name}({parameters}):\n{body}")


class _Body:
    """Lines that compute `roots`. While `filling`, only the tables that torch made are ready."""

    def __init__(self, module: Module, roots: Sequence[Expr], filling: bool = False) -> None:
        self.module = module
        self.filling = filling
        self.names: dict[Expr, str] = {}
        self.lines: list[str] = []
        for expr in walk(*roots, into=lambda expr: not self._table(expr)):
            self.names[expr] = name = f"x{len(self.names)}"
            self.lines.append(f"{name} = {self._source(expr)}")

    def scatter(self, load: Expr, gradient: str) -> None:
        buffer = f"buffers[{self.module.wanted.index(load.number)}]"
        offset = " + ".join(self._offsets(buffer, load.args)) or "tl.full((), 0, tl.int32)"
        valid = _mask(["valid", *self._bounds(buffer, load.args)])
        self.lines.append(f"accumulate({buffer}.pointer, {offset}, {gradient}, {valid})")

    def row(self, operand: str, table: Table) -> str:
        """Where a table's entries for this batch position start."""
        axes = enumerate(table.batch_axes)
        offsets = [f"{_batch(x.number)}.to(tl.int64) * {operand}.strides[{n}]" for n, x in axes]
        return " + ".join([f"{operand}.pointer", *offsets])

    def _table(self, expr: Expr) -> Table | None:
        table = table_for(expr)
        return table if table and (table.by_torch or not self.filling) else None

    def _offsets(self, operand: str, index: Sequence[Expr]) -> list[str]:
        wide = self.module.offset_type
        return [f"{self.names[x]}.to({wide}) * {operand}.strides[{n}]" for n, x in enumerate(index)]

    def _bounds(self, operand: str, index: Sequence[Expr]) -> list[str]:
        """Ragged edges and gathers both stay inside the operand."""
        upper = [f"({self.names[x]} < {operand}.shape[{n}])" for n, x in enumerate(index)]
        return upper + [f"({self.names[x]} >= 0)" for x in index if x.op != "axis"]

    def _source(self, expr: Expr) -> str:
        dtype = _type(expr.dtype)
        if table := self._table(expr):
            return f"{self._lookup(table)}.to({dtype})"
        args = [self.names[arg] for arg in expr.args]
        match expr.op:
            case "score" | "weight" | "grad":
                return f"{expr.op}.to({dtype})"
            case "axis":
                return {QUERY_AXIS: "query", KEY_AXIS: "key"}.get(expr.number, _batch(expr.number))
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
                address = " + ".join([f"{operand}.pointer", *self._offsets(operand, expr.args)])
                mask = f", {_mask(self._bounds(operand, expr.args))}, 0.0" if args else ""
                return f"tl.load({address}{mask}).to({dtype})"
            case "cast":
                return f"{args[0]}.to({dtype})"
            case "round":
                return f"narrowed({args[0]}, tl.{expr.value}).to({dtype})"
        return _form(expr).format(*args)

    def _lookup(self, table: Table) -> str:
        operand = f"call.tables[{_number(table, self.module.tables)}]"
        place, length = _ALONG[table.line], f"{operand}.shape[{len(table.batch_axes)}]"
        inside = f"({place} >= 0) & ({place} < {length})"
        return f"tl.load({self.row(operand, table)} + {place}, {inside}, 0)"


def _number(table: Table, known: list[Table]) -> int:
    if table not in known:
        known.append(table)
    return known.index(table)


def _mask(conditions: Sequence[str]) -> str:
    """Compared with 0, as the interpreter turns a broadcast scalar condition into an integer."""
    return f"({' & '.join(conditions)}) != 0"


def _batch(axis: int) -> str:
    return f"at[len(at) - {QUERY_AXIS - axis}]"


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


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{dtype_name(dtype)}"
