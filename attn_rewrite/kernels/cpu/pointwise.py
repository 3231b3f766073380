"""The spec's functions on vectors, with PyTorch's meaning at every corner. None can trap."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from attn_rewrite.kernels.cpu import language as ll
from attn_rewrite.kernels.cpu.language import F32, F64, I32, Value, fma, where

LOG2E = math.log2(math.e)
# 2^r on [-1/2, 1/2], lowest power first: minimax fits, within 1e-7 and 1e-4 of the result
_EXP2 = 1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272
_ROUGH_EXP2 = 1.0, 0.693282928, 0.242210969, 0.0550089309
# Adding this rounds a float32 to a whole number n, and leaves n + 127 in its low bits.
_ROUNDER = 1.5 * 2**23 + 127


def softmax_exp(x: Value, rough: bool = False) -> Value:
    """For x up to about 0. It is 0 below 2^-125, because subnormal numbers are slow."""
    rounded = fma(x, LOG2E, _ROUNDER)
    fraction = _polynomial(_ROUGH_EXP2 if rough else _EXP2, fma(x, LOG2E, _ROUNDER - rounded))
    return where(x < -125 / LOG2E, 0.0, fraction * (rounded.view(I32) << 23).view(F32))


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    result = ll.value(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        result = fma(result, x, coefficient)
    return result


def _exp(x: Value) -> Value:
    x = ll.least(89.0, ll.greatest(-105.0, x))
    whole = ll.intrinsic("rint", x * LOG2E)
    rest = fma(x, 1.925963e-8, fma(x, LOG2E, -whole))  # the part of log2(e) that float32 drops
    half = ll.intrinsic("floor", whole * 0.5)  # 2^whole itself may be out of range
    low, high = (((n + _ROUNDER).view(I32) << 23).view(F32) for n in (half, whole - half))
    return _polynomial(_EXP2, rest) * low * high


def _tanh(x: Value) -> Value:
    near = x * _polynomial((1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835), x * x)  # Taylor's series
    small = softmax_exp(_abs(x) * -2)
    return where(_abs(x) < 0.25, near, ll.intrinsic("copysign", (1 - small) / (1 + small), x))


def _log2(x: Value) -> Value:
    """Of a float64 made from a float32, closely enough to round to float32 correctly."""
    root_half = 0x3FE6A09E667F3BCD
    exponent = (x.view(ll.I64) - root_half) >> 52
    m = (x.view(ll.I64) - (exponent << 52)).view(F64)  # within a factor of sqrt(2) of 1
    z = (m - 1) / (m + 1)
    series = _polynomial([2 * LOG2E / n for n in range(1, 16, 2)], z * z)  # log(m) = 2 atanh(z)
    result = where(x < math.inf, fma(z, series, exponent.to(I32).to(F64)), x)
    return where(x <= 0, where(x == 0, ll.value(-math.inf, F64), math.nan), result)


def _log1p(x: Value) -> Value:
    return where(_abs(x) < 1e-8, x, (_log2(x.to(F64) + 1) / LOG2E).to(F32))


def _from_libm(name: str, *args: Value) -> Value:
    """A lane at a time, for the functions that are rare in a score."""
    x, *_ = args = tuple(ll.aligned(*args))
    result, name = ll.local_array(x.dtype, x.lanes), name + "f" * (x.dtype == F32)
    for lane in ll.loop(x.lanes):
        scalars = [(arg if x.lanes == 1 else arg[lane]).handle for arg in args]
        result[lane].store(Value(ll.call(name, ll.type_of(x.dtype), *scalars), x.dtype))
    return result.load(x.lanes)


def _in_float32(name: str, vectorised: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: vectorised(x) if x.dtype == F32 else _from_libm(name, x)


def _abs(x: Value) -> Value:
    return ll.intrinsic("fabs", x) if x.dtype.is_floating_point else where(x < 0, -x, x)


def _extreme(pick: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    return where(a != a, a, pick(a, b)) if a.dtype.is_floating_point else pick(a, b)


def _divided(a: Value, b: Value) -> tuple[Value, Value]:
    """The floor of the quotient, and a remainder with the sign of `b`."""
    if a.dtype == I32:  # exact, and no processor divides vectors of integers
        quotient = ll.intrinsic("floor", a.to(F64) / b.to(F64)).to(I32)
        return quotient, a - quotient * b
    if a.dtype.is_floating_point:
        rest = _from_libm("fmod", a, b)
        quotient = where(b == 0, a / b, ll.intrinsic("rint", (a - rest) / b))
    else:
        traps = (b == 0) | (b == -1)
        quotient = where(traps, -a, a / where(traps, 1, b))
        rest = a - quotient * b
    borrow = (rest != 0) & ((rest < 0) ^ (b < 0))
    return where(borrow, quotient - 1, quotient), where(borrow, rest + b, rest)


def _power(a: Value, b: Value) -> Value:
    if a.dtype.is_floating_point:
        return _from_libm("pow", a, b)
    a, b = ll.aligned(a, b)  # by squaring; a negative power is 0 but for bases 1 and -1
    result, square = ll.Variable(((b >= 0) | (_abs(a) == 1)).to(a.dtype)), ll.Variable(a)
    for bit in ll.loop(8 * a.dtype.itemsize - 1):
        result.set(result.get() * where(((b >> bit.to(b.dtype)) & 1) != 0, square.get(), 1))
        square.set(square.get() * square.get())
    return result.get()


def _shift_left(a: Value, b: Value) -> Value:
    most = 8 * a.dtype.itemsize - 1
    return where((b & most) == b, a << (b & most), 0)


def _shift_right(a: Value, b: Value) -> Value:
    most = 8 * a.dtype.itemsize - 1
    return a >> where((b & most) == b, b, most)


_SPELLED_AS_IN_PYTHON = ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "xor")
OPS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in _SPELLED_AS_IN_PYTHON},
    "div": operator.truediv,
    "floordiv": lambda a, b: _divided(a, b)[0],
    "mod": lambda a, b: _divided(a, b)[1],
    "pow": _power,
    "minimum": partial(_extreme, ll.least),
    "maximum": partial(_extreme, ll.greatest),
    "abs": _abs,
    "floor": partial(ll.intrinsic, "floor"),
    "sqrt": partial(ll.intrinsic, "sqrt"),
    "exp": _in_float32("exp", _exp),
    "log": _in_float32("log", lambda x: (_log2(x.to(F64)) / LOG2E).to(F32)),
    "log2": _in_float32("log2", lambda x: _log2(x.to(F64)).to(F32)),
    "log1p": _in_float32("log1p", _log1p),
    "tanh": _in_float32("tanh", _tanh),
    "sigmoid": lambda x: 1 / (1 + OPS["exp"](-x)),
    **{name: partial(_from_libm, name) for name in ("erf", "sin", "cos")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": _shift_left,
    "shr": _shift_right,
    "where": where,
    "detach": lambda x: x,
}
