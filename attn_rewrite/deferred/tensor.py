"""A tensor that has its shape and its place in autograd at once, and its values when it is used.

It answers a short list of questions as it is. Any other call, attribute or hook computes it first.
"""

import copy
import math
import threading
import weakref
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.deferred.memory import Memory, compute
from attn_rewrite.deferred.steps import Form, Node, Step, StepNode, Values
from attn_rewrite.internals import dispatch, dynamo, hollow, trees
from attn_rewrite.kernels.problem import size_of
from attn_rewrite.kernels.storage import distinct

_PROPERTIES = "shape dtype device ndim layout itemsize nbytes requires_grad is_leaf grad _base"
_PROPERTIES += " is_cuda is_cpu is_meta is_mps is_xpu is_nested is_sparse is_quantized"
_METHODS = "size dim ndimension numel nelement stride storage_offset is_contiguous __len__"
_METHODS += " is_floating_point is_complex element_size get_device is_inference"
QUESTIONS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    *(torch.numel, torch.is_floating_point, torch.is_complex),
}
DETACHES: dict[Any, Callable[[Tensor], Tensor]] = {
    Tensor.detach: Tensor.detach,
    torch.detach: Tensor.detach,
    # A trace does not see `.data`.
    Tensor.data.__get__: lambda x: x.detach() if dispatch.is_fake(x) else x.data,  # type: ignore[attr-defined]
}
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]
# Methods that refuse a subclass, or would show it
_FOR_PLAIN_TENSORS = {
    *(Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.apply_, Tensor.map_, Tensor.map2_),
    *(Tensor.__repr__, Tensor.__format__, Tensor.__deepcopy__, Tensor.__reduce_ex__),
}


class Deferred(Tensor):
    memory: Memory
    node: Node
    inputs: Values  # which nothing else can write
    history: Any  # the `grad_fn` that it was given here

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in QUESTIONS or torch.compiler.is_dynamo_compiling():
            with dispatch.no_subclass_functions():
                return func(*args, **(kwargs or {}))
        return cls.handle(func, types, args, kwargs or {})

    @staticmethod
    def handle(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a call that has deferred tensors among its arguments."""
        return compute_and_call(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Calls from C++ come only here."""
        with dispatch.no_functions():
            if func is torch.ops.aten.detach.default and args[0].memory.is_pinned:
                # A checkpoint in another gets its inputs back in this way.
                return detached(args[0], Tensor.detach)
            if func is torch.ops.aten.as_strided.default and making_views.is_on:
                return hollow.alias(args[0], func, *args[1:])
            for x in trees.tree_leaves((args, kwargs)):
                _fill(x)
            if any(not issubclass(kind, Deferred) for kind in types):
                return NotImplemented
            with hollow.as_dense():
                return func(*args, **(kwargs or {}))

    # Dynamo asks these of an input. The question fills the tensor, and it is traced as a plain one.
    @property
    def contents(self) -> Tensor:
        _fill(self)
        with dispatch.no_functions(), hollow.as_dense():
            return self.detach()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        _fill(self)
        return ["contents"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_: Any) -> Tensor:
        return parts["contents"]


def compute_and_call(
    func: Any,
    types: Any,
    args: Any,
    kwargs: dict[str, Any],
    caller: Callable[..., Any] | None = None,
) -> Any:
    """Make a call as eager would have. If it is made by a `caller`, that takes `func` first."""
    with dispatch.no_functions():
        x = args[0] if args and isinstance(args[0], Deferred) else None
        if x is not None and func in DETACHES:
            return detached(x, DETACHES[func])
        if x is not None and _is_only_bookkeeping(func, *args):
            x.node.is_built_on = x.requires_grad
            return func(*args, **kwargs)
        compute_all((args, kwargs))
        if func in _FOR_PLAIN_TENSORS and isinstance(x, Deferred):
            return _call_on_plain_alias(func, *args, **kwargs)
    call = func if caller is None else partial(caller, func)
    if all(kind is Tensor or issubclass(kind, Deferred) for kind in types):
        with dispatch.no_subclass_functions():
            return call(*args, **kwargs)
    # It is another subclass's turn.
    is_plain = not any(isinstance(y, Deferred) for y in trees.tree_leaves((args, kwargs)))
    return call(*args, **kwargs) if is_plain else NotImplemented


def new_deferred(kind: type[Deferred], memory: Memory, inputs: Values) -> Any:
    """The first tensor of `memory`. If it requires a gradient, it must be linked next."""
    shape, strides, dtype, device, _ = memory.node.step.form
    memory.script_guard = _SCRIPT_GUARD.hold()
    return _named(hollow.new(kind, shape, strides, dtype, device), memory, memory.node, inputs)


def new_view(x: Deferred, step: Step, offset: int) -> Deferred:
    """The view that `step` makes of `x`, which begins `offset` entries after it."""
    shape, strides, *_ = step.form
    layout = shape, strides, x.storage_offset() + offset
    node = StepNode(step, (x.node,))
    if not step.form.requires_grad:
        return _named(hollow.alias(x, Tensor.as_strided, *layout), x.memory, node, x.inputs)
    with making_views:  # by the dispatcher, which gives it just one autograd node
        view = _named(x.as_strided(*layout), x.memory, node, x.inputs)
    note_history(view)
    return view


class _MakingViews(threading.local):
    """While it is entered, `as_strided` gives a hollow view of a deferred tensor."""

    is_on = False

    def __enter__(self) -> None:
        self.is_on = True

    def __exit__(self, *_: object) -> None:
        self.is_on = False


making_views = _MakingViews()


def note_history(x: Deferred) -> None:
    """Remember the place in autograd that `x` has been given."""
    x.history, x.node.tensor = x.grad_fn, weakref.ref(x)


def detached(x: Deferred, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`x.detach()` or `x.data`, which need no values."""
    node = StepNode(_detaching_step(x.node.step, function), (x.node,))
    alias = _named(hollow.alias(x, function), x.memory, node, x.inputs)
    if not x.memory.is_open:
        drop_history(alias)
    return alias


def drop_history(x: Deferred) -> None:
    """Keep `x`, which requires no gradient, from holding more memory than its value would."""
    if x.memory.is_computed or x.memory.is_pinned:
        return
    x.inputs = {node: y.detach() if y.requires_grad else y for node, y in x.inputs.items()}
    if not is_smaller_deferred(x.memory.node.step.form, x.inputs.values()):
        compute(x.memory)


def is_smaller_deferred(form: Form, inputs: Collection[Tensor]) -> bool:
    """Whether `inputs` take less memory than a value of `form`.

    Masks and biases count for half, since layers usually share them.
    """
    pairs = form.shape[-2:]
    held = sum(size_of(distinct(x)) // (2 if x.shape[-2:] == pairs else 1) for x in inputs)
    return held < math.prod(form.shape) * form.dtype.itemsize


def compute_all(arguments: Any) -> None:
    """Compute the deferred tensors in some nested arguments."""
    for x in trees.tree_leaves(arguments):
        if isinstance(x, slice):
            compute_all((x.start, x.stop, x.step))
        elif isinstance(x, Deferred) and not x.memory.is_computed:
            compute(x.memory)


def _named(x: Any, memory: Memory, node: Node, inputs: Values) -> Any:
    """Make the hollow tensor `x` one of those that show `memory`, and return it."""
    x.memory, x.node, x.inputs, x.history = memory, node, inputs, None
    memory.references += (weakref.ref(x),)
    return x


@lru_cache(256)
def _detaching_step(source: Step, function: Callable[[Tensor], Tensor]) -> Step:
    form = source.form._replace(requires_grad=False)
    return Step(form, function, ((), Tensor), is_inference=source.is_inference, line=source.line)


def _is_only_bookkeeping(func: Any, x: Tensor, argument: Any = None, *_: Any) -> bool:
    """Whether a call sets a flag to what it is, or a hook that only notes when backward begins."""
    if func is Tensor.register_hook:  # FSDP puts one on every output
        hook = argument.func if isinstance(argument, partial) else argument
        return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp.")
    return func == _SET_REQUIRES_GRAD and argument is x.requires_grad


def _call_on_plain_alias(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    with hollow.as_dense(), torch.enable_grad():
        plain = x.detach().requires_grad_(x.requires_grad) if x.is_leaf else x.view_as(x)
    if func is Tensor.__deepcopy__:
        return copy.deepcopy(plain, *args)
    result = func(plain, *args, **kwargs)
    return x if result is plain else result


def _fill(x: object) -> None:
    """Give `x` its values if it is still deferred, and leave it the same tensor."""
    if isinstance(x, Deferred) and not x.memory.is_computed:
        compute(x.memory, keep_objects=True)


_SCRIPT_GUARD = hollow.ScriptGuard(compute_all)
hollow.before_data_assignment(_fill)
dynamo.never_compile(Deferred.__torch_function__, Deferred.__torch_dispatch__, compute)
