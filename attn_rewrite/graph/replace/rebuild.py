"""Building the rewritten graph. The normalised one is left as it is."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from attn_rewrite.deferred.results import defer
from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import Effects
from attn_rewrite.graph.replace.fusion import Fusion, Replacement, symbols_of
from attn_rewrite.graph.replace.layout import wanted_order
from attn_rewrite.graph.replace.nesting import restore_nesting
from attn_rewrite.graph.replace.protect import Protection
from attn_rewrite.graph.replace.sharing import share_block_maps
from attn_rewrite.graph.site import Region
from attn_rewrite.graph.splice import concrete, splice, symbol_nodes
from attn_rewrite.internals import dispatch, tracing
from attn_rewrite.kernels.keeping import snapshot, watch


def replace(
    module: GraphModule,
    replacements: Sequence[Replacement],
    mode: dispatch.FakeTensorMode,
    owns_inputs: bool = False,
) -> GraphModule:
    """With `owns_inputs`, the caller promises that nothing else will write the graph's inputs."""
    builder = _Builder(module, replacements, mode, owns_inputs)
    result = GraphModule(module, builder.build())
    share_block_maps(result.graph)
    restore_nesting(result)
    tracing.copy_sources(module, result)
    result.recompile()
    return result


class _Builder:
    def __init__(
        self,
        module: GraphModule,
        replacements: Sequence[Replacement],
        mode: dispatch.FakeTensorMode,
        owns_inputs: bool,
    ) -> None:
        self.old, self.graph, self.mode = module.graph, Graph(), mode
        self.replacements = {x.site.output: x for x in replacements}
        self.symbols, self.effects = symbol_nodes(self.old), Effects(self.old, owns_inputs)
        self.protection = Protection([x.site for x in replacements], self.effects)
        self.copies: dict[Node, Node] = {}
        self.snapshots: dict[Hashable, Node] = {}

    def build(self) -> Graph:
        inputs = {
            output: [*x.site.inputs, *(self.symbols[s] for s in symbols_of(x.site))]
            for output, x in self.replacements.items()
        }
        self.graph.set_codegen(tracing.codegen(self.old))
        deferred: dict[Node, Any] = {}
        for node in filter(self.effects.live(inputs).__contains__, self.old.nodes):
            if node.op == "output":  # last, so that a compiler can be given the rest
                self.copies |= {x: self.graph.call_function(defer, y) for x, y in deferred.items()}
            if (replacement := self.replacements.get(node)) is None:
                self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)
                tracing.copy_source(node, self.copies[node])
            elif isinstance(site := replacement.site, Region) and site.deferred:
                deferred[node] = self._kept_for_later(site)
            else:
                self.copies[node] = self._call(replacement)
        return self.graph

    def _call(self, replacement: Replacement) -> Node:
        site, symbols = replacement.site, symbols_of(replacement.site)
        copied, watched = self.protection.inputs(site)
        copies_result = isinstance(replacement, Fusion) and self.protection.copies_result(
            site.output
        )
        if isinstance(replacement, Fusion):
            order = wanted_order(site.output, self.effects)
            replacement = dataclasses.replace(replacement, order=order)

        def call(*args: Any) -> Any:
            values = dict(zip([*site.inputs, *symbols], args, strict=True))
            out = replacement(values, {symbol: values[symbol] for symbol in symbols})
            for x in watched:
                out = watch(out, values[x])
            return snapshot(out) if copies_result and not watched else out

        args = [
            self._snapshot(x, site.output) if x in copied else self.copies[x] for x in site.inputs
        ]
        args += [self.copies[self.symbols[symbol]] for symbol in symbols]
        return splice(self.graph, call, args, site.output, self.mode)

    def _kept_for_later(self, site: Region) -> tuple[Any, ...]:
        """The arguments of `defer`."""
        symbols = symbols_of(site)

        def sizes(*values: Any) -> list[Any]:
            return concrete(site.sizes, dict(zip(symbols, values, strict=True)))

        known = [self.copies[self.symbols[symbol]] for symbol in symbols]
        found = splice(self.graph, sizes, known, site.output, self.mode) if known else []
        inputs = [self._snapshot(x, site.output) for x in site.inputs]
        return site.program.literal, list(found), inputs

    def _snapshot(self, x: Node, reader: Node) -> Node:
        changes = self.effects.is_written(x) or nodes.CHECKPOINT in reader.meta
        key = self.protection.identity(x), nodes.modes(reader).grad, changes and reader
        if key not in self.snapshots:
            self.snapshots[key] = splice(self.graph, snapshot, [self.copies[x]], reader, self.mode)
        return self.snapshots[key]
