"""Compiling a model in private, with the sites that were met on the way."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from attn_rewrite.entry.backend import compile_graph
from attn_rewrite.inspection.workload import InspectionError, invoke
from attn_rewrite.internals import dynamo, operators
from attn_rewrite.kernels.registry import KernelUnavailableError
from attn_rewrite.options import Options
from attn_rewrite.report.report import Report
from attn_rewrite.rewriting import Rewriting, UnfusedWarning

Backend = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


@contextlib.contextmanager
def compiled(backend: Backend) -> Iterator[Callable[..., Any]]:
    """`invoke`, compiled. Dynamo forgets it afterwards."""
    with dynamo.private_dynamo(), warnings.catch_warnings(), silenced(dynamo.ITEM_LOG):
        warnings.simplefilter("ignore", UnfusedWarning)  # the report says as much
        warnings.filterwarnings("ignore", module=r"torch\._dynamo")  # and of graph breaks
        try:
            yield torch.compile(invoke, backend=backend, dynamic=False)
        except Exception as error:
            if isinstance(cause := dynamo.backend_error(error), KernelUnavailableError):
                raise InspectionError(str(cause)) from None
            raise


@contextlib.contextmanager
def silenced(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


class Capture:
    """A backend that keeps a report. Unless it `compiles`, graphs run op by op."""

    def __init__(self, options: Options, compiles: bool = False) -> None:
        self.options, self.compiles = options, compiles
        self.report = Report()
        self.graphs = 0

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.graphs += 1
        _hide_our_frames(module)
        if self.compiles:
            return compile_graph(module, inputs, self.options, self.report)
        rewriting = Rewriting(module, inputs, self.options)
        rewriting.try_on(inputs)
        self.report.sites += rewriting.report.sites
        return _recomputing(rewriting.result())


def _hide_our_frames(module: GraphModule) -> None:
    """A model that is all torch.nn has no line of the user's, and ours must not pass for one."""
    for node in module.graph.nodes:
        if trace := node.meta.get("stack_trace"):
            node.meta["stack_trace"] = trace.replace(f'File "{invoke.__code__.co_filename}"', "")


def _recomputing(module: GraphModule) -> GraphModule:
    """A checkpoint in a graph is only a hint to the compiler, so make it a real one."""
    for node in module.graph.find_nodes(op="call_function", target=operators.checkpoint_op()):
        node.target, node.kwargs = _checkpointed, {}
        module.recompile()
    return module


def _checkpointed(body: GraphModule, *args: Any) -> Any:
    return checkpoint(body, *args, use_reentrant=False)
