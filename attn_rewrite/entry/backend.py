"""The torch.compile backend."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from attn_rewrite.internals import compilers, dynamo
from attn_rewrite.options import Options
from attn_rewrite.report.report import Report
from attn_rewrite.rewriting import Rewriting, are_real

_history = Report()
_CUT = ("graph-break", "weights-escape")  # how a site looks from one side of a split


def compiled_report() -> Report:
    """Every attention site that the backend has met in this process, in order."""
    return Report(list(_history.sites))


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    return compile_graph(module, example_inputs, Options.parse(options, mode), _history)


backend.reset = compilers.reset_cuda_graphs  # type: ignore[attr-defined]  # torch.compiler.reset()


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], options: Options, report: Report
) -> Callable[..., Any]:
    """Rewrite and compile one graph, and add its sites to `report`."""
    rewriting = Rewriting(module, inputs, options)
    splitter = dynamo.ddp_splitter()
    if splitter and any(site.code in _CUT for site in rewriting.report.sites):
        dynamo.recapture_unsplit(splitter)
    rewriting.try_on(inputs)
    rewriting.enforce()
    compiled = _compile(rewriting, inputs)
    if splitter:
        return _settled_on_first_call(rewriting, compiled, report)
    _record(rewriting, report)  # only now: compiling can make Dynamo start again
    return compiled


def _record(rewriting: Rewriting, report: Report) -> None:
    report.sites += rewriting.report.sites
    rewriting.announce()


def _compile(rewriting: Rewriting, inputs: Sequence[Any]) -> Callable[..., Any]:
    options = rewriting.options
    if options.compiler == "aot_eager":
        return compilers.aot_eager(rewriting.result(), inputs)
    config: dict[str, Any] = {}
    if not all(site.rewritten for site in rewriting.report.sites):
        # Inductor's own attention patterns miscompile some of what we decline.
        config = {"pattern_matcher": False}
    return compilers.inductor(rewriting.result(), inputs, config | dict(options.inductor))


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
