"""From the target on the command line to a model."""

import ast
import contextlib
import difflib
import importlib
import importlib.machinery
import importlib.util
import inspect
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from attn_rewrite.cli.candidates import candidates, config_class, is_configuration, required
from attn_rewrite.cli.console import UsageError
from attn_rewrite.cli.stub import stub

_TARGET = re.compile(r"(?P<source>.+?)(?::(?P<name>[^\W\d][\w.]*)(?P<call>\(.*)?)?", re.DOTALL)


@dataclass
class Loaded:
    model: Any
    get_inputs: Callable[[], Any] | None = None
    notes: list[str] = field(default_factory=list)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Let a target extend the import path, and keep our arguments from a script's own parser."""
    path, argv = list(sys.path), sys.argv
    sys.argv = argv[:1]
    try:
        yield
    finally:
        sys.path[:], sys.argv = path, argv


def load(target: str) -> Loaded:
    parts = _TARGET.fullmatch(target)
    if not parts:
        raise UsageError("the target is empty; name a file, as in model.py")
    source, name = parts["source"], parts["name"]
    arguments = literal_arguments(parts["call"]) if parts["call"] else None
    module = _import(source)
    notes = []
    if name is None:
        name, others = _evident(module, source)
        if others:
            notes.append(f"Took {name}, the top-level model. For another, write {source}:NAME.")
    model = _build(module, name, arguments, f"{source}:{name}")
    return Loaded(model, getattr(module, "get_inputs", None), notes)


def literal_arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    """The values in `(1, b="two")`. Nothing is evaluated."""
    with contextlib.suppress(SyntaxError, ValueError, TypeError):
        match ast.parse(f"f{text}", mode="eval").body:
            case ast.Call(ast.Name(), args, keywords) if all(x.arg for x in keywords):
                named = {str(x.arg): ast.literal_eval(x.value) for x in keywords}
                return list(map(ast.literal_eval, args)), named
    raise UsageError(
        f"cannot read the arguments {text}; they must be literals, as in Net(d_model=256)."
        " For more, write a function that returns the model and name that"
    )


def _import(source: str) -> ModuleType:
    path = Path(source).expanduser()
    if path.is_file():
        return _import_file(path.resolve())
    if source.endswith(".py") or not all(map(str.isidentifier, source.split("."))):
        if path.is_dir():
            raise UsageError(f"{source} is a directory; name the model's file in it")
        nearby = [x.name for x in path.parent.glob("*.py")]
        close = [str(path.with_name(x)) for x in difflib.get_close_matches(path.name, nearby, 1)]
        raise UsageError(f"no such file: {source}{_suggestion(close)}")
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if f"{source}.".startswith(f"{error.name}."):
            raise UsageError(
                f"no file or module named {source}; write a path such as model.py,"
                " package.module:name, or hf:owner/model"
            ) from None
        raise


def _import_file(path: Path) -> ModuleType:
    """As part of its package if it is in one, so that relative imports work too."""
    if path.suffix not in (".py", ".txt", ""):
        raise UsageError(f"{path.name} is not Python source; name the file that defines the model")
    root = path.parent
    packages: list[str] = []
    while (root / "__init__.py").is_file() and root != root.parent:
        packages.insert(0, root.name)
        root = root.parent
    sys.path[:0] = map(str, dict.fromkeys([root, path.parent]))
    sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    if packages:
        importlib.import_module(".".join(packages))
    name = ".".join([*packages, re.sub(r"\W", "_", path.stem)])
    while name in sys.modules:  # the user's random.py must not replace the library's
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _evident(module: ModuleType, source: str) -> tuple[str, bool]:
    """The model's name, and whether the file holds others."""
    best, everything = candidates(module)
    if len(best) == 1:
        return best[0], len(everything) > 1
    if not best:
        raise UsageError(
            f"found no nn.Module or attention function in {source}; if a function builds or is"
            f" the model, name it, as in {source}:function"
        )
    command = f"attn-rewrite inspect {shlex.quote(f'{source}:{best[-1]}')}"
    raise UsageError(f"{source} has several models ({', '.join(best)}); choose one: {command}")


def _build(
    module: ModuleType, name: str, arguments: tuple[list[Any], dict[str, Any]] | None, label: str
) -> Any:
    found: Any = module
    for word in name.split("."):
        if not hasattr(found, word):
            close = difflib.get_close_matches(word, dir(found), 1) or candidates(module)[1]
            raise UsageError(f"{label} does not exist{_suggestion(close)}")
        found = getattr(found, word)
    if not callable(found) or (isinstance(found, nn.Module) and arguments):
        raise UsageError(f"{label} is not a class or a function that can be called so")
    is_class = isinstance(found, type)
    if isinstance(found, nn.Module) or not (is_class or arguments or not required(found)):
        return found

    args, kwargs = arguments or ([], {})
    if arguments is None and is_class and hasattr(module, "get_init_inputs"):
        args, kwargs = call_arguments(module.get_init_inputs())
    if is_class and (configured := _configured(module, found, args, kwargs)):
        args, kwargs = [], configured
    try:
        inspect.signature(found).bind(*args, **kwargs)
    except TypeError as error:
        wanted = required(found) or list(inspect.signature(found).parameters)[:3]
        example = shlex.quote(f"{label}({', '.join(f'{x}=...' for x in wanted)})")
        literal = "" if any(map(is_configuration, wanted)) else f"write {example}, or "
        remedy = f"{literal}add this to its file, fill it in, and name no class"
        raise UsageError(f"cannot build {name}: {error}; {remedy}", stub(found, True)) from None
    model = found(*args, **kwargs)
    if not callable(model):
        raise UsageError(f"{label} returned a {type(model).__name__}; it must return the model")
    return model


def _configured(
    module: ModuleType, model: type, args: list[Any], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """For `GPT(config)`: the file's configuration, with the keywords that `GPT` does not take."""
    missing = [name for name in required(model) if name not in kwargs]
    kind = None if args or len(missing) != 1 else config_class(module, model, missing[0])
    if kind is None:
        return None
    own = inspect.signature(model).parameters
    settings = {key: x for key, x in kwargs.items() if key not in own}
    try:
        inspect.signature(kind).bind(**settings)
    except TypeError as error:
        raise UsageError(
            f"cannot build {kind.__name__}: {error}; its fields go in {model.__name__}(...)"
        ) from None
    return {key: x for key, x in kwargs.items() if key in own} | {missing[0]: kind(**settings)}


def call_arguments(values: Any) -> tuple[list[Any], dict[str, Any]]:
    """What get_inputs() or get_init_inputs() returned, as positional and named arguments."""
    if isinstance(values, Mapping):
        return [], dict(values)
    if not isinstance(values, list | tuple):
        return ([] if values is None else [values]), {}
    if len(values) == 2 and isinstance(values[0], list | tuple) and isinstance(values[1], dict):
        return list(values[0]), values[1]
    return list(values), {}


def _suggestion(names: Sequence[str]) -> str:
    return f"; did you mean {' or '.join(names)}?" if names else ""
