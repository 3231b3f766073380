"""Choosing what replaces each attention: a fused site, a region in blocks, or nothing.

A replacement is kept only if its scores are then gone from the graph.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from attn_rewrite.graph import nodes, obstacles
from attn_rewrite.graph.effects import Effects, storages
from attn_rewrite.graph.leftovers import leftovers, masks_for_pytorch
from attn_rewrite.graph.match.contraction import is_product
from attn_rewrite.graph.match.search import Matches, match
from attn_rewrite.graph.nodes import name, reach
from attn_rewrite.graph.regions.pairs import Pairs, pairing_of
from attn_rewrite.graph.regions.region import NEAR, region
from attn_rewrite.graph.site import NoKernelError, Refusal, RefusedError, Region, Replaced, Site
from attn_rewrite.graph.sizes import allocated, dominates, stored_for
from attn_rewrite.graph.sources import sources_of_size
from attn_rewrite.shapes.pairwise import NORMALISERS
from attn_rewrite.spec.expr import KEY_AXIS, QUERY_AXIS, Expr, walk

Veto = Callable[[Replaced], RefusedError | None]


@dataclass(frozen=True)
class Cover:
    sites: list[Replaced]  # in the graph's order
    refusals: list[Refusal]
    unmatched: dict[Node, RefusedError]  # by softmax: why no fused kernel serves it
    stored: dict[Node, list[Node]]  # by output: the pairwise tensors that are still made for it
    sources: dict[Node, Node]  # see `sources_of_size`
    pytorch_masks: dict[Node, Node]  # see `masks_for_pytorch`


def cover(graph: Graph, veto: Veto, defers: bool) -> Cover:
    """With `defers`, scores and weights that leave the graph are computed when they are read."""
    matches = match(graph)
    ways_out = _ways_out(graph) if defers else []
    chooser = _Chooser(graph, matches, veto)
    chooser.choose(ways_out)
    for alias in ways_out:
        if alias not in chooser.chosen:
            alias.replace_all_uses_with(alias.all_input_nodes[0])
            graph.erase_node(alias)
    effects = Effects(graph)
    sites = sorted(chooser.chosen.values(), key=lambda site: effects.order[site.output])
    stored = {site.output: stored_for(site, chooser.pairs.behind) for site in sites}
    live = effects.live({site.output: site.inputs for site in sites})
    explained = {x for held in stored.values() for x in held}
    refusals = list(chooser.refusals(live, explained))
    sources, pytorch_masks = sources_of_size(graph), masks_for_pytorch(graph)
    explained.update(chooser.chosen, (x for refusal in refusals for x in refusal.stored))
    reported = {sources[x] for x in (*explained, *pytorch_masks.values())}
    refusals += leftovers(live - explained, sources, reported)
    return Cover(sites, refusals, matches.suspects, stored, sources, pytorch_masks)


def pointless(sites: Iterable[Replaced], effects: Effects) -> dict[Node, RefusedError]:
    """By output, the replacements that would save nothing, given the others."""
    kept, errors = {site.output: site for site in sites}, dict[Node, RefusedError]()
    while True:
        live = effects.live({output: site.inputs for output, site in kept.items()})
        served = {x for site in kept.values() if not site.deferred for x in site.chain}
        found = {
            site.output: obstacles.escape(site, live, effects)
            for site in kept.values()
            if site.chain & live or (site.deferred and served.isdisjoint(site.chain))
        }
        if not found:
            return errors
        errors |= found
        kept = {output: site for output, site in kept.items() if output not in found}


def _ways_out(graph: Graph) -> list[Node]:
    """A node of its own for each result, so that the result alone can be replaced.

    Results that share memory must go on sharing it, and get none.
    """
    effects, output = Effects(graph), graph.output_node()
    results = [x for x in output.all_input_nodes if nodes.is_tensor(x) and len(nodes.shape(x)) > 1]
    aliases = []
    for x in results:
        shared = any(storages(x) & storages(other) for other in results if other is not x)
        if x.op == "call_function" and not (shared or effects.last_write(x, output)):
            with graph.inserting_after(x):
                aliases.append(graph.call_function(torch.ops.aten.alias.default, (x,)))
            aliases[-1].meta = nodes.inherited(x) | {"val": nodes.value(x)}
            output.replace_input_with(x, aliases[-1])
    return aliases


class _Chooser:
    def __init__(self, graph: Graph, matches: Matches, veto: Veto) -> None:
        self.graph, self.matches, self.veto = graph, matches, veto
        self.effects = Effects(graph)
        self.pairs = Pairs(self.effects, matches.seeds)
        self.chosen: dict[Node, Replaced] = {}
        self.errors: dict[Node, RefusedError] = {}  # by the result that was not replaced

    def choose(self, ways_out: list[Node]) -> None:
        for site in self.matches.sites:
            if not (_has_thresholds(site) or dominates(self._stored(site), site)):
                self._admit(site)
        fallbacks = {site.output: site for site in self.matches.sites}
        for alias in ways_out:
            if alias in self.pairs.scores:
                self._try([alias], deferred=True)
        covered: set[Node] = set()
        while pending := [x for x in self._open_exits() if x not in self.errors]:
            for node in reversed(pending):
                if node in covered and node not in self._live():
                    continue
                joined = self._joined(node, pending)
                found = (joined and self._try(joined)) or self._try([node])
                covered |= found.interior if found else set()
                if node in fallbacks and not self._is_better(found, fallbacks[node]):
                    self._admit(fallbacks[node])
        dropped = pointless(self.chosen.values(), Effects(self.graph))
        self.errors |= {x: why for x, why in dropped.items() if not self.chosen[x].deferred}
        self.chosen = {x: site for x, site in self.chosen.items() if x not in dropped}

    def refusals(self, live: set[Node], stored: set[Node]) -> Iterator[Refusal]:
        """One for each set of scores that the graph still makes, but for those `stored` for a site.

        It follows from what is alive, so scores that nothing tried to replace are reported too.
        """
        matches, pairs = self.matches, self.pairs
        failed = {x: set(pairs.behind([x])) for x in self.errors if x in live}  # causes come first
        softmaxes = [term.softmax for site in matches.sites for term in site.terms]
        explained = set(stored)
        for anchor in dict.fromkeys([*softmaxes, *matches.suspects, *pairs.found]):
            exits = [x for x in failed if anchor in failed[x] or anchor in matches.softmaxes_of(x)]
            why = self.errors[exits[0]] if exits else None
            unmatched = matches.suspects.get(anchor)
            if unmatched and not (why and isinstance(unmatched, NoKernelError)):
                why = unmatched
            if anchor not in live or anchor in self.chosen:
                continue
            held = pairs.behind([anchor, *exits])
            if why is None and anchor not in explained and self._is_quadratic(anchor):
                held = reach([anchor], lambda x: (y for y in x.users if y in pairs and y in live))
                why = obstacles.needed_whole(held, live)
            if why is not None:
                explained.update(held)
                yield Refusal(anchor, why.code, str(why), [x for x in held if x not in exits])

    def _is_quadratic(self, anchor: Node) -> bool:
        """Whether both axes of `anchor` are lengths, as its shape or a softmax over it shows."""
        pairing = pairing_of(anchor)
        ahead = reach([anchor], lambda x: filter(self.pairs.__contains__, x.users))
        readers = {y for x in ahead for y in x.users}.difference(ahead)
        meets_a_loss = any(name(x) in NORMALISERS for x in readers)
        if meets_a_loss or any(map(self.pairs.is_normalised, ahead)):
            return True
        if pairing is None or not pairing.is_surely_quadratic:
            return False
        return not pairing.may_be_result or any(x.op != "output" for x in readers)

    def _stored(self, site: Replaced) -> list[Node]:
        return stored_for(site, self.pairs.behind)

    def _is_better(self, found: Region | None, site: Site) -> bool:
        """A kernel is quicker than blocks, so those must do what it cannot, or store far less."""
        if found is None or found.output is not site.output or _has_thresholds(site):
            return found is not None
        return 2 * allocated(self._stored(found)) <= allocated(self._stored(site))

    def _live(self) -> set[Node]:
        return Effects(self.graph).live({x: site.inputs for x, site in self.chosen.items()})

    def _open_exits(self) -> list[Node]:
        live, matched = self._live(), {site.output for site in self.matches.sites}
        found = [x for x in self.effects.nodes if x in matched or self.pairs.is_exit(x)]
        return [x for x in found if x in live and x not in self.chosen and not _has_own_kernel(x)]

    def _joined(self, node: Node, exits: list[Node]) -> list[Node]:
        """The steps that join `node` to other exits, as in `p @ a + p @ b`, the last first."""

        def lone(x: Node) -> bool:
            rule = self.pairs.rule(x)
            return rule is not None and not (rule.whole or is_product(x) or x in self.pairs)

        def back(x: Node, depth: int) -> list[Node]:
            if len(x.users) != 1 or x in exits:
                return [x] * (len(x.users) == 1 and x not in self.chosen)
            parts = [
                y for arg in x.all_input_nodes if depth and lone(x) for y in back(arg, depth - 1)
            ]
            return parts and [x, *parts]

        for _ in range(NEAR // 2):
            if len(node.users) != 1 or not lone(node := next(iter(node.users))):
                break
            parts = [back(arg, NEAR // 2) for arg in node.all_input_nodes]
            if sum(map(bool, parts)) > 1 and node not in self.errors:
                return [node, *(x for part in parts for x in part)]
        return []

    def _try(self, ends: list[Node], deferred: bool = False) -> Region | None:
        try:
            found = region(ends, self.pairs, self.effects, deferred)
        except RefusedError as error:
            self.errors[ends[0]] = error
            return None
        return found if self._admit(found) else None

    def _admit(self, site: Site | Region) -> bool:
        if why := self.veto(site):
            self.errors[site.output] = why
        else:
            self.chosen[site.output] = site
            self.errors.pop(site.output, None)
        return why is None


def _has_thresholds(site: Site) -> bool:
    """Whether scores are compared with a number for each row, as with the k-th largest of them.

    A kernel rounds its products otherwise, and that very score could fall below itself.
    """
    return any(
        x.op in ("lt", "le", "eq", "ne")
        and x.depends_on_scores
        and any(y.op == "load" and y.axes & {QUERY_AXIS, KEY_AXIS} for y in walk(*_plain_side(x)))
        for term in site.terms
        for x in walk(term.spec.score, term.spec.weight)
    )


def _plain_side(comparison: Expr) -> list[Expr]:
    return [x for x in comparison.args if not x.depends_on_scores]


def _has_own_kernel(node: Node) -> bool:
    """Whether `node` is a loss or PyTorch's attention, which take scores and masks whole."""
    return "loss" in name(node) or name(node) == "scaled_dot_product_attention"
