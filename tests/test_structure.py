"""Imports run one way, and no primitive lacks a piece."""

import ast
import graphlib
from importlib import import_module
from pathlib import Path

import pytest

from attn_rewrite.kernels.schedule.render import Renderer
from attn_rewrite.spec import derivative
from attn_rewrite.spec.functions import FUNCTIONS

PACKAGE = Path(__file__).parent.parent / "attn_rewrite"
# Each may import those on earlier lines, and never its neighbours on the same line.
LAYERS = [
    ["internals"],
    ["spec", "shapes"],
    ["kernels.problem"],
    ["kernels.schedule", "kernels.kernel"],
    ["kernels.derivatives", "kernels.storage"],
    ["kernels.tiled", "kernels.triton", "kernels.cpu", "kernels.chunked", "kernels.survey"],
    ["kernels.sdpa"],
    ["kernels"],
    ["deferred"],
    ["graph"],
    ["graph.normalise", "graph.match"],
    ["graph.regions"],
    ["graph.cover", "graph.seeding"],
    ["graph.replace"],
    ["verify", "report", "options"],
    ["trial"],
    ["rewriting"],
    ["recording"],
    ["entry"],
    ["inspection"],
    ["cli"],
]
HEIGHTS = {f"attn_rewrite.{name}": n for n, names in enumerate(LAYERS) for name in names}
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imports(path):
    """Wherever in the file they stand."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {module: set(imports(path)) for module, path in FILES.items()}


def layer(module):
    return max((name for name in HEIGHTS if f"{module}.".startswith(f"{name}.")), key=len)


def test_imports_run_down_the_layers():
    upward = [
        (module, other)
        for module, others in IMPORTS.items()
        for other in others & FILES.keys()
        if layer(other) != layer(module) and HEIGHTS[layer(other)] >= HEIGHTS[layer(module)]
    ]
    assert upward == []


def test_imports_make_no_circle():
    assert FILES.keys() <= set(graphlib.TopologicalSorter(IMPORTS).static_order())


@pytest.mark.parametrize(
    ("library", "absent_from", "kept_in"),
    [
        ("torch.fx", ("spec", "kernels"), ()),
        ("torch._", ("",), ("internals",)),
        ("torch.utils._", ("",), ("internals",)),
        ("triton", ("",), ("kernels.triton",)),
    ],
)
def test_libraries_stay_in_their_places(library, absent_from, kept_in):
    users = {
        module.removeprefix("attn_rewrite.")
        for module, others in IMPORTS.items()
        if any(other.startswith(library) for other in others)
    }
    assert users
    assert [x for x in users if x.startswith(absent_from) and not x.startswith(kept_in)] == []


def test_every_primitive_has_a_derivative_or_is_flat():
    assert sorted([*derivative.RULES, *derivative.FLAT]) == sorted([*FUNCTIONS, "cast", "round"])


def test_every_target_renders_every_primitive():
    for module, others in IMPORTS.items():
        if Renderer.__module__ in others:
            import_module(module)
    targets = Renderer.__subclasses__()
    assert len(targets) > 1
    for target in targets:
        assert target.OPS.keys() == FUNCTIONS.keys(), target
