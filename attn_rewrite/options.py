"""The options of torch.compile(backend="attn_rewrite")."""

import difflib
import fnmatch
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from attn_rewrite.internals import compilers
from attn_rewrite.kernels.registry import CHOICES

_CHOICES: dict[str, tuple[Any, ...]] = {
    "kernel": CHOICES,
    "verify": (True, False),
    "compiler": ("inductor", "aot_eager"),
    "approximate": (None, "logsparse"),
    "strict": (False, True),
}
_MODULES = ("logsparse_modules", "exclude")


@dataclass(frozen=True)
class Options:
    kernel: str = "auto"
    verify: bool = True
    compiler: str = "inductor"
    approximate: str | None = None
    logsparse_window: int | None = None
    logsparse_modules: Sequence[str] = ("*",)
    strict: bool = False
    exclude: Sequence[str] = ()
    inductor: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None = None, mode: str | None = None) -> "Options":
        names = [option.name for option in fields(cls) if option.name != "inductor"]
        own: dict[str, Any] = {}
        inductor = compilers.inductor_mode(mode) if mode else {}
        for key, value in (given or {}).items():
            key = key.replace("-", "_")
            if key not in names and key not in (theirs := compilers.inductor_options()):
                ours = difflib.get_close_matches(key, names, 1)
                nearest = ours or difflib.get_close_matches(key, [*names, *theirs], 1, 0)
                raise ValueError(f"unknown option {key!r}; the nearest is {nearest[0]!r}")
            (own if key in names else inductor)[key] = value
        for key in _MODULES:
            if isinstance(own.get(key), str):
                own[key] = [own[key]]
        for key in own:
            if key.startswith("logsparse") and own.get("approximate") is None:
                raise ValueError(f"option {key!r} needs approximate='logsparse'")
        return cls(**own, inductor=inductor)

    @property
    def tunes(self) -> bool:
        return bool(self.inductor.get("max_autotune"))

    def __post_init__(self) -> None:
        for key, choices in _CHOICES.items():
            if (value := getattr(self, key)) not in choices:
                listed = ", ".join(map(repr, choices))
                raise ValueError(f"option {key!r} must be one of {listed}, not {value!r}")
        for key in _MODULES:
            value = getattr(self, key)
            if not (isinstance(value, Collection) and all(isinstance(x, str) for x in value)):
                raise ValueError(f"option {key!r} must list names or globs of modules")
        window = self.logsparse_window
        if window is not None and not (isinstance(window, int) and window >= 0):
            raise ValueError(f"option 'logsparse_window' must be a count of tokens, not {window!r}")


def is_named(module: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern names `module`, or a module that holds it."""
    return any(fnmatch.fnmatchcase(module, glob) for x in patterns for glob in (x, f"{x}.*"))
