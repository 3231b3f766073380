"""Expressions as Triton source: one assignment for each node.

A generated function takes `query` and `key` as a column and a row, either way round, or as two
columns along a diagonal. Broadcasting then keeps per-row and per-key work off the full tile.
"""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch

from attn_rewrite.kernels.schedule.render import Renderer
from attn_rewrite.kernels.schedule.tables import Table, table_for
from attn_rewrite.spec.expr import KEY, KEY_AXIS, QUERY, QUERY_AXIS, Expr, dtype_name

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
        value = body(result)
        if inputs and not result.depends_on_scores:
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
                    f"{body(gradient)}, valid, query, key)"
                )
            else:
                body.scatter(load, body(gradient))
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
            value = body(table.expr)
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


class _Body(Renderer[str]):
    """Lines that compute `roots`. While `filling`, only the tables that torch made are ready."""

    OPS: ClassVar = {op: form.format for op, form in _FORMS.items()}

    def __init__(self, module: Module, roots: Sequence[Expr], filling: bool = False) -> None:
        super().__init__()
        self.module = module
        self.filling = filling
        self.lines: list[str] = []
        for root in roots:
            self(root)

    def render(self, expr: Expr) -> str:
        """The name of a variable that holds `expr`."""
        if table := self._table(expr):
            source = f"{self._lookup(table)}.to({_type(expr.dtype)})"
        elif expr.op == "div" and expr.depends_on_scores:
            source = " / ".join(map(self, expr.args))  # within 2 ulp, as the scores are
        else:
            source = super().render(expr)
        self.lines.append(f"x{len(self.lines)} = {source}")
        return f"x{len(self.lines) - 1}"

    def leaf(self, expr: Expr) -> str:
        match expr.op:
            case "axis":
                return {QUERY_AXIS: "query", KEY_AXIS: "key"}.get(expr.number, _batch(expr.number))
            case "age":
                return "query - key"
            case "size":
                return f"tl.cast(call.sizes[{expr.number}], tl.int32)"
            case "const":
                finite = math.isfinite(expr.constant or 0)
                number = repr(expr.value) if finite else f"float('{expr.value}')"
                return f"tl.full((), {number}, {_type(expr.dtype)})"
        return f"{expr.op}.to({_type(expr.dtype)})"

    def load(self, expr: Expr) -> str:
        operand = f"call.operands[{expr.number}]"
        address = " + ".join([f"{operand}.pointer", *self._offsets(operand, expr.args)])
        mask = f", {_mask(self._bounds(operand, expr.args))}, 0.0" if expr.args else ""
        return f"tl.load({address}{mask}).to({_type(expr.dtype)})"

    def convert(self, x: str, stored: torch.dtype, dtype: torch.dtype) -> str:
        return f"{x if stored == dtype else f'rounded({x}, {_type(stored)})'}.to({_type(dtype)})"

    def scatter(self, load: Expr, gradient: str) -> None:
        buffer = f"buffers[{self.module.wanted.index(load.number)}]"
        offset = " + ".join(self._offsets(buffer, load.args)) or "tl.full((), 0, tl.int32)"
        valid = _mask(["valid", *self._bounds(buffer, load.args)])
        function = "accumulate"
        if not self.filling and any({QUERY_AXIS, KEY_AXIS} <= x.axes for x in load.args):
            function = "accumulate_by_index"
        elif QUERY in load.args and KEY in load.args:
            function = "accumulate_by_pair"
        self.lines.append(f"{function}({buffer}.pointer, {offset}, {gradient}, {valid})")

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
        return [f"{self(x)}.to({wide}) * {operand}.strides[{n}]" for n, x in enumerate(index)]

    def _bounds(self, operand: str, index: Sequence[Expr]) -> list[str]:
        """Ragged edges and gathers both stay inside the operand."""
        upper = [f"({self(x)} < {operand}.shape[{n}])" for n, x in enumerate(index)]
        return upper + [f"({self(x)} >= 0)" for x in index if x.op != "axis"]

    def _lookup(self, table: Table) -> str:
        operand = f"call.tables[{_number(table, self.module.tables)}]"
        place, length = _ALONG[table.line], f"{operand}.shape[{len(table.batch_axes)}]"
        row = self.row(operand, table)  # for a pair out of range, any value will do
        if table.line == "age":  # a clamp costs a whole tile less than a mask does
            return f"tl.load({row} + clamped({place}, {length}))"
        return f"tl.load({row} + {place}, ({place} >= 0) & ({place} < {length}))"


def _number(table: Table, known: list[Table]) -> int:
    if table not in known:
        known.append(table)
    return known.index(table)


def _mask(conditions: Sequence[str]) -> str:
    """Compared with 0, as the interpreter turns a broadcast scalar condition into an integer."""
    return f"({' & '.join(conditions)}) != 0"


def _batch(axis: int) -> str:
    return f"at[len(at) - {QUERY_AXIS - axis}]"


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{dtype_name(dtype)}"
