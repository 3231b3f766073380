import sys

import pytest

from attn_rewrite.cli import target
from attn_rewrite.cli.console import UsageError

STACK = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()

class Net(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.blocks = nn.ModuleList([Block() for _ in range(depth)])

class Loss(nn.Module):
    pass

def small():
    return Net(depth=1)
"""


def load(text):
    with target.importing():
        return target.load(text).model


def test_the_top_level_model_is_taken(write):
    write(STACK)
    assert type(load("model.py")).__name__ == "Net"


def test_an_instance_in_the_file_is_taken(write):
    write(STACK + "net = Net(depth=5)\nfirst = net.blocks[0]")
    assert len(load("model.py").blocks) == 5


@pytest.mark.parametrize(
    ("name", "depth"), [("Net", 2), ("Net(3)", 3), ("Net(depth=4)", 4), ("small", 1)]
)
def test_classes_arguments_and_factories(write, name, depth):
    write(STACK)
    assert len(load(f"model.py:{name}").blocks) == depth


@pytest.mark.parametrize("returned", ["[64, 4]", "[[], {'width': 64, 'heads': 4}]"])
def test_get_init_inputs(write, returned):
    write(f"def get_init_inputs(): return {returned}")
    assert load("model.py").heads == 4


def test_a_configuration_class_is_filled_in(write):
    write("""
        from dataclasses import dataclass

        @dataclass
        class NetConfig:
            heads: int = 8

        class Net(Attention):
            def __init__(self, config):
                super().__init__(heads=config.heads)
    """)
    assert (load("model.py").heads, load("model.py:Net(heads=4)").heads) == (8, 4)


def test_siblings_packages_and_module_names(write):
    write(name="zoo_of_models/parts.py")
    write(name="zoo_of_models/__init__.py", base="")
    write("from .parts import Attention\nclass Net(Attention): pass", "zoo_of_models/a.py", "")
    write(name="loose/loose_parts.py")
    write("import loose_parts\nclass Net(loose_parts.Attention): pass", "loose/b.py", "")
    path = list(sys.path)
    for text in "zoo_of_models/a.py", "zoo_of_models.a:Net", "loose/b.py":
        assert type(load(text)).__name__ == "Net"
    assert sys.path == path


def test_a_file_does_not_replace_a_library_of_its_name(write):
    write(name="json.py")
    assert load("json.py").heads == 2
    assert hasattr(sys.modules["json"], "dumps")


@pytest.mark.parametrize(
    ("source", "text", "message"),
    [
        ("", "modle.py", "no such file: modle.py; did you mean model.py"),
        ("", ".", "is a directory"),
        ("", "absent.module:Net", "no file or module named absent.module"),
        ("", "model.py:Atention", "did you mean Attention"),
        ("", "model.py:Attention(width=len('ab'))", "must be literals"),
        ("", "model.py:Attention(colour=1)", "cannot build Attention"),
        ("class B(Attention):\n def __init__(self, d): pass", "model.py", r"model.py:B\(d=...\)"),
        ("class A(Attention): pass\nclass B(Attention): pass", "model.py", "inspect model.py:B"),
        ("del Attention", "model.py", "found no nn.Module"),
    ],
)
def test_errors_name_the_fix(write, source, text, message):
    write(source)
    with pytest.raises(UsageError, match=message):
        load(text)
