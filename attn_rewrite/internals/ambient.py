"""The thread's state, which the caller set for the model and not for our own work."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack


class Modes(NamedTuple):
    """What an operator's result depends on, besides its arguments."""

    grad: bool = True
    autocast: tuple[tuple[str, torch.dtype], ...] = ()

    @classmethod
    def current(cls) -> "Modes":
        devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        autocast = tuple((device, torch.get_autocast_dtype(device)) for device in devices)
        return cls(torch.is_grad_enabled(), autocast)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """These modes, whatever is active now."""
        wanted = dict(self.autocast)
        with contextlib.ExitStack() as stack, torch.set_grad_enabled(self.grad):
            for device in wanted.keys() | dict(Modes.current().autocast).keys():
                state = torch.autocast(device, wanted.get(device), device in wanted, False)
                stack.enter_context(state)
            yield


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """For code that the dispatcher calls: run as from the top, without gradients."""
    keys, without = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            stack.enter_context(without(key, False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch._C.DisableTorchFunction())
        yield


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    """As `computing`, recording a graph of our own that no saved-tensor hook sees."""
    with computing(), unhooked(), torch.enable_grad():
        yield


@contextlib.contextmanager
def unhooked() -> Iterator[None]:
    """Hide from saved-tensor hooks."""
    deferred = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(deferred)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide from saved-tensor hooks and dispatch modes, and give the grad mode back afterwards.

    A checkpoint counts the tensors that are saved under it, and a FLOP counter the operators.
    """
    with unhooked(), _disable_current_modes(), torch.set_grad_enabled(torch.is_grad_enabled()):
        yield


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """As `unobserved`, and out of function modes and inference mode. The `Modes` stay."""
    grad = torch.is_grad_enabled()
    modes = [torch._C._pop_torch_function_stack() for _ in _get_current_function_mode_stack()]
    try:
        with (
            unobserved(),
            torch._C._EnableTorchFunction(),
            torch.inference_mode(False),
            torch.set_grad_enabled(grad),
        ):
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def neutral() -> Iterator[None]:
    """As `tracing`, with gradients. A row of -inf has NaN gradients, which is no anomaly."""
    with tracing(), torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
        yield


def call_state(minds_transforms: bool = True) -> Hashable:
    """What a call's result depends on besides its arguments. None if the call cannot wait.

    It cannot while it is being traced, batched or differentiated forwards.
    """
    if minds_transforms and (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    ):
        return None
    if (
        torch._C._get_tracing_state()
        or torch.compiler._is_exporting_flag
        or (torch._C._len_torch_dispatch_stack() and _is_tracing_operators())
    ):
        return None
    autocast = torch._C._is_any_autocast_enabled() and Modes.current().autocast
    # Inference mode turns gradients off.
    return autocast, "grad" if torch.is_grad_enabled() else torch.is_inference_mode_enabled()


def is_transformed() -> bool:
    return call_state() is None


def has_dual_level() -> bool:
    """Whether tensors may carry forward-mode tangents."""
    return torch.autograd.forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether calls go into a graph, as under `torch.export` or `torch.jit.trace`."""
    return call_state(minds_transforms=False) is None


def _is_tracing_operators() -> bool:
    return any(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())


def is_batched(x: Tensor) -> bool:
    """Whether `x` is inside `vmap`, as a gradient is under `is_grads_batched`."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(x) or functorch.is_batchedtensor(x)


def base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def has_storage(x: Tensor) -> bool:
    """Whether `x` is dense, and not the wrapper or the stand-in of some transform."""
    return (
        x.layout is torch.strided
        and not x.is_nested
        and torch._C._has_storage(x)
        and not is_transformed()
    )


def is_parameter(x: Tensor) -> bool:
    """Whether `x` is a parameter, or a view of one."""
    return torch.nn.Parameter in (x if x._base is None else x._base).__class__.__mro__


def saveable(x: Tensor) -> Tensor:
    """`x`, or if it was made under inference mode, an alias that autograd may save."""
    if not x.is_inference() or torch.is_inference_mode_enabled():
        return x
    alias = torch.empty(0, dtype=x.dtype, device=x.device)
    return alias.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
