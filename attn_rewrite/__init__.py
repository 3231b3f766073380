"""A torch.compile backend that finds hand-written attention and fuses it, verified."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attn_rewrite.entry.backend import compiled_report
    from attn_rewrite.entry.fx import rewrite
    from attn_rewrite.inspection.inspector import Inspector, assert_equivalent, inspect
    from attn_rewrite.kernels.functional import flash_attention, logsparse_attention

__all__ = [
    "Inspector",
    "assert_equivalent",
    "compiled_report",
    "flash_attention",
    "inspect",
    "logsparse_attention",
    "rewrite",
]

# Loaded on first use, so that `attn-rewrite --help` does not wait for torch.
_HOMES = {
    "compiled_report": "entry.backend",
    "rewrite": "entry.fx",
    "inspect": "inspection.inspector",
    "assert_equivalent": "inspection.inspector",
    "Inspector": "inspection.inspector",
    "flash_attention": "kernels.functional",
    "logsparse_attention": "kernels.functional",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
