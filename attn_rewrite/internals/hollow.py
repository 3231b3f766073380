"""Tensors that have a shape and a place in autograd, and no memory until they are given some."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.internals import locks, trees

as_dense = torch._C._DisableTorchDispatch  # under it, operators take a subclass for a dense tensor


def new(kind: type, shape: Sequence[int], strides: Sequence[int], dtype: Any, device: Any) -> Any:
    """A hollow tensor of the subclass `kind`. It raises if it is asked for its address."""
    x: Any = Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)  # type: ignore[arg-type, type-var]
    torch._C._set_throw_on_mutable_data_ptr(x)
    return x


def alias(x: Tensor, view: Callable[..., Tensor], *args: Any) -> Any:
    """`view(x, *args)` in `x`'s class. It must be a call that reads no values."""
    with as_dense():
        return view(x, *args).as_subclass(type(x))


def fill(x: Tensor, contents: Tensor) -> None:
    """Give `x` the memory of `contents`. Its layout, its version and its history stay."""
    with as_dense(), torch.inference_mode(x.is_inference()):  # noqa: SIM117
        with torch._C._AutoDispatchBelowADInplaceOrView():
            x.set_(contents.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def become(x: Tensor, plain: Tensor, own_attributes: Sequence[str]) -> None:
    """Make the object `x` be `plain`, history included. C++ code that holds `x` keeps the old one.

    `torch.utils.swap_tensors` does the same, but refuses a tensor that has a weak reference.
    """
    x.__class__, plain.__class__ = type(plain), type(x)
    for name in own_attributes:
        vars(plain)[name] = vars(x).pop(name)
    torch._C._swap_tensor_impl(x, plain)


_library = torch.library.Library("aten", "IMPL")


def before_data_assignment(prepare: Callable[[Tensor], None]) -> None:
    """Call `prepare(x)` ahead of `y.data = x`, for each `x` that has `__torch_dispatch__`.

    The assignment takes `x`'s memory without asking `x`. This check is its only operator.
    """
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def prepared_check(y: Tensor, x: Tensor) -> bool:
        prepare(x)
        with torch._C.DisableTorchFunction():
            return check._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, y, x)

    _library.impl(check, prepared_check, "PythonTLSSnapshot")


class ScriptGuard:
    """While anything holds the result of `hold`, scripted functions first `prepare` their tensors.

    Their fused kernels take a tensor's address, and unlike scripted methods they have no hook.
    """

    def __init__(self, prepare: Callable[[Tensor], None]) -> None:
        self._prepare, self._lock = prepare, locks.fork_safe_lock()
        self._original = vars(torch._C.ScriptFunction)["__call__"]
        self._token: Callable[[], object] = lambda: None

    def hold(self) -> object:
        token = self._token()
        if token is None:
            with self._lock:
                token = self._token() or self._install()
        return token

    def _install(self) -> object:
        def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            for x in trees.tree_leaves((args, kwargs)):
                self._prepare(x)
            return self._original(function, *args, **kwargs)

        torch._C.ScriptFunction.__call__ = call  # type: ignore[method-assign, assignment]
        self._token = weakref.ref(token := _Token(), self._remove)
        return token

    def _remove(self, _: object) -> None:
        with self._lock:
            if self._token() is None:
                torch._C.ScriptFunction.__call__ = self._original  # type: ignore[method-assign]


class _Token:
    pass
