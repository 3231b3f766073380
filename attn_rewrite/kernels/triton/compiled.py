"""Compiling a kernel for its arguments once, and launching it many times.

Triton's own launch works out afresh at each call which binary the arguments need, and compiles
another for every integer that becomes 1 or a multiple of 16.
"""

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import triton
from torch import Tensor
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from attn_rewrite.kernels.triton import hazards
from attn_rewrite.kernels.triton.arguments import VECTOR, Known
from attn_rewrite.kernels.triton.pointwise import INTERPRETED
from attn_rewrite.kernels.triton.unloading import Lease, unload_retired

Path = tuple[int, ...]  # an argument's position, then the positions within its tuples

# Left alone, the compiler fuses a score's last product into `score - maximum`. The maximum was
# taken of the rounded products, so beside a fill of finfo.min that difference is 1e29 and not 0.
# Kernels ask for each multiply-add that they want.
# Nor may its library flush tiny results to zero, as PyTorch's does not.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}

MOST_BINARIES = 512  # besides those that scripts still launch


def launcher(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[object, ...], options: dict[str, Any]
) -> Callable[..., None]:
    """Each call must give tensors of the types and alignment in `arguments`, and its integers."""
    if not INTERPRETED:
        lease = compiled(kernel, arguments, _OPTIONS | options)
        run = lease.binary[(*grid, 1, 1)[:3]]
        run.lease = lease  # so the binary stays loaded for as long as it can be launched
        return run

    def interpret(*given: object) -> None:
        with warnings.catch_warnings():  # NumPy warns of every infinity
            warnings.simplefilter("ignore")
            kernel.run(*given, grid=grid, warmup=False, **_OPTIONS, **options)

    return interpret


def compiled(kernel: Any, arguments: tuple[object, ...], options: dict[str, Any]) -> Lease:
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
    settings = (tuple(x.items()) for x in (constants, multiples, options))
    return _binary(kernel, device, types, *settings)


@lru_cache(MOST_BINARIES)
def _binary(
    kernel: Any, device: int, types: tuple[Any, ...], constants: Any, multiples: Any, options: Any
) -> Lease:
    """Compile and check a binary. The last three arguments are the items of dictionaries."""
    unload_retired()
    hints = {path: [["tt.divisibility", unit]] for path, unit in multiples}
    signature = dict(zip(kernel.arg_names, types, strict=True))
    source = ASTSource(kernel, signature, dict(constants), hints)
    binary = triton.compile(source, options=dict(options))
    hazards.check(binary)
    return Lease(binary, device)
