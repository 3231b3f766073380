import json
import textwrap
from dataclasses import dataclass

import pytest

from attn_rewrite.cli import main

ATTENTION = """
import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self, width=32, heads=2):
        super().__init__()
        self.heads = heads
        self.project = nn.Linear(width, 3 * width)

    def forward(self, x, mask=None):
        q, k, v = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / 4
        if mask is not None:
            scores = scores.masked_fill(mask.unsqueeze(1).unsqueeze(1), -1e9)
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
"""


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in a fresh working directory, by default after an `Attention` class."""
    monkeypatch.chdir(tmp_path)

    def write(source="", name="model.py", base=ATTENTION):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(base + textwrap.dedent(source))

    return write


@pytest.fixture
def cli(capfd):
    def cli(*arguments):
        try:
            code = main(["inspect", "--device", "cpu", *arguments])
        except SystemExit as stop:
            code = stop.code
        return Result(code, *capfd.readouterr())

    return cli
