"""A tensor that has its shape and its place in autograd at once, and its values when read.

It is the output of an autograd node, and gets its values below autograd, in the dispatcher. So no
use can lose its gradient, not even a custom function's, which no other hook sees.
"""

import copy
import threading
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.deferred.recipe import Step, evaluate
from attn_rewrite.internals import ambient, dispatch, dynamo, operators, trees
from attn_rewrite.kernels.storage import distinct

Leaves = Mapping[Step, Tensor]  # which nothing else can write
# Methods that reach for the memory without the dispatcher
READS = {
    *(Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__dlpack__, Tensor.__format__),
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.apply_, Tensor.map_),
    *(Tensor.share_memory_, Tensor.is_shared, Tensor.__cuda_array_interface__.__get__),  # type: ignore[attr-defined]
    *(Tensor.__repr__, Tensor.__deepcopy__, Tensor.__reduce_ex__),
}


class Memory:
    """What a deferred tensor shares with its aliases."""

    def __init__(self, step: Step, leaves: Leaves) -> None:
        self.step, self.leaves = step, leaves
        self.value: Tensor | None = None
        self._lock = threading.RLock()

    def read(self) -> Tensor:
        with self._lock:
            if self.value is None:
                with ambient.computing():
                    self.value = _laid_out(evaluate(self.step, self.leaves), self.step)
                self.leaves = {}
            return self.value


class Deferred(Tensor):
    memory: Memory

    @staticmethod
    def __new__(cls, memory: Memory, step: Step | None = None) -> "Deferred":
        _mind_torchscript()
        form = (step or memory.step).form
        self = dispatch.wrapper(cls, form.shape, form.strides, form.dtype, form.device)
        self.memory = memory
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def contents(self) -> Tensor:
        return self.memory.read()

    def alias(self) -> "Deferred":
        """Another name for the same memory, outside autograd."""
        return type(self)(self.memory)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with dispatch.no_subclass_functions():
            if func in READS and isinstance(args[0], Deferred):
                return _on_plain(func, *args, **(kwargs or {}))
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                raise RuntimeError("`.data` cannot be assigned with attention weights; clone them")
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return args[0].alias()
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], Deferred):
            raise RuntimeError(f"{func} cannot reshape attention weights in place; clone them")
        plain_args, plain_kwargs = trees.tree_map_only(Deferred, _contents, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        return args[0] if operators.returns_first_argument(func) else result


dynamo.never_compile(Deferred.__torch_function__, Deferred.__torch_dispatch__)


@cache
def _mind_torchscript() -> None:
    def plain(x: Deferred) -> Tensor:
        return x.__torch_function__(Tensor.view_as, (type(x),), (x, x))

    dispatch.before_torchscript(Deferred, plain)


def _contents(x: Deferred) -> Tensor:
    return x.contents()


def _on_plain(func: Callable[..., Any], x: Deferred, *args: Any, **kwargs: Any) -> Any:
    plain = x.contents().detach().requires_grad_(x.requires_grad)
    if func is Tensor.__repr__:
        return func(plain if x.is_leaf else x.view_as(x), *args, **kwargs)
    if func is Tensor.__deepcopy__:
        return copy.deepcopy(plain if x.is_leaf else x.view_as(x), *args)  # which eager refuses
    result = func(plain, *args, **kwargs)
    return x if result is plain else result


def _laid_out(x: Tensor, step: Step) -> Tensor:
    form = step.form
    if x.stride() == form.strides:
        return x
    copy = x.new_empty_strided(form.shape, form.strides)
    distinct(copy).copy_(x[tuple(slice(None if step else 1) for step in form.strides)])
    return copy
