"""Dynamo's errors, wrappers and caches."""

import contextlib
import copy
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

ITEM_LOG = "torch._dynamo.variables.tensor"  # where Dynamo warns of a break at `item()`
FRAME_LOG = "torch._dynamo.convert_frame"  # and that a frame has been compiled too often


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


def is_in_uncompiled_function() -> bool:
    """Whether the frame being compiled is the work of a custom function that will run a backward.

    That backward runs after `torch.compile`'s call has returned, so Dynamo will not see it. Not so
    where the function itself calls something compiled.
    """
    contexts = list(getattr(_translator(), "f_locals", {}).values())
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "compile_wrapper":
            break
        if frame.f_code.co_name == "forward":
            contexts += frame.f_locals.values()
    kind = torch.autograd.function.BackwardCFunction
    return any(issubclass(type(x), kind) and x.next_functions for x in contexts)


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
    Afterwards only what this thread alone has compiled is forgotten.
    """
    import gc
    from types import FunctionType

    from torch._dynamo import convert_frame, eval_frame, pgo

    def has_cache(code: Any) -> bool:
        return bool(eval_frame._debug_get_cache_entry_list(code))

    def seen() -> list[Any]:
        return [code for ref in list(convert_frame.input_codes.seen) if (code := ref())]

    theirs, thread = {id(code): code for code in seen() if has_cache(code)}, threading.get_ident()
    holders = gc.get_referrers(*theirs.values()) if theirs else []
    functions = {f: f.__code__ for f in holders if isinstance(f, FunctionType)}
    shapes_seen = {key: copy.deepcopy(x) for key, x in list(pgo.get_code_state().items())}

    def note(code: Any, new_code: Any) -> None:
        if threading.get_ident() != thread:
            theirs[id(code)] = code

    for function, code in functions.items():
        function.__code__ = code.replace()
    limits = torch._dynamo.config.patch(recompile_limit=256, accumulated_recompile_limit=4096)
    try:
        with limits, convert_frame.register_bytecode_hook(note):
            yield
    finally:
        for code in (code for code in seen() if id(code) not in theirs):
            eval_frame.reset_code(code)
            pgo.get_code_state().pop(key := pgo.CodeId.make(code), None)
            pgo.get_code_state().update({key: shapes_seen[key]} if key in shapes_seen else {})
        for function, code in functions.items():
            function.__code__ = code


def kept_attributes() -> dict[str, str]:
    """By the name of its node, the attribute that the frame being compiled stores a tensor in."""
    frame = _translator()
    stores = frame.output.side_effects.store_attr_mutations.values() if frame else ()
    proxies = [(name, vars(x).get("proxy")) for store in stores for name, x in store.items()]
    return {proxy.node.name: name for name, proxy in proxies if proxy is not None}


def never_compile(*functions: Any, callees: bool = True) -> None:
    """Where eager code calls them, they run eagerly. With `callees`, so does all that they call."""
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if callees else default)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, strategy)


def trace_instead(function: Any, stand_in: Any) -> None:
    """Where Dynamo captures a call of `function`, have it capture `stand_in`."""
    function._torchdynamo_inline = stand_in


# Returns something true while Dynamo compiles the frames that this thread enters.
frame_handler = torch._C._dynamo.eval_frame.get_eval_frame_callback


def current_frame() -> str | None:
    """The function being compiled, as Dynamo's log names it."""
    code = getattr(_translator(), "f_code", None)
    return code and f"'{code.co_name}' ({code.co_filename}:{code.co_firstlineno})"


def break_count() -> int:
    """How often Dynamo has cut a graph or given up on a frame, in this process."""
    counters = torch._dynamo.utils.counters
    return sum(counters["graph_break"].values()) + sum(counters["unimplemented"].values())


def _translator() -> Any:
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    return getattr(getattr(module, "tls", None), "current_tx", None)
