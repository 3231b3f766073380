# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Operations whose PyTorch meaning Triton lacks, for generated functions to call."""

from types import SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def _interpreted(function):
    def call(*args):
        from triton.runtime.interpreter import TensorHandle

        args = tl.broadcast(*args) if len(args) == 2 else args
        result = function(*(arg.handle.data for arg in args))
        return tl.tensor(TensorHandle(result, args[0].dtype), args[0].type)

    return call


if INTERPRETED:  # which cannot call libdevice
    libdevice = SimpleNamespace(
        exp=_interpreted(np.exp),
        tanh=_interpreted(np.tanh),
        log1p=_interpreted(np.log1p),
        pow=_interpreted(np.power),
        fmod=_interpreted(np.fmod),
    )


@triton.jit
def narrowed(x, dtype: tl.constexpr):
    """`x.to(dtype)`, to nearest. The interpreter would truncate to bfloat16."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.float32).to(tl.int32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def rounded(x, dtype: tl.constexpr):
    """`narrowed`, as float32. Converting a lone number would occupy the unit that computes exp."""
    if not INTERPRETED and dtype == tl.bfloat16 and x.dtype == tl.float32:
        upper_half: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
        bits = tl.inline_asm_elementwise(upper_half, "=r,f", [x], tl.int32, True, 1)
        return bits.to(tl.float32, bitcast=True)
    else:
        return narrowed(x, dtype).to(tl.float32)


@triton.jit
def fma(a, b, c):
    """`a * b + c` in one instruction, which the compiler is not allowed to choose for itself."""
    a, b = tl.broadcast(a, tl.cast(b, a.dtype))
    a, c = tl.broadcast(a, tl.cast(c, a.dtype))
    return tl.fma(a, tl.broadcast(b, a)[0], c)


@triton.jit
def clamped(place, length):
    """`place` if it is in `range(length)`, and otherwise the last of those."""
    return tl.minimum(place.to(tl.uint32, bitcast=True), tl.cast(length - 1, tl.uint32))


@triton.jit
def divide(a, b):
    """Correctly rounded, which float32's `/` is not."""
    if a.dtype == tl.float32:
        a, b = tl.broadcast(a, b)
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def sqrt(x):
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def exp2(x):
    """In one instruction, which flushes results below 1e-38 to zero."""
    return tl.exp2(x) if INTERPRETED else _instruction("ex2.approx.ftz.f32 $0, $1;", x)


@triton.jit
def _reciprocal(x):
    return 1 / x if INTERPRETED else _instruction("rcp.approx.ftz.f32 $0, $1;", x)


@triton.jit
def _instruction(text: tl.constexpr, x):
    return tl.inline_asm_elementwise(text, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def tanh(x):
    """Within 1e-6 of the result, in half of libdevice's instructions. The hardware's is 5e-4."""
    if x.dtype == tl.float32:
        s = x * x
        near = fma(x * s, fma(s, fma(s, -17 / 315, 2 / 15), -1 / 3), x)  # Taylor's series
        below = exp2(x * 2.8853900817779268) + 1  # exp(2x) + 1
        far = fma(_reciprocal(below), -2.0, 1.0)
        return tl.where(s < 0.0625, near, far)
    else:
        return libdevice.tanh(x)


@triton.jit
def _truncated_remainder(a, b):
    return libdevice.fmod(a, b) if a.dtype.is_floating() else a % b


@triton.jit
def mod(a, b):
    """With the sign of `b`."""
    rest = _truncated_remainder(a, b)
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def floordiv(a, b):
    rest = _truncated_remainder(a, b)
    borrow = ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)
    if a.dtype.is_floating():  # a - rest is a multiple of b, so the quotient is nearly whole
        quotient = divide(a - rest, b) - borrow
        whole = tl.floor(quotient)
        return tl.where(b == 0, divide(a, b), whole + (quotient - whole > 0.5).to(a.dtype))
    else:
        return a // b - borrow


@triton.jit
def power(a, b):
    if a.dtype.is_floating():
        return libdevice.pow(a, b)
    else:  # by squaring; a negative power is 0 but for bases 1 and -1
        a, b = tl.broadcast(a, b)
        result = ((b >= 0) | (a == 1) | (a == -1)).to(a.dtype)
        for _ in range(a.dtype.primitive_bitwidth - 1):
            result = tl.where((b & 1) != 0, result * a, result)
            a, b = a * a, b >> 1
        return result


@triton.jit
def shift_left(a, b):
    return tl.where((b >= 0) & (b < a.dtype.primitive_bitwidth), a << b, 0)


@triton.jit
def shift_right(a, b):
    most: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return a >> tl.where((b >= 0) & (b < most), b, most)
