"""Symbolic numbers."""

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import statically_known_true as known
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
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


def specialised(x: torch.SymFloat | torch.SymBool) -> float | bool | None:
    """The present value, guarded. None if it depends on data, or Dynamo has seen it change.

    Under `dynamic=True` every float is symbolic from the start, so that says nothing of it.
    """
    floats = any(not symbol.is_integer for symbol in symbolic(x).free_symbols)
    if x.node.hint is None or (floats and torch._dynamo.config.assume_static_by_default):
        return None
    return symbolic_shapes.guard_scalar(x)


def is_contiguous(x: torch.Tensor) -> bool:
    """Without a guard."""
    return torch._prims_common.is_contiguous_or_false(x)


class _Arithmetic(PythonReferenceAnalysis):
    """Fills in the operations that the base class leaves to sympy."""

    int_truediv = staticmethod(operator.truediv)

    @staticmethod
    def trunc_to_int(x: Any, dtype: torch.dtype) -> Any:
        return math.trunc(x)


def evaluate(size: Any, symbols: Mapping[Any, Any]) -> Any:
    """A sympy expression's value, given ints or SymInts for its symbols."""
    return size if isinstance(size, int) else sympy_interp(_Arithmetic, dict(symbols), size)
