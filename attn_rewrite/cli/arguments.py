"""The command line's grammar. Nothing here imports torch."""

import argparse
import ast
import re
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from attn_rewrite.cli.console import Exit, complain
from attn_rewrite.report.units import parse_bytes, parse_count, parse_counts

FLOATS = ("float32", "float16", "bfloat16", "float64")
DTYPES = (*FLOATS, "bool", "int64", "int32", "uint8")
_ALIASES = {
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("long", "int", "i64"), "int64"),
    "bf16": "bfloat16",
}

_TIMES = "[xX*\u00d7]"

_DESCRIPTION = """\
Find the attention in a model, rewrite and verify it, and report the memory saved.

The model's file is executed, as an import would execute it: inspect only code that you trust.
Its `if __name__ == "__main__":` block does not run.
"""
_EPILOG = """\
targets:
  model.py                       the evident model in a file
  model.py:Net                   a class, a function, or an instance
  "model.py:Net(d_model=256)"    with constructor arguments, literals only
  package.module:name            from an importable module
  hf:openai-community/gpt2       from the Hugging Face hub (needs attn-rewrite[hf])

examples:
  attn-rewrite inspect model.py
  attn-rewrite inspect model.py --input 8x2048x512 --input mask=8x1x1x2048:bool --train
  attn-rewrite inspect model.py --device cuda --budget 24GB --lengths 512,2048,8192

exit status:
  0 fine, 1 the model raised an error, 2 wrong usage, 3 a rewrite did not match the original,
  4 attention stayed quadratic under --strict
"""


@dataclass(frozen=True)
class InputSpec:
    """One --input: a tensor's shape, or else a literal value."""

    name: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    value: Any = None
    marked: tuple[int, ...] = ()  # the axes written as N, whose size in `shape` is a default


def input_spec(text: str) -> InputSpec:
    named = re.fullmatch(r"\s*([A-Za-z_]\w*)\s*=(.*)", text)
    name, rest = (named[1], named[2].strip()) if named else (None, text.strip())
    is_float = re.fullmatch(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)", rest)
    if rest in ("True", "False", "None") or is_float:
        return InputSpec(name, value=ast.literal_eval(rest))
    if name and re.fullmatch(r"0|-?[1-9]\d*", rest):
        return InputSpec(name, value=int(rest))
    sizes, _, dtype = rest.partition(":")
    sizes = sizes.strip().strip("[]()").strip().removesuffix(",")
    if re.search(_TIMES, sizes):  # a comma can then only group thousands
        sizes = re.sub(r",(?=\d{3}(?!\d))", "", sizes)
    words = re.split(rf"\s*(?:{_TIMES}|,)\s*", sizes)
    marked = tuple(n for n, word in enumerate(words) if word in ("N", "n"))
    shape = [1024 if n in marked else parse_count(word) or 0 for n, word in enumerate(words)]
    if not all(shape):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a shape; write positive sizes, as in 8x512x512 or mask=8x512:bool"
        )
    return InputSpec(name, tuple(shape), _dtype(dtype, DTYPES) if dtype else None, None, marked)


def _dtype(text: str, choices: tuple[str, ...] = FLOATS) -> str:
    name = text.strip().lower().removeprefix("torch.")
    if (name := _ALIASES.get(name, name)) not in choices:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
    return name


def _lengths(text: str) -> list[int]:
    lengths = [n or 0 for n in parse_counts(text)]
    if not all(lengths):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of lengths such as 512,2048,8192")
    return lengths


def _size(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    return text


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"{message} (see {self.prog} --help)")
        sys.exit(Exit.USAGE)


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="attn-rewrite", description=_DESCRIPTION.partition("\n")[0])
    top.add_argument("--version", action="version", version=version("attn-rewrite"))
    command = top.add_subparsers(required=True, dest="command").add_parser(
        "inspect",
        help="report on a model's attention and memory; executes the model's file",
        usage="%(prog)s TARGET [options]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_argument("target", metavar="TARGET", help="the model: see below")

    add = command.add_argument_group("the call").add_argument
    add(
        "--input",
        action="append",
        default=[],
        type=input_spec,
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="an input, such as 8x512x512 or mask=8x512:bool; repeat it for each, and"
        " write N for the axes that --lengths scales (default: the file's"
        " get_inputs(), or inferred from the first layer)",
    )
    add("--dtype", type=_dtype, help="cast the model and its inputs, as in bfloat16")
    add(
        "--device",
        type=_device,
        help="cpu or cuda (default: cuda if present); an absent GPU is predicted for",
    )
    add("--train", action="store_true", help="forward and backward, in training mode")

    add = command.add_argument_group("memory planning").add_argument
    add(
        "--lengths", type=_lengths, default=[], metavar="N,N,...", help="peaks at these lengths too"
    )
    add("--budget", type=_size, metavar="SIZE", help="find the longest input that fits, as in 24GB")
    add("--plot", type=Path, metavar="FILE", help="draw both curves (needs attn-rewrite[plot])")
    add(
        "--predict", action="store_true", help="predict every peak, even where it could be measured"
    )

    add = command.add_argument_group("the rewrite").add_argument
    add("--kernel", choices=("auto", "triton", "cpu", "sdpa", "tiled"), help="default: auto")
    add(
        "--compiler",
        choices=("inductor", "aot_eager"),
        help="measure the rewritten model compiled (default: its graph runs op by op)",
    )
    add("--exclude", action="append", metavar="PATTERN", help="leave these modules alone")
    add("--approximate", choices=("logsparse",), help="restrict self-attention; changes results")
    add("--logsparse-window", type=int, metavar="N", help="nearby tokens that stay visible")
    add(
        "--logsparse-modules",
        action="append",
        metavar="PATTERN",
        help="approximate only these modules, as in 'layers.[0-3]'; may be repeated",
    )

    add = command.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print the report as JSON, and nothing else")
    add("--strict", action="store_true", help="exit with status 4 if attention stays quadratic")
    return top
