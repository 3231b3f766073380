"""A torch.compile backend that finds hand-written attention and fuses it, verified."""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attn_rewrite.entry.fuse import fuse, unfuse
    from attn_rewrite.entry.fx import rewrite
    from attn_rewrite.entry.history import compiled_report
    from attn_rewrite.inspection.inspector import Inspector, assert_equivalent, inspect
    from attn_rewrite.kernels.functional import flash_attention, logsparse_attention
    from attn_rewrite.rewriting import UnfusedError, UnfusedWarning

__all__ = [
    "Inspector",
    "UnfusedError",
    "UnfusedWarning",
    "assert_equivalent",
    "compiled_report",
    "flash_attention",
    "fuse",
    "inspect",
    "logsparse_attention",
    "rewrite",
    "unfuse",
]

# A saved program needs the ops before it is loaded. `attn-rewrite --help` need not wait for torch.
if "attn_rewrite.cli" not in sys.orig_argv and Path(*sys.argv[:1]).stem != "attn-rewrite":
    for _home in ("ops", "chunked.ops", "keeping"):
        import_module(f"{__name__}.kernels.{_home}")

# The rest is loaded on first use.
_HOMES = {
    "compiled_report": "entry.history",
    "fuse": "entry.fuse",
    "unfuse": "entry.fuse",
    "rewrite": "entry.fx",
    "inspect": "inspection.inspector",
    "assert_equivalent": "inspection.inspector",
    "Inspector": "inspection.inspector",
    "flash_attention": "kernels.functional",
    "logsparse_attention": "kernels.functional",
    "UnfusedError": "rewriting",
    "UnfusedWarning": "rewriting",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]
