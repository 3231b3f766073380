"""A small language over LLVM's IR. Running Python code that uses it emits that code's instructions.

A `Value` is a scalar or a vector, and scalars broadcast. `for i in loop(n)` runs its body once in
Python and n times in the result. Nothing is reassociated or fused, so rounding is as written.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partialmethod
from typing import Any

import torch
from llvmlite import ir

from attn_rewrite.spec.expr import Number

BOOL, I32, I64, F32, F64 = torch.bool, torch.int32, torch.int64, torch.float32, torch.float64
POINTER = ir.PointerType()
_FLOATS = {torch.float16: ir.HalfType(), F32: ir.FloatType(), F64: ir.DoubleType()}
_current: ContextVar[ir.IRBuilder] = ContextVar("builder")
builder = _current.get


@lru_cache(256)
def type_of(dtype: torch.dtype, lanes: int = 1) -> Any:
    """bfloat16 is held as its bits, because few processors can do arithmetic on it."""
    element = _FLOATS.get(dtype) or ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


@dataclass(frozen=True, eq=False)
class Value:
    handle: Any
    dtype: torch.dtype
    lanes: int = 1

    def _binary(self, on_integers: str, on_floats: str, other: Term, swap: bool = False) -> Value:
        a, b = aligned(*((other, self) if swap else (self, other)))
        emit = getattr(builder(), on_floats if a.dtype.is_floating_point else on_integers)
        return Value(emit(a.handle, b.handle), a.dtype, a.lanes)

    def _compare(self, relation: str, other: Term) -> Value:
        a, b = aligned(self, other)
        if a.dtype.is_floating_point:  # NaN is unequal to everything, and neither above nor below
            emit = builder().fcmp_unordered if relation == "!=" else builder().fcmp_ordered
        else:
            emit = builder().icmp_signed if a.dtype.is_signed else builder().icmp_unsigned
        return Value(emit(relation, a.handle, b.handle), BOOL, a.lanes)

    __add__ = __radd__ = partialmethod(_binary, "add", "fadd")
    __mul__ = __rmul__ = partialmethod(_binary, "mul", "fmul")
    __sub__ = partialmethod(_binary, "sub", "fsub")
    __rsub__ = partialmethod(_binary, "sub", "fsub", swap=True)
    __truediv__ = partialmethod(_binary, "sdiv", "fdiv")  # integers round towards zero
    __rtruediv__ = partialmethod(_binary, "sdiv", "fdiv", swap=True)
    __floordiv__ = partialmethod(_binary, "udiv", "")  # of counts, which are never negative
    __mod__ = partialmethod(_binary, "urem", "")
    __and__ = __rand__ = partialmethod(_binary, "and_", "")
    __or__ = __ror__ = partialmethod(_binary, "or_", "")
    __xor__ = partialmethod(_binary, "xor", "")
    __lshift__ = partialmethod(_binary, "shl", "")
    __rshift__ = partialmethod(_binary, "ashr", "")
    __lt__ = partialmethod(_compare, "<")
    __le__ = partialmethod(_compare, "<=")
    __gt__ = partialmethod(_compare, ">")
    __ge__ = partialmethod(_compare, ">=")
    __eq__ = partialmethod(_compare, "==")  # type: ignore[assignment]
    __ne__ = partialmethod(_compare, "!=")  # type: ignore[assignment]

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype == BOOL else -1)

    def __neg__(self) -> Value:
        return (-0.0 if self.dtype.is_floating_point else 0) - self

    def __bool__(self) -> bool:
        raise TypeError("this is known only at run time: use `when` or `where`")

    def __getitem__(self, lane: int | Value) -> Value:
        return Value(builder().extract_element(self.handle, value(lane).handle), self.dtype)

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1
        empty = type_of(self.dtype, lanes)(None)
        first = builder().insert_element(empty, self.handle, value(0).handle)
        return shuffle(Value(first, self.dtype, lanes), None, [0] * lanes)

    def view(self, dtype: torch.dtype) -> Value:
        """The same bits."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Value(builder().bitcast(self.handle, type_of(dtype, lanes)), dtype, lanes)

    def to(self, dtype: torch.dtype) -> Value:
        """As PyTorch converts."""
        x, source = self, self.dtype
        if source == dtype:
            return x
        if source == torch.bfloat16:
            return (x.view(torch.int16).to(I32) << 16).view(F32).to(dtype)
        if dtype == BOOL:
            return x != 0
        if dtype.is_floating_point and dtype.itemsize == 2 and source != F32:
            return x.to(F32).to(dtype)
        if dtype == torch.bfloat16:  # to nearest, ties to even
            bits = x.view(I32)
            rounded = where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
            return (rounded >> 16).to(torch.int16).view(dtype)
        wider = dtype.itemsize > source.itemsize or source == BOOL
        if source.is_floating_point and dtype.is_floating_point:
            op = "fpext" if wider else "fptrunc"
        elif source.is_floating_point:  # out of range, LLVM's result would be undefined
            limit = float(torch.iinfo(dtype).min)
            x, op = where((x > limit) & (x < -limit), x, limit), "fptosi"
        elif dtype.is_floating_point:
            op = "sitofp" if source.is_signed else "uitofp"
        else:
            op = ("sext" if source.is_signed else "zext") if wider else "trunc"
        return Value(getattr(builder(), op)(x.handle, type_of(dtype, x.lanes)), dtype, x.lanes)


Term = Value | Number
Index = Value | int


def value(x: Term, dtype: torch.dtype | None = None, lanes: int = 1) -> Value:
    """`x` with so many lanes. A number takes `dtype`, or else is a bool, an int64 or a float32."""
    if isinstance(x, Value):
        return x.spread(max(lanes, x.lanes))
    dtype = dtype or {bool: BOOL, int: I64, float: F32}[type(x)]
    return _constant(repr(x), x, dtype, lanes)


@lru_cache(4096)
def _constant(_: str, x: Number, dtype: torch.dtype, lanes: int) -> Value:
    number = type_of(dtype)(float(x) if dtype in _FLOATS else int(x))
    return Value(number if lanes == 1 else type_of(dtype, lanes)([number] * lanes), dtype, lanes)


def aligned(*terms: Term) -> list[Value]:
    known = [x for x in terms if isinstance(x, Value)] or [value(terms[0])]
    assert all(x.dtype == known[0].dtype for x in known), [x.dtype for x in known]
    return [value(x, known[0].dtype, max(x.lanes for x in known)) for x in terms]


def where(condition: Value, a: Term, b: Term) -> Value:
    x, y = (value(x, lanes=condition.lanes) for x in aligned(a, b))
    chosen = builder().select(condition.handle, x.handle, y.handle)
    return Value(chosen, x.dtype, x.lanes)


def least(a: Term, b: Term) -> Value:
    """`b` if either is NaN, which takes one instruction."""
    x, y = aligned(a, b)
    return where(x < y, x, y)


def greatest(a: Term, b: Term) -> Value:
    x, y = aligned(a, b)
    return where(x > y, x, y)


def call(name: str, result: Any, *args: Any) -> Any:
    """Of an intrinsic, or a function in the process."""
    module, signature = builder().module, ir.FunctionType(result, [x.type for x in args])
    return builder().call(module.globals.get(name) or ir.Function(module, signature, name), args)


def intrinsic(name: str, *terms: Term) -> Value:
    """One whose arguments and result are floats of one type."""
    x, *_ = args = aligned(*terms)
    suffix = f"v{x.lanes}" * (x.lanes > 1) + f"f{8 * x.dtype.itemsize}"
    result = call(f"llvm.{name}.{suffix}", x.handle.type, *(arg.handle for arg in args))
    return Value(result, x.dtype, x.lanes)


def fma(a: Term, b: Term, c: Term) -> Value:
    return intrinsic("fma", a, b, c)


# Across lanes


def indices(numbers: Sequence[int]) -> Value:
    return _indices(tuple(numbers))


@lru_cache(256)
def _indices(numbers: tuple[int, ...]) -> Value:
    return Value(type_of(I32, len(numbers))(list(numbers)), I32, len(numbers))


def consecutive(first: Value, lanes: int) -> Value:
    return first.to(I32) + indices(range(lanes))


def shuffle(a: Value, b: Value | None, lanes: Sequence[int]) -> Value:
    """Picks from the lanes of `a` followed by those of `b`, which is zeros by default."""
    other = a.handle.type(None) if b is None else b.handle
    picked = builder().shuffle_vector(a.handle, other, indices(lanes).handle)
    return Value(picked, a.dtype, len(lanes))


def resized(x: Value, lanes: int) -> Value:
    """Cut short, or padded with zeros."""
    if x.lanes == 1 and lanes > 1:
        return resized(shuffle(x.spread(2), None, [0, 2]), lanes)
    if x.lanes == lanes or lanes == 1:
        return x if x.lanes == lanes else x[0]
    return shuffle(x, None, [min(n, x.lanes) for n in range(lanes)])


def fold(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Reduces a power of two of lanes to one, by halves."""
    while x.lanes > 2:
        half = x.lanes // 2
        x = combine(shuffle(x, None, range(half)), shuffle(x, None, range(half, x.lanes)))
    return x if x.lanes == 1 else combine(x[0], x[1])


def _as_bits(flags: Value) -> Value:
    bits = builder().bitcast(flags.handle, ir.IntType(flags.lanes))
    return Value(builder().zext(bits, type_of(I64)), I64)


def any_of(flags: Value) -> Value:
    return _as_bits(flags) != 0


def count_of(flags: Value) -> Value:
    return Value(builder().ctpop(_as_bits(flags).handle), I64)


def compressed(x: Value, kept: Value) -> Value:
    """The int32s that are `kept`, moved to the front."""
    name, rest = f"llvm.experimental.vector.compress.v{x.lanes}i32", x.handle.type(None)
    return Value(call(name, x.handle.type, x.handle, kept.handle, rest), I32, x.lanes)


def every(flags: Value) -> Value:
    return ~any_of(~flags)


# Memory


@dataclass(frozen=True, eq=False)
class Array:
    """Indexing moves the pointer and drops strides. Lanes are loaded from adjacent elements."""

    pointer: Any
    dtype: torch.dtype
    strides: tuple[Index, ...] = (1,)

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Array:
        index = index if isinstance(index, tuple) else (index,)
        result = self
        for position, stride in zip(index, self.strides[: len(index)], strict=True):
            position = position.to(I64) if isinstance(position, Value) else position
            result = result.shifted(position if _is(stride, 1) else position * stride)
        return Array(result.pointer, self.dtype, self.strides[len(index) :])

    def shifted(self, elements: Index) -> Array:
        if _is(elements, 0):
            return self
        element = type_of(self._stored)
        moved = builder().gep(self.pointer, [value(elements).handle], source_etype=element)
        return Array(moved, self.dtype, self.strides)

    def from_row(self, row: Index) -> Array:
        return Array(self[row].pointer, self.dtype, self.strides)

    def view(self, dtype: torch.dtype, *strides: Index) -> Array:
        return Array(self.pointer, dtype, strides or (1,))

    def load(self, lanes: int = 1) -> Value:
        stored = self._stored
        loaded = builder().load(self.pointer, typ=type_of(stored, lanes), align=stored.itemsize)
        return Value(loaded, stored, lanes).to(self.dtype)

    def gather(self, offsets: Value) -> Value:
        stored, lanes = self._stored, offsets.lanes
        base = Value(builder().ptrtoint(self.pointer, type_of(I64)), I64)
        addresses = (base + offsets * stored.itemsize).handle
        pointers = builder().inttoptr(addresses, ir.VectorType(POINTER, lanes))
        kind, result = "f" if stored in _FLOATS else "i", type_of(stored, lanes)
        name = f"llvm.masked.gather.v{lanes}{kind}{8 * stored.itemsize}.v{lanes}p0"
        rest = value(stored.itemsize, I32).handle, value(True, lanes=lanes).handle, result(None)
        return Value(call(name, result, pointers, *rest), stored, lanes).to(self.dtype)

    def store(self, x: Term) -> None:
        stored = value(x, self.dtype).to(self.dtype).to(self._stored)
        builder().store(stored.handle, self.pointer, align=self._stored.itemsize)

    def prefetch(self) -> None:
        """Into the second-level cache. Any address is safe."""
        flags = (value(n, I32).handle for n in (0, 2, 1))  # to read, of middling locality, data
        call("llvm.prefetch.p0", ir.VoidType(), self.pointer, *flags)

    def add(self, x: Value) -> None:
        self.store(self.load(x.lanes) + x.to(self.dtype))

    def fetch_add(self, x: Value) -> Value:
        """Atomically. Returns what was there."""
        pointer = builder().bitcast(self.pointer, x.handle.type.as_pointer())
        return Value(builder().atomic_rmw("add", pointer, x.handle, "monotonic"), x.dtype)

    @property
    def _stored(self) -> torch.dtype:
        return torch.uint8 if self.dtype == BOOL else self.dtype


def _is(x: Index, number: int) -> bool:
    return isinstance(x, int) and x == number


def array_at(address: Value, dtype: torch.dtype, *strides: Index) -> Array:
    return Array(builder().inttoptr(address.handle, POINTER), dtype, strides or (1,))


def local_array(dtype: torch.dtype, length: int) -> Array:
    """On the stack."""
    space = _on_stack(ir.ArrayType(ir.IntType(8), length * dtype.itemsize))
    space.align, space.type = 64, POINTER
    return Array(space, dtype)


def spilled(x: Value) -> Array:
    """For reading a lane that is known only at run time."""
    space = local_array(x.dtype, x.lanes)
    space.store(x)
    return space


class Variable:
    """A value that loops and branches may change."""

    def __init__(self, initial: Term) -> None:
        self._like = value(initial)
        self._space = _on_stack(self._like.handle.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(builder().load(self._space), self._like.dtype, self._like.lanes)

    def set(self, x: Term) -> None:
        builder().store(value(x, self._like.dtype, self._like.lanes).handle, self._space)


def _on_stack(type_: Any) -> Any:
    return ir.IRBuilder(builder().function.entry_basic_block).alloca(type_)


# Control


@contextlib.contextmanager
def function(module: Any, name: str, parameters: Sequence[Any]) -> Iterator[Any]:
    """Emits into a new function with no result, and yields it."""
    made = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
    made.attributes.add("nounwind")
    made.attributes.add("noinline")
    stack, body = made.append_basic_block(), made.append_basic_block()
    token = _current.set(ir.IRBuilder(body))
    try:
        yield made
        builder().ret_void()
        ir.IRBuilder(stack).branch(body)
    finally:
        _current.reset(token)


def subroutine(body: Callable[..., None]) -> Callable[..., None]:
    """Emits `body` once for each pattern of types and Python constants, and calls that.

    An array's strides count as constants.
    """

    def pattern(x: Any) -> Any:
        if isinstance(x, Array):
            return x.dtype, x.strides
        return (x.dtype, x.lanes) if isinstance(x, Value) else x

    def called(*args: Any) -> None:
        module, name = builder().module, f"{body.__name__}{[pattern(x) for x in args]}"
        passed = [x for x in args if isinstance(x, Array | Value)]
        handles = [x.pointer if isinstance(x, Array) else x.handle for x in passed]
        if name not in module.globals:
            with function(module, name, [x.type for x in handles]) as made:
                made.linkage, parameters = "internal", iter(made.args)
                body(*(_received(x, parameters) for x in args))
        builder().call(module.globals[name], handles)

    return called


def _received(x: Any, parameters: Iterator[Any]) -> Any:
    if isinstance(x, Array):
        return Array(next(parameters), x.dtype, x.strides)
    return Value(next(parameters), x.dtype, x.lanes) if isinstance(x, Value) else x


def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """`for _ in repeat(f)` is `while f()`."""
    head, body, end = (builder().append_basic_block() for _ in range(3))
    builder().branch(head)
    builder().position_at_end(head)
    builder().cbranch(condition().handle, body, end)
    builder().position_at_end(body)
    yield
    builder().branch(head)
    builder().position_at_end(end)


def loop(first: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """As `range`, upwards."""
    first, stop = (0, first) if stop is None else (first, stop)
    counter = Variable(first)
    for _ in repeat(lambda: counter.get() < stop):
        position = counter.get()
        yield position
        counter.set(position + step)


def chunks(length: int, size: int) -> Iterator[tuple[Index, int]]:
    """The start and size of each chunk of a fixed length: a loop, and then what is left."""
    whole = length - length % size
    if whole:
        yield from ((start, size) for start in loop(0, whole, size))
    if whole < length:
        yield whole, length - whole


def when(condition: Term) -> contextlib.AbstractContextManager[None]:
    return builder().if_then(value(condition).handle)


def either(condition: Value) -> Iterator[bool]:
    """`for holds in either(c)` emits its body for both cases, of which one runs."""
    with builder().if_else(condition.handle) as cases:
        for holds, case in zip((True, False), cases, strict=True):
            with case:
                yield holds
