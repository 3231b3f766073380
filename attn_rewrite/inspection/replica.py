"""Copies of the user's objects with other tensors inside, so that theirs are never run."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
_UNNAMED = ("_modules", "_parameters", "_buffers")


@dataclass(frozen=True, eq=False)
class Blank:
    """An input that has a shape and a recipe, and no memory until it is needed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    fill: Callable[[tuple[int, ...]], Tensor]
    marked: tuple[int, ...] = ()  # the axes that the user says are lengths


def tensors_in(root: object) -> dict[str, Tensor | Blank]:
    """Each tensor that `root` holds, under the first path that reaches it."""
    return {path: x for path, x in _reachable(root, "", {}) if isinstance(x, Tensor | Blank)}


def replicate(root: T, tensors: Mapping[int, Tensor]) -> T:
    """A deep copy, with `tensors[id(x)]` in place of each tensor x."""
    shared = {id(x): x for _, x in _reachable(root, "", {}) if not _can_copy(x)}
    return copy.deepcopy(root, shared | dict(tensors))


def captured(function: object) -> dict[str, Any]:
    """The modules and tensors that a function reads from outside itself."""
    if not isinstance(function, FunctionType):
        return {}
    code, scope = function.__code__, function.__globals__
    outer = {name: scope[name] for name in code.co_names if name in scope}
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    outer |= {name: cell.cell_contents for name, cell in cells}
    return {name: x for name, x in outer.items() if isinstance(x, nn.Module | Tensor)}


def recaptured(function: Any, values: Mapping[str, Any]) -> Any:
    """`function`, reading `values` in place of what it `captured`."""
    if not values:
        return function
    code, scope = function.__code__, function.__globals__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType(values[name]) if name in values else cell for name, cell in cells)
    if replaced := {name: x for name, x in values.items() if name not in code.co_freevars}:
        # With a name, Dynamo would look the globals up in the module that has it.
        scope = {name: x for name, x in scope.items() if name != "__name__"} | replaced
    result = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _reachable(x: Any, path: str, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    if id(x) in seen or isinstance(x, str | int | float | None | type | FunctionType):
        return
    seen[id(x)] = x
    yield path, x
    for key, part in _parts(x):
        name = path if key in _UNNAMED else f"{path}.{key}".lstrip(".")
        yield from _reachable(part, name, seen)


def _parts(x: Any) -> list[tuple[Any, Any]]:
    if isinstance(x, Tensor | Blank) or not _can_copy(x):
        return []
    if isinstance(x, MethodType):
        return [("self", x.__self__)]
    if isinstance(x, functools.partial):
        return [("func", x.func), *enumerate(x.args), *x.keywords.items()]
    items: list[tuple[Any, Any]] = []
    if isinstance(x, dict | list | tuple | set):
        items += x.items() if isinstance(x, dict) else enumerate(x)
    return [*items, *getattr(x, "__dict__", {}).items()]


def _can_copy(x: Any) -> bool:
    """Not so for locks, files and process groups, which the copy shares."""
    if isinstance(x, Tensor | nn.Module | dict | list | tuple | set):
        return True
    try:
        return not isinstance(x, ModuleType) and bool(x.__reduce_ex__(4))
    except Exception:
        return False
