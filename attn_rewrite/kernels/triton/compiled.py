"""Compiling a kernel for its arguments once, and launching it many times.

Triton's own launch works out afresh at each call which binary the arguments need, and compiles
another for every integer that becomes 1 or a multiple of 16.
"""

import warnings
from collections.abc import Callable
from typing import Any

import triton
from torch import Tensor
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from attn_rewrite.kernels.triton import hazards
from attn_rewrite.kernels.triton.arguments import VECTOR, Known
from attn_rewrite.kernels.triton.pointwise import INTERPRETED

Path = tuple[int, ...]  # an argument's position, then the positions within its tuples

# Left alone, the compiler fuses a score's last product into `score - maximum`. The maximum was
# taken of the rounded products, so beside a fill of finfo.min that difference is 1e29 and not 0.
# Kernels ask for each multiply-add that they want.
_OPTIONS = {"enable_fp_fusion": False}

_binaries: dict[tuple[object, ...], Any] = {}


class Launch:
    """A kernel, its grid, and its last arguments. A call gives the first ones.

    Every call must give tensors of the same types and alignment, and the same integers.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], *last: object, **options: Any) -> None:
        self.kernel, self.grid, self.last = kernel, grid, last
        self.options = _OPTIONS | options
        self._run: Callable[..., None] | None = self._interpret if INTERPRETED else None

    def __call__(self, *first: object) -> None:
        """Raises `OutOfResources` or `MiscompiledError` before the kernel starts, or not at all."""
        if self._run is None:
            binary = compiled(self.kernel, (*first, *self.last), self.options)
            self._run = binary[(*self.grid, 1, 1)[:3]]
        self._run(*first, *self.last)

    def _interpret(self, *arguments: object) -> None:
        with warnings.catch_warnings():  # NumPy warns of every infinity
            warnings.simplefilter("ignore")
            self.kernel.run(*arguments, grid=self.grid, warmup=False, **self.options)


def compiled(kernel: Any, arguments: tuple[object, ...], options: dict[str, Any]) -> Any:
    """The binary for the current device."""
    constants: dict[Path, object] = {}
    multiples: dict[Path, int] = {}

    def type_of(x: Any, path: Path) -> Any:
        if isinstance(x, tuple):
            types = [type_of(part, (*path, n)) for n, part in enumerate(x)]
            return x._make(types) if hasattr(x, "_make") else tuple(types)
        if x is None or kernel.params[path[0]].is_constexpr:
            constants[path] = x
        elif isinstance(x, Known) and x == 1:
            constants[path] = 1
        elif isinstance(x, Known):
            multiples[path] = x.unit
        elif isinstance(x, Tensor) and x.data_ptr() % VECTOR == 0:
            multiples[path] = VECTOR
        if path in constants:
            return "constexpr"
        return ("i32" if abs(x) < 2**31 else "i64") if isinstance(x, int) else mangle_type(x)

    types = type_of(arguments, ())
    device = triton.runtime.driver.active.get_current_device()
    key = (kernel, device, types, *constants.items(), *multiples.items(), *options.items())
    if key not in _binaries:
        hints = {path: [["tt.divisibility", unit]] for path, unit in multiples.items()}
        signature = dict(zip(kernel.arg_names, types, strict=True))
        binary = triton.compile(ASTSource(kernel, signature, constants, hints), options=options)
        hazards.check(binary)
        _binaries[key] = binary
    return _binaries[key]
