"""Inductor and AOTAutograd."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.fx import GraphModule


def inductor(module: GraphModule, inputs: Sequence[Any], config: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    _keep_roundings_on_cpus()
    return compile_fx(module, inputs, config_patches=config)


@cache
def decompose_in_inductor(op: Any, steps: Callable[..., torch.Tensor]) -> None:
    """Have Inductor compile `steps` in place of our `op`, so that it can fuse them with others."""
    from torch._inductor import decomposition

    decomposition.decompositions[op] = steps
    decomposition.fast_random_decomps.cache_clear()  # a copy of that table


@cache
def _keep_roundings_on_cpus() -> None:
    """Torch 2.11's C++ backend undoes a cast to half precision despite `emulate_precision_casts`.

    The mend lasts, as backward is compiled later. It acts only under that setting.
    """
    from torch._inductor import config
    from torch._inductor.codegen import cpp

    undo = cpp.CppKernel.cache_dtype_convert

    def unless_emulating(*args: Any) -> None:
        if not config.emulate_precision_casts:
            undo(*args)

    if torch.__version__ < "2.14":
        cpp.CppKernel.cache_dtype_convert = unless_emulating  # type: ignore[method-assign,assignment]


def aot_eager(module: GraphModule, inputs: Sequence[Any]) -> Any:
    return torch._dynamo.lookup_backend("aot_eager")(module, inputs)  # type: ignore[arg-type]


def inductor_options() -> list[str]:
    import torch._inductor

    return torch._inductor.list_options()


def inductor_mode(mode: str) -> dict[str, Any]:
    import torch._inductor

    return dict(torch._inductor.list_mode_options(mode))


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def cache_directory() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()
