"""Dynamo's errors, wrappers and caches."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

ITEM_LOG = "torch._dynamo.variables.tensor"  # where Dynamo warns of a break at `item()`


def is_restart(error: Exception) -> bool:
    """Whether `error` asks Dynamo to capture the graph again."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def ddp_splitter() -> Any:
    """The DDPOptimizer that is compiling this graph as one piece of a larger one, if any."""
    module = sys.modules.get("torch._dynamo.backends.distributed")
    owners = (
        [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None)] if module else []
    )
    if module and any(isinstance(owner, module.SubmodCompiler) for owner in owners):
        return next(owner for owner in owners if isinstance(owner, module.DDPOptimizer))
    return None


def recapture_unsplit(splitter: Any) -> NoReturn:
    """Have Dynamo capture this one frame again, and hand it over whole."""
    splitter.bucket_bytes_cap = splitter.first_bucket_cap = sys.maxsize
    raise torch._dynamo.exc.TensorifyScalarRestartAnalysis  # the restart that a backend may ask for


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` was given, if it made `model`."""
    return model._orig_mod if isinstance(model, torch._dynamo.OptimizedModule) else model


def backend_error(error: BaseException) -> BaseException:
    """What a backend raised, from inside Dynamo's wrapping."""
    return getattr(error, "inner_exception", error)


@contextlib.contextmanager
def private_dynamo() -> Iterator[None]:
    """Compile without reading, filling or evicting the process's own Dynamo caches.

    Those caches hang on code objects, so functions that have one run a twin of their code.
    """
    import gc
    from types import FunctionType

    from torch._dynamo import convert_frame, eval_frame, pgo

    def compiled_code() -> dict[int, Any]:
        return {id(code): code for ref in convert_frame.input_codes.seen if (code := ref())}

    theirs = {
        key: code
        for key, code in compiled_code().items()
        if eval_frame._debug_get_cache_entry_list(code)
    }
    holders = gc.get_referrers(*theirs.values()) if theirs else []
    functions = {f: f.__code__ for f in holders if isinstance(f, FunctionType)}
    shapes_seen, pgo._CODE_STATE = pgo._CODE_STATE, None
    for function, code in functions.items():
        function.__code__ = code.replace()
    try:
        with torch._dynamo.config.patch(recompile_limit=256, accumulated_recompile_limit=4096):
            yield
    finally:
        for key, code in compiled_code().items():
            if key not in theirs:
                eval_frame.reset_code(code)
        for function, code in functions.items():
            function.__code__ = code
        pgo._CODE_STATE = shapes_seen
