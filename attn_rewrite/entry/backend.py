"""The torch.compile backend."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from attn_rewrite.entry import handover, recompiles
from attn_rewrite.entry.history import HISTORY
from attn_rewrite.graph import nodes
from attn_rewrite.graph.normalise import targets
from attn_rewrite.graph.replace.results import compiled_around_deferred
from attn_rewrite.internals import ambient, compilers, dynamo, trees
from attn_rewrite.kernels.dropout import let_inductor_fuse_dropout
from attn_rewrite.kernels.ops import ATTENTION
from attn_rewrite.options import Options
from attn_rewrite.report.report import Report
from attn_rewrite.rewriting import Rewriting, are_real

_CUT = ("graph-break", "weights-escape")  # how a site looks from one side of a split


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    return compile_graph(module, example_inputs, Options.parse(options, mode), HISTORY)


backend.reset = compilers.reset_cuda_graphs  # type: ignore[attr-defined]  # torch.compiler.reset()


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], options: Options, report: Report
) -> Callable[..., Any]:
    """Rewrite and compile one graph, and add its sites to `report`."""
    splitter = dynamo.ddp_splitter()
    rewriting = Rewriting(module, inputs, options, defers=not splitter)
    if splitter and any(site.code in _CUT for site in rewriting.report.sites):
        dynamo.recapture_unsplit(splitter)
    rewriting.try_on(inputs)
    rewriting.check_given_masks(inputs)
    if rewriting.candidates and dynamo.is_in_uncompiled_function():
        _report_recomputation(rewriting)
    rewriting.enforce()
    makers = {} if splitter else handover.makers_of_masks(module, inputs)
    compiled = _compile(rewriting, inputs)
    if rewriting.candidates:
        recompiles.watch_current_frame()
    if splitter:
        return _settled_on_first_call(rewriting, compiled, report)
    _record(rewriting, report)  # only now: compiling can make Dynamo start again
    return handover.noting_makers(compiled, makers) if makers else compiled


def _report_recomputation(rewriting: Rewriting) -> None:
    for candidate in rewriting.candidates:
        candidate.report.code = "outside-graph"
        candidate.report.reason = (
            "it runs in a custom function, as in a checkpoint, whose backward is not compiled;"
            " attn_rewrite.fuse reaches that too"
        )


def _record(rewriting: Rewriting, report: Report) -> None:
    report.sites += rewriting.report.sites
    rewriting.announce()


def _compile(rewriting: Rewriting, inputs: Sequence[Any]) -> Callable[..., Any]:
    options, module = rewriting.options, rewriting.result()
    if options.compiler == "aot_eager":
        compiler = partial(compilers.aot_eager, inputs=inputs)
    else:
        let_inductor_fuse_dropout()
        config = _inductor_config(rewriting, module) | dict(options.inductor)
        compiler = partial(compilers.inductor, inputs=inputs, config=config)
    compiled = compiled_around_deferred(module, compiler)
    frozen = any(isinstance(x, Tensor) and x.is_inference() for x in inputs)
    if not (frozen and rewriting.candidates and torch.is_grad_enabled()):
        return compiled
    # Backward reads a mask that eager's would not, and autograd cannot save an inference tensor.
    return lambda *args: compiled(*trees.tree_map_only(Tensor, ambient.saveable, args))


def _inductor_config(rewriting: Rewriting, module: GraphModule) -> dict[str, Any]:
    """The settings that Inductor needs for `module`, which is the result of `rewriting`."""
    config = {}
    is_declined = any(
        not x.rewritten and x.code != "stays-quadratic" for x in rewriting.report.sites
    )
    if is_declined and any(x.target is not ATTENTION for x in targets.softmaxes(module)):
        config["pattern_matcher"] = False  # its attention patterns miscompile some that we decline
    if rewriting.candidates and nodes.rounds_to_half(rewriting.traced.graph):
        config["emulate_precision_casts"] = True  # or it drops roundings on the way to a site
    return config


def _settled_on_first_call(
    rewriting: Rewriting, compiled: Callable[..., Any], report: Report
) -> Callable[..., Any]:
    """DDP compiles the pieces of a graph on fake tensors, so real ones come only with a call."""
    settled: Callable[..., Any] | None = None

    def call(*inputs: Any) -> Any:
        nonlocal settled
        if settled is None and are_real(inputs):
            count = len(rewriting.candidates)
            rewriting.try_on(inputs)
            _record(rewriting, report)
            settled = compiled if len(rewriting.candidates) == count else rewriting.result()
        return (settled or compiled)(*inputs)

    return call
