"""Inductor and AOTAutograd."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule


def inductor(module: GraphModule, inputs: Sequence[Any], config: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches=config)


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
