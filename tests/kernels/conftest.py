from importlib.util import find_spec

import pytest
import torch

from attn_rewrite.kernels.triton import tiles
from attn_rewrite.kernels.triton.tiles import Card, Tiles

# Unequal, so that no kernel can lean on another's blocks.
SMALL_TILES = {
    "forward": Tiles(32, 16, 1, 4),
    "dq": Tiles(16, 32, 1, 4),
    "dkv": Tiles(32, 16, 1, 4),
}


@pytest.fixture(
    params=[pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"]
)
def triton_device(request):
    """Where Triton runs in this process: on the GPU, or else in its interpreter."""
    return request.param


@pytest.fixture
def small_tiles(monkeypatch):
    """In the interpreter, tiles so small that short problems run every loop."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(tiles, "choose", lambda card, role, *_, **__: SMALL_TILES[role])
        monkeypatch.setattr(tiles, "card_of", lambda device: Card("sm_90", 3))
        monkeypatch.setattr(tiles, "panel", lambda spec: 32)
    if find_spec("triton"):  # scripts remember their tiles
        monkeypatch.setattr("attn_rewrite.kernels.triton.script._scripts", {})


@pytest.fixture
def quick_interpreter(monkeypatch):
    """The interpreter patches Triton's language afresh at every call within a kernel.

    That is most of its time. Once for each function of a launch is enough.
    """
    if not find_spec("triton"):
        return
    from triton.runtime import interpreter

    launch, call = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__
    patched = set()

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call_patched(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_patched)
