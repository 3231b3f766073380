"""`attn-rewrite inspect`, from parsed arguments to an exit code."""

import json
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import attn_rewrite
from attn_rewrite.cli import hub, target
from attn_rewrite.cli.arguments import InputSpec
from attn_rewrite.cli.console import Exit, UsageError, brief, complain, progress, stdout_kept_clean
from attn_rewrite.cli.inference import NoInputError, infer, takes_shapes
from attn_rewrite.cli.inputs import Inputs, build
from attn_rewrite.cli.stub import stub
from attn_rewrite.cli.target import Loaded
from attn_rewrite.inspection.inspector import Inspector
from attn_rewrite.inspection.lazy import has_lazy_weights
from attn_rewrite.inspection.workload import InspectionError
from attn_rewrite.internals import trees
from attn_rewrite.report.report import Report
from attn_rewrite.report.text import printable
from attn_rewrite.report.units import format_shape

PLOT_LENGTHS = (512, 1024, 2048, 4096, 8192)
PLOT_FORMATS = (".png", ".svg", ".pdf", ".jpg")
_PASSED_ON = (
    "kernel",
    "compiler",
    "approximate",
    "logsparse_window",
    "logsparse_modules",
    "exclude",
)
_LIBRARIES = tuple(
    f"{Path(file).parent}{os.sep}" for file in (attn_rewrite.__file__, torch.__file__)
)


def run(arguments: Namespace) -> Exit:
    try:
        _check_plot(arguments.plot)
        with stdout_kept_clean(), progress() as show, target.importing():
            report = _inspect(arguments, show)
    except (UsageError, InspectionError) as error:
        complain(str(error), getattr(error, "stub", ""))
        return Exit.USAGE
    except (Exception, SystemExit) as error:
        _show_traceback(error)
        return Exit.MODEL_FAILED

    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    if arguments.plot:
        try:
            report.plot().savefig(arguments.plot)
        except ValueError as error:
            complain(str(error))
            return Exit.USAGE
        except OSError as error:
            complain(f"cannot write {arguments.plot}: {error.strerror}")
            return Exit.USAGE
    if any(site.verified is False for site in report.sites):
        return Exit.MISMATCH
    if arguments.strict and any(site.fails_strict for site in report.sites):
        return Exit.UNFUSED
    return Exit.OK


def _check_plot(path: Path | None) -> None:
    if path is None:
        return
    if not find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install 'attn-rewrite[plot]'")
    if path.suffix.lower() not in PLOT_FORMATS:
        raise UsageError(f"--plot needs a name that ends in one of {', '.join(PLOT_FORMATS)}")
    if not path.parent.is_dir():
        raise UsageError(f"--plot: there is no directory {path.parent}")


def _inspector(arguments: Namespace, show: Callable[[str], None]) -> Inspector:
    options = {name: x for name in _PASSED_ON if (x := getattr(arguments, name)) is not None}
    if not arguments.approximate and any(name.startswith("logsparse") for name in options):
        raise UsageError("--logsparse-window and --logsparse-modules need --approximate logsparse")
    try:
        return Inspector(
            train=arguments.train,
            device=arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"),
            lengths=arguments.lengths or (PLOT_LENGTHS if arguments.plot else ()),
            budget=arguments.budget,
            measure=not arguments.predict,
            progress=show,
            **options,
        )
    except ValueError as error:
        raise UsageError(str(error)) from None


def _inspect(arguments: Namespace, show: Callable[[str], None]) -> Report:
    inspector = _inspector(arguments, show)
    show(f"loading {arguments.target}")
    torch.manual_seed(0)
    loaded = (hub if arguments.target.startswith(hub.PREFIX) else target).load(arguments.target)
    floats = _cast(loaded.model, arguments.dtype)
    show("making the inputs")
    arguments.input = _with_marked_length(arguments.input, arguments.lengths)
    args, kwargs = _inputs(loaded, arguments.input, floats, casts=bool(arguments.dtype))
    try:
        report = inspector.inspect(loaded.model, *args, **kwargs)
    except Exception as error:
        if arguments.input and not isinstance(error, InspectionError):
            _blame_input(loaded.model, arguments.input, floats, error)
        raise
    report.notes[:0] = loaded.notes
    return report


def _with_marked_length(specs: Sequence[InputSpec], lengths: Sequence[int]) -> list[InputSpec]:
    """N is the first of --lengths. Without those, it is 224 for the sides of an image."""
    first = next((spec.marked for spec in specs if spec.marked), ())
    n = lengths[0] if lengths else 1024 if len(first) < 2 else 224
    return [
        replace(
            x, shape=x.shape and tuple(n if d in x.marked else m for d, m in enumerate(x.shape))
        )
        for x in specs
    ]


def _cast(model: Any, name: str | None) -> torch.dtype:
    """Apply --dtype, and return the dtype that the model then computes in."""
    if not isinstance(model, nn.Module):
        return getattr(torch, name or "float32")
    if name:
        model.to(getattr(torch, name))
    weights = (x.dtype for x in model.parameters() if x.is_floating_point())
    return next(weights, getattr(torch, name or "float32"))


def _inputs(loaded: Loaded, specs: Sequence[InputSpec], floats: torch.dtype, casts: bool) -> Inputs:
    if specs:
        return build(loaded.model, specs, floats)
    if loaded.get_inputs:
        loaded.notes.append("The input is from the file's get_inputs(). --input overrides it.")
        return trees.tree_map_only(
            Tensor,
            lambda x: x.to(floats) if casts and x.is_floating_point() else x,
            target.call_arguments(loaded.get_inputs()),
        )
    try:
        if has_lazy_weights(loaded.model):
            raise NoInputError
        guess = infer(loaded.model, floats)
    except NoInputError as failure:
        cause = failure.__cause__
        if cause and not _could_be_the_input(cause):
            raise cause from None
        why = f" (a guess ended in {brief(cause)})" if cause else ""
        raise UsageError(
            f"cannot infer the model's input{why};"
            " give its shape, as in --input 2x512x256, or add this to its file and fill it in",
            stub(loaded.model, builds=False),
        ) from None
    loaded.notes.append(f"The input is inferred from {guess.source}. --input overrides it.")
    return build(loaded.model, guess.specs, floats)


def _could_be_the_input(error: BaseException) -> bool:
    return isinstance(error, RuntimeError | ValueError | LookupError | AssertionError | TypeError)


def _blame_input(
    model: Any, specs: Sequence[InputSpec], floats: torch.dtype, error: Exception
) -> None:
    """Raise a usage error if the model failed on `specs` and runs on some other input."""
    if (
        has_lazy_weights(model)
        or not _could_be_the_input(error)
        or takes_shapes(model, specs, floats)
    ):
        return
    try:
        guess = infer(model, floats)
    except NoInputError:
        return
    frames = _users_frames(error)
    where = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    given, working = (
        " ".join(f"--input {format_shape(x.shape)}" for x in listed if x.shape)
        for listed in (specs, guess.specs)
    )
    raise UsageError(
        f"the model rejects {given}{where} ({brief(error)}); it does take {working}"
    ) from None


def _users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    return [x for x in frames if not x.filename.startswith((*_LIBRARIES, "<"))]


def _show_traceback(error: BaseException) -> None:
    """The user's own frames, or all of them if the error is not from the user's code."""
    described = traceback.TracebackException.from_exception(error)
    if (frames := _users_frames(error)) or isinstance(error, SyntaxError):
        described.stack = traceback.StackSummary.from_list(frames)
    for line in "".join(described.format(chain=bool(error.__cause__))).split("\n")[:-1]:
        print(printable(line), file=sys.stderr)
    if not torch.cuda.is_available() and any(word in str(error) for word in ("CUDA", "NVIDIA")):
        complain(
            "the file uses a GPU that this machine lacks; move that code under"
            ' `if __name__ == "__main__":`, and pass --device cuda to predict for one'
        )
