"""Which tensors have an entry for each pair of a query and a key.

They are born where two long axes meet, in a product or a broadcast. From there the two axes are
followed through the graph in both directions, for as long as a tensor holds both.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.axes import Rule, einsum_of, fake_of, rule_of, shape_of, tensors_in
from attn_rewrite.graph.effects import Effects
from attn_rewrite.graph.match.softmax import softmax
from attn_rewrite.graph.nodes import name, reach
from attn_rewrite.graph.splice import free_symbols
from attn_rewrite.internals import symbolics
from attn_rewrite.shapes import products
from attn_rewrite.shapes.pairwise import IN_A_GRAPH, Kind, Pairing, has_grown

_OVER_FEATURES = products.LAYERS | {"layer_norm", "rms_norm", "embedding"}
Digits = tuple[float, float]  # the place values, within a dimension, that the axes lie between


class Span(NamedTuple):
    """Where the query and key axes lie in a tensor."""

    dims: dict[int, Digits]
    least: float  # the entries that they must span, for the tensor to hold both

    @property
    def holds_both(self) -> bool:
        return math.prod(high / low for low, high in self.dims.values()) >= self.least


class Pairs:
    """`known` are the products and softmaxes that are attention at any size."""

    def __init__(self, effects: Effects, known: Iterable[Node]) -> None:
        self.spans: dict[Node, Span] = {}
        self._rules: dict[Node, Rule | None] = {}
        self.seeds = [node for node in known if self._flood(node, _born(node))]
        self.found: list[Node] = []  # the seeds that only their shape gave away
        for node in effects.nodes:
            if node not in self.spans and _is_birth(node, effects):
                marked = self._flood(node, _born(node))
                if self._are_features(marked):
                    self.spans = {x: span for x, span in self.spans.items() if x not in marked}
                elif marked:
                    self.found.append(node)
        ahead = reach([*self.seeds, *self.found], lambda x: filter(self.__contains__, x.users))
        self.scores = set(ahead)  # as opposed to masks and biases

    def __contains__(self, node: object) -> bool:
        return node in self.spans

    def rule(self, node: Node) -> Rule | None:
        if node not in self._rules:
            self._rules[node] = rule_of(node)
        return self._rules[node]

    def behind(self, start: Iterable[Node]) -> list[Node]:
        """`start`, and the pairwise tensors that it is made from."""
        return reach(start, lambda x: filter(self.__contains__, x.all_input_nodes))

    def is_exit(self, node: Node) -> bool:
        """Whether `node` is a tensor that is left when scores are reduced again."""
        if node in self or not nodes.is_tensor(node):
            return False
        if name(node) == "getitem" and node.all_input_nodes[0] not in self:
            node = node.all_input_nodes[0]
        rule = self.rule(node)
        return not self.scores.isdisjoint(rule.operands if rule else node.all_input_nodes)

    def surviving_dim(self, node: Node) -> int | None:
        """The dimension of `node` that holds most of what is left of the two axes."""
        span = self.spans.get(node) or self._reaching(node)
        sizes = (
            {d: high / low for d, (low, high) in span.dims.items() if high > low} if span else {}
        )
        return max(sizes, key=sizes.__getitem__, default=None)

    def _reaching(self, node: Node) -> Span | None:
        spans = {x: self.spans.get(x) for x in tensors_in(node.all_input_nodes)}
        if not any(spans.values()):
            spans = {
                x: self._reaching(x) for x in spans if self.is_exit(x) or not nodes.is_tensor(x)
            }
        return dict(self._spread(node, spans)).get(node)

    def _flood(self, seed: Node, span: Span | None) -> set[Node]:
        """Marks what can be reached from `seed`, and returns what is new."""
        if span is None or not span.holds_both:
            return set()
        self.spans.setdefault(seed, span)
        marked = [seed]
        for current in marked:
            for node in (current, *current.users) if current.op == "call_function" else ():
                around = {x: self.spans.get(x) for x in (node, *node.all_input_nodes)}
                for other, found in self._spread(node, around):
                    if other not in self.spans and found.holds_both:
                        self.spans[other] = found
                        marked.append(other)
        return set(marked)

    def _spread(self, node: Node, spans: dict[Node, Span | None]) -> Iterator[tuple[Node, Span]]:
        """The spans of `node` and its operands that follow from those in `spans`."""
        known = {x: span for x, span in spans.items() if span}
        if (
            not known
            or fake_of(node) is None
            or not all(map(_entries, (node, *node.all_input_nodes)))
        ):
            return
        rule, least = self.rule(node), min(span.least for span in known.values())
        if rule is None or rule.kind == "reshape":
            for source, span in known.items():
                for x in (node, *(rule.operands if rule else tensors_in(node.all_input_nodes))):
                    if _entries(x) == _entries(source) and (rule or _sizes(x) == _sizes(source)):
                        yield x, _reshaped(span, _sizes(source), _sizes(x))
                    elif x is node and not rule and 2 * _entries(x) > _entries(source) > 0:
                        yield x, _spanning(_sizes(x), _longest(_sizes(x), range(len(_sizes(x))), 2))
            return
        tensors = [(node, range(len(_sizes(node)))), *zip(rule.operands, rule.labels, strict=True)]
        shares: dict[int, Digits] = {}  # by label: the low place, and the high one over the size
        for x, labels in tensors:
            for dim, (low, high) in known[x].dims.items() if x in known else ():
                if (label := labels[dim]) is not None:
                    shares.setdefault(label, (low, high / _sizes(x)[dim]))
        axes = {d: size for d, size in enumerate(_sizes(node)) if d in shares}
        for x, labels in tensors:
            at = {d: shares[label] for d, label in enumerate(labels) if label in shares}
            dims = {d: (low, max(low, share * _sizes(x)[d])) for d, (low, share) in at.items()}
            if dims and (lacks := [size for d, size in axes.items() if d not in labels]):
                # A lookup reads its table whole. One as long as an axis it lacks stands for that.
                whole = ((d, size) for d, size in enumerate(_sizes(x)) if labels[d] is None)
                dims |= {d: (1, size) for d, size in whole if size >= max(2, *lacks)}
            yield x, Span(dims, least)

    def is_normalised(self, node: Node) -> bool:
        """Whether `node` is a softmax along one of the two axes, and not along both at once."""
        found = softmax(node)
        return (
            found is not None
            and found.dim in self.spans[node].dims
            and _sizes(node)[found.dim] < self.spans[node].least
        )

    def _are_features(self, marked: set[Node]) -> bool:
        """Whether a layer's weights run along one of the axes, and no softmax says otherwise."""
        return any(map(self._spans_features, marked)) and not any(map(self.is_normalised, marked))

    def _spans_features(self, node: Node) -> bool:
        readers = (x for x in node.users if name(x) != "embedding")
        in_a_layer = any(name(x) in _OVER_FEATURES for x in (node, *readers))
        return in_a_layer and len(_sizes(node)) - 1 in self.spans[node].dims


def _sizes(node: Node) -> Sequence[int]:
    return nodes.example_sizes(getattr(fake_of(node), "shape", ()))


def _entries(node: Node) -> int:
    return math.prod(_sizes(node))


def _longest(sizes: Sequence[int], dims: Iterable[int], count: int) -> list[list[int]]:
    return [[d] for d in sorted(dims, key=lambda d: (sizes[d], d))[-count:]]


def _spanning(sizes: Sequence[int], sides: Sequence[Sequence[int]]) -> Span:
    lengths = [math.prod(sizes[d] for d in side) for side in sides]
    least = max(math.prod(lengths) / 8, 1.5 * max(lengths, default=1))
    return Span({d: (1, sizes[d]) for side in sides for d in side}, least)


def _reshaped(span: Span, old: Sequence[int], new: Sequence[int]) -> Span:
    dims: dict[int, Digits] = {}
    for source, (low, high) in span.dims.items():
        for dim, size in enumerate(new):
            scale = math.prod(old[source + 1 :]) / math.prod(new[dim + 1 :])
            start, stop = max(low * scale, 1), min(high * scale, size)
            if start < stop:
                before = dims.get(dim, (start, stop))
                dims[dim] = min(start, before[0]), max(stop, before[1])
    return Span(dims, span.least)


def _sides(node: Node) -> list[list[int]] | None:
    """The dimensions of a product or a broadcast that each of its two operands has alone."""
    if found := einsum_of(node):
        factors, result = found
        own = [{x for x in labels if isinstance(x, str)} for _, labels in factors]
        labelled = [{d for d, x in enumerate(result) if x in labels} for labels in own]
    elif (rule := rule_of(node)) and rule.kind == "map" and not (rule.whole or rule.combine):
        labelled = [{d for d in labels if d is not None} for labels in rule.labels]
    elif rule is None and _has_grown_from_two(node):  # an op that we do not know, as `tensordot`
        return [[len(_sizes(node)) - 2], [len(_sizes(node)) - 1]]
    else:
        return None
    if len(labelled) != 2:
        return None
    sides = [sorted(a - b) for a, b in (labelled, labelled[::-1])]
    if not found:  # of a broadcast, only the longest: the others are batch axes
        sides = [
            longest[0] if (longest := _longest(_sizes(node), side, 1)) else [] for side in sides
        ]
    if not all(sides):
        return None
    # In `q[h, i] · table[i, j]` both have the queries, and the heads only pass for them.
    sizes, (first, second) = _sizes(node), sorted(sides)
    shared = second[0] - 1
    is_square = shared > first[-1] and sizes[shared] == math.prod(sizes[d] for d in second)
    by_query = found and is_square and sizes[shared] > math.prod(sizes[d] for d in first)
    return [[shared], second] if by_query else sides


def _has_grown_from_two(node: Node) -> bool:
    operands = tensors_in([node.args, node.kwargs])
    is_binary = bool(name(node)) and len(operands) == 2 and len(_sizes(node)) >= 2
    return is_binary and has_grown(_entries(node), map(_entries, operands))


def _born(node: Node) -> Span | None:
    sizes = _sizes(node)
    if 0 in sizes or len(sizes) < 2:
        return None
    if (found := softmax(node)) is None:
        return _spanning(sizes, sides) if (sides := _sides(node)) else None
    keys = found.dim
    others = [d for d in range(len(sizes)) if d != keys]
    alike = [d for d in others if sizes[d] == sizes[keys]]
    return _spanning(sizes, [[keys], *_longest(sizes, alike or others[len(others) > 1 :], 1)])


def pairing_of(node: Node) -> Pairing | None:
    """The two axes that meet in `node`, on the example inputs. None if it brings none together."""
    if not (sides := _sides(node)):
        return None
    sizes, product = _sizes(node), einsum_of(node)
    rows, columns = (math.prod(sizes[d] for d in side) for side in sides)
    pairing = Pairing(Kind.BROADCAST, rows, columns, _entries(node))
    if product is None:
        ranks = [len(_sizes(x)) for x in tensors_in([node.args, node.kwargs])]
        return pairing._replace(ranks=(min(ranks), max(ranks)))
    (_, left), (_, right) = product[0]
    summed = math.prod(symbolics.example(size, nodes.value(node)) for size in _summed(node))
    return pairing._replace(kind=Kind.PRODUCT, summed=summed, ranks=(len(left), len(right)))


def _summed(node: Node) -> list[nodes.Size]:
    """The sizes that a product of two sums over. There are none for any other node."""
    if (product := einsum_of(node)) is None:
        return []
    ((left, labels), (_, others)), result = product
    own = zip(labels, shape_of(left), strict=True)
    return [size for label, size in own if label in others and label not in result]


def _is_birth(node: Node, effects: Effects) -> bool:
    """Whether two long runs of activations meet in `node`. Logits have weights on one side."""
    if not nodes.is_tensor(node) or not nodes.dtype(node).is_floating_point:
        return False
    if (pairing := pairing_of(node)) is None:
        return False
    if name(node) in _OVER_FEATURES and not pairing.is_surely_quadratic:
        return False
    product = einsum_of(node)  # whose bias may be anything
    meeting = [x for x, _ in product[0]] if product else tensors_in(node.all_input_nodes)
    if not effects.activations.issuperset(meeting):
        return False
    shape = shape_of(node)
    both_vary = all(free_symbols(shape[d] for d in side) for side in _sides(node) or ())
    if both_vary and nodes.RECORDED in node.meta:
        return True  # `fuse` has found these two lengths long
    if pairing.may_be_logits:
        return False  # a matrix of weights that was passed as an argument
    if both_vary and pairing.queries == pairing.keys:
        return True
    if both_vary and pairing.is_surely_quadratic:  # the graph will serve long inputs too
        has_fixed_width = not free_symbols(_summed(node))
        return has_fixed_width or IN_A_GRAPH._replace(length=2).admit(pairing)
    return IN_A_GRAPH.admit(pairing)
