"""Which of the things that a file defines is its model."""

import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

_HELPERS = ("get_inputs", "get_init_inputs", "main")
_BUILDERS = ("get_model", "build_model", "create_model", "make_model")
_CONFIG = r"(Config|Cfg|Args|Params|Settings)$"
_ATTENDS = {"softmax", "scaled_dot_product_attention"}


def candidates(module: ModuleType) -> tuple[list[str], list[str]]:
    """The likeliest names, of which one alone is evident, and all the possible ones."""
    scope = {name: x for name, x in vars(module).items() if not name.startswith("_")}
    own = {name: x for name, x in scope.items() if _defined_in(x, module)}
    classes = [name for name, x in own.items() if isinstance(x, type) and issubclass(x, nn.Module)]
    instances = [name for name, x in scope.items() if isinstance(x, nn.Module) and _has_weights(x)]
    functions = [name for name, x in own.items() if isinstance(x, FunctionType)]
    builders = [name for name in functions if name in _BUILDERS and not required(own[name])]
    attending = [name for name in functions if name not in _HELPERS and _attends(own[name])]

    uses = {name: _mentions(x) - {name} for name, x in own.items()}
    uses = {
        name: used.union(*(uses[x] for x in used & {*functions})) for name, used in uses.items()
    }
    parts = {part for name in classes for part in uses[name]}
    top = [name for name in classes if name not in parts] or classes
    with_attention = [name for name in top if _reaches_attention(name, uses)]
    inner = {id(part) for name in instances for part in list(scope[name].modules())[1:]}
    by_convention = [name for name in classes if name == "Model" and "get_inputs" in scope]
    ranks = (
        [name for name in builders if name == "get_model"],
        by_convention,
        [name for name in instances if id(scope[name]) not in inner],
        builders,
        with_attention or top,
        attending,
    )
    return next(filter(None, ranks), []), [*instances, *builders, *classes, *attending]


def config_class(module: ModuleType, model: type, parameter: str) -> type | None:
    """The class in the file that `model`'s `parameter` evidently wants an instance of."""
    if not is_configuration(parameter):
        return None
    kinds = {n: x for n, x in vars(module).items() if isinstance(x, type) and re.search(_CONFIG, n)}
    annotation = inspect.signature(model).parameters[parameter].annotation
    names = getattr(annotation, "__name__", annotation), f"{model.__name__}Config"
    only = list(kinds.values()) if len(kinds) == 1 else [None]
    return next((kinds[name] for name in names if name in kinds), only[0])


def is_configuration(parameter: str) -> bool:
    """Whether it evidently takes an object, which no literal can stand for."""
    return bool(re.search(rf"{_CONFIG}|^(opts?|hps?|conf)$", parameter, re.IGNORECASE))


def required(function: Any) -> list[str]:
    """The parameters that have no default."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]


def _defined_in(x: Any, module: ModuleType) -> bool:
    return isinstance(x, type | FunctionType) and x.__module__ == module.__name__


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _attends(function: FunctionType) -> bool:
    return bool(required(function)) and "torch" in _libraries(function) and _is_attention(function)


def _libraries(function: FunctionType) -> set[str]:
    modules = (x for x in function.__globals__.values() if isinstance(x, ModuleType))
    return {module.__name__.partition(".")[0] for module in modules}


def _is_attention(function: FunctionType) -> bool:
    return bool(_ATTENDS & _mentions(function)) or "att" in function.__name__.lower()


def _reaches_attention(name: str, uses: dict[str, set[str]]) -> bool:
    reached, waiting = set(), [name]
    while waiting:
        reached.add(word := waiting.pop())
        waiting += uses.get(word, set()) - reached
    return any(word.lower() in _ATTENDS or "Attention" in word for word in reached) or any(
        word.startswith("Transformer") for word in reached - {name}
    )


def _mentions(x: type | FunctionType) -> set[str]:
    """The global and attribute names in the code of a function, or of a class and its bases."""
    members = vars(x).values() if isinstance(x, type) else [x]
    functions = [inspect.unwrap(f) for f in members if isinstance(f, FunctionType | staticmethod)]
    functions = [f for f in functions if isinstance(f, FunctionType)]
    defaults = [d.__name__ for f in functions for d in f.__defaults__ or () if isinstance(d, type)]
    bases = [base.__name__ for base in getattr(x, "__bases__", ())]
    return {*bases, *defaults, *(name for f in functions for name in _names(f.__code__))}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
