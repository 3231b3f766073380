"""Acting on a module once something else has imported it."""

import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_actions: dict[str, list[Callable[[ModuleType], object]]] = defaultdict(list)


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action(module)` as soon as the module `name` has been imported, which may be now."""
    if module := sys.modules.get(name):
        action(module)
        return
    if not _actions:
        sys.meta_path.insert(0, _Finder)
    _actions[name].append(action)


class _Finder:
    """Lets the other finders find an awaited module, and follows its loading with the actions."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _actions:
            return None
        others = sys.meta_path[sys.meta_path.index(cls) + 1 :]
        spec: Any = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
        if spec is not None:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._original
        self._original.exec_module(module)
        for action in _actions[module.__name__]:
            action(module)
