"""Symbolic numbers."""

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import statically_known_true as known
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = ["FloorDiv", "known"]


def symbolic(x: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    return x.node.expr


def has_hint(x: torch.SymInt) -> bool:
    return x.node.hint is not None


def hint(x: int | torch.SymInt) -> int:
    """The value on the example inputs, without a guard. One that depends on data counts as 1024."""
    if isinstance(x, int):
        return x
    return 1024 if x.node.hint is None else int(x.node.hint)


def example(size: Any, fake: Any) -> int:
    """As `hint`, for an expression over the symbols of a fake tensor's mode."""
    if isinstance(size, int):
        return size
    env = fake.fake_mode.shape_env
    known = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
    return int(size.xreplace({s: known.get(s, sympy.Integer(1024)) for s in size.free_symbols}))


def specialised(x: torch.SymFloat | torch.SymBool) -> float | bool | None:
    """The present value, guarded. None if it depends on data, or Dynamo has seen it change.

    Under `dynamic=True` every float is symbolic from the start, so that says nothing of it.
    """
    floats = any(not symbol.is_integer for symbol in symbolic(x).free_symbols)
    if x.node.hint is None or (floats and torch._dynamo.config.assume_static_by_default):
        return None
    return symbolic_shapes.guard_scalar(x)


def constant(x: torch.SymFloat | torch.SymBool) -> float | bool | None:
    """As `specialised`, and None too if it follows a size."""
    return None if any(s.is_integer for s in symbolic(x).free_symbols) else specialised(x)


def is_contiguous(x: torch.Tensor) -> bool:
    """Without a guard."""
    return torch._prims_common.is_contiguous_or_false(x)


class _Arithmetic(PythonReferenceAnalysis):
    """Fills in the operations that the base class leaves to sympy."""

    int_truediv = staticmethod(operator.truediv)

    @staticmethod
    def trunc_to_int(x: Any, dtype: torch.dtype) -> Any:
        return math.trunc(x)


def as_traced(x: torch.SymInt) -> Any:
    """The expression that `x` had at first, though a guard may have fixed its value since."""
    return x.node._expr


def evaluate(size: Any, symbols: Mapping[Any, Any]) -> Any:
    """A sympy expression's value, given ints or SymInts for its symbols."""
    return size if isinstance(size, int) else sympy_interp(_Arithmetic, dict(symbols), size)


class Symbols:
    """Integers that a trace may not take for constants. Equal ones become one symbol."""

    def __init__(self) -> None:
        self._env, self._made = symbolic_shapes.ShapeEnv(), list[Any]()
        self._names: dict[Any, Any] = {}  # as the guards spell each symbol
        self.mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)

    def new(self, value: int) -> Any:
        from torch._dynamo.source import ConstantSource

        source = ConstantSource(f"n{len(self._made)}")
        symbol = self._env.create_symbol(value, source, symbolic_shapes.DimDynamic.DUCK)
        name = sympy.Symbol(f"L['t{len(self._made)}']", integer=True)
        self._names.setdefault(symbol, name)
        self._made.append(self._env.create_symintnode(symbol, hint=value, source=source))
        return self._made[-1]

    def guards(self) -> Callable[[Sequence[int]], bool]:
        """Whether what was traced holds for other values too."""
        guards = self._env.produce_guards_expression(self._made, ignore_static=False)
        return self._compiled(guards or "True")

    def formula(self, results: Sequence[Any]) -> Callable[[Sequence[int]], list[int]]:
        """What these integers, which the trace gave, would be for other values."""
        spelled = (x if isinstance(x, int) else symbolic(x).xreplace(self._names) for x in results)
        return self._compiled(f"[{', '.join(map(PythonPrinter().doprint, spelled))}]")

    def _compiled(self, expression: str) -> Callable[[Sequence[int]], Any]:
        """`expression`, in which `L['t0']` is the first symbol, as a function of their values."""
        source = re.sub(r"L\['t(\d+)'\]", r"values[\1]", expression)
        return eval(f"lambda values: {source}", dict(symbolic_shapes.SYMPY_INTERP))
