"""Finding attention: from each softmax forward to a product, then back from there to the scores."""

import math
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import Effects
from attn_rewrite.graph.index import FEATURE, Digits, whole
from attn_rewrite.graph.match.contraction import Contraction, Factor, contraction, is_product
from attn_rewrite.graph.match.frame import Frame, index_of
from attn_rewrite.graph.match.lower import (
    TRANSPARENT,
    LoweredSoftmax,
    Lowering,
    blocked,
    steps_under,
)
from attn_rewrite.graph.match.softmax import softmax
from attn_rewrite.graph.match.suspects import refusal_if_attention, scoring_products
from attn_rewrite.graph.nodes import OpaqueError, dtype, example_shape, name, reach
from attn_rewrite.graph.site import NoKernelError, RefusedError, Site, SoftmaxTerm
from attn_rewrite.internals import symbolics
from attn_rewrite.shapes.pairwise import holds_every_pair
from attn_rewrite.spec import expr
from attn_rewrite.spec.algebra import const, substitute, transform
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.expr import KEY, KEY_AXIS, QUERY, QUERY_AXIS, Expr, walk
from attn_rewrite.spec.linear import NotLinearError, linear_part
from attn_rewrite.spec.visibility import SCORE_LIMIT


@dataclass(frozen=True)
class Matches:
    sites: list[Site]
    suspects: dict[Node, RefusedError]  # softmaxes that are attention, with why they are no site

    def softmaxes_of(self, output: Node) -> list[Node]:
        return [x.softmax for site in self.sites if site.output is output for x in site.terms]

    @property
    def seeds(self) -> list[Node]:
        """The nodes that are known to hold scores or weights, products first."""
        softmaxes = [*(term.softmax for site in self.sites for term in site.terms), *self.suspects]
        products = [x for site in self.sites for x in sorted(site.chain) if is_product(x)]
        return [
            *products,
            *(x for node in self.suspects for x in scoring_products(node)),
            *softmaxes,
        ]


def match(graph: Graph) -> Matches:
    effects = Effects(graph)
    from_indices: set[Node] = set()
    for node in effects.nodes:
        computed = node.op == "call_function" and from_indices.issuperset(node.all_input_nodes)
        if computed or isinstance(nodes.value(node), torch.SymInt):
            from_indices.add(node)

    softmaxes = [
        node
        for node in effects.nodes
        if (found := softmax(node))
        and 0 not in nodes.shape(node)
        and nodes.shape(node)[found.dim] != 1
    ]
    sites: dict[Node, Site] = {}
    errors: dict[Node, RefusedError] = {}
    for start in softmaxes:
        weights = reach([start], lambda x: (u for u in x.users if name(u) in TRANSPARENT))
        for output in dict.fromkeys(u for x in weights for u in x.users if is_product(u)):
            try:
                if output not in sites:
                    sites[output] = _site(output, set(weights), effects, from_indices)
            except RefusedError as error:
                errors.setdefault(start, error)

    fused = {term.softmax for site in sites.values() for term in site.terms}
    others = (node for node in softmaxes if node not in fused)
    suspects = {x: why for x in others if (why := refusal_if_attention(x, errors.get(x)))}
    return Matches(list(sites.values()), suspects)


def _site(output: Node, weights: set[Node], effects: Effects, from_indices: set[Node]) -> Site:
    product = contraction(output)
    if product is None or name(output) == "baddbmm":
        reason = f"the weights go into {nodes.described(output)}, which is not a plain product"
        raise NoKernelError(reason)
    if output in effects.differentiated_twice:
        reason = "the graph differentiates its gradient, and the kernels have no second derivative"
        raise RefusedError("second-derivative", reason)
    w, v = product.left, product.right
    w, v = (w, v) if w.node in weights else (v, w)
    errors = []
    for query in _query_labels(w, v):
        try:
            return _site_along(query, output, product, w, v, effects, from_indices)
        except RefusedError as error:
            errors.append(error)
        except OpaqueError as why:
            errors.append(NoKernelError(f"the product with the values {why}"))
    raise errors[0]


def _query_labels(w: Factor, v: Factor) -> Iterator[Hashable]:
    """The weights' own dimensions, longest first. With none, every row is a batch entry."""
    lengths = dict(zip(w.labels, example_shape(w.node), strict=True))
    own = [x for x in w.labels[::-1] if x not in v.labels and not isinstance(x, tuple)]
    letters = [label for label in own if isinstance(label, str)]
    yield from sorted(letters or own, key=lambda label: -lengths[label])
    if all(lengths[label] == 1 for label in letters):
        yield None


def _site_along(
    query: Hashable,
    output: Node,
    product: Contraction,
    w: Factor,
    v: Factor,
    effects: Effects,
    from_indices: set[Node],
    shared: Collection[Hashable] = (),
) -> Site:
    """Along the `shared` labels only the values vary, so those join their width."""
    sizes = dict(zip(product.labels, nodes.shape(output), strict=True))
    feature = [label for label in v.labels if label not in w.labels][-1:]
    feature = [*shared, *feature]
    batch = [x for x in product.labels if x != query and x not in feature and sizes[x] != 1]
    key_sizes = [w.sizes[label] for label in product.summed]
    widths = [sizes[label] for label in feature]
    width = nodes.plain(math.prod(widths))
    batch_axes = [expr.axis(n) for n in range(-2 - max(len(batch), 1), -2)]
    frame = Frame(
        dict(zip(batch_axes, [sizes[label] for label in batch] or [1], strict=True)),
        sizes.get(query, 1),
        nodes.plain(math.prod(key_sizes)),
    )
    if frame.keys == 1 or 0 in sizes.values():
        raise NoKernelError("the product does not sum over the softmax's axis")
    lower = Lowering(frame, output, effects, from_indices)
    digits: dict[Hashable, Digits] = dict.fromkeys(product.labels, ())
    digits |= {
        label: whole(axis, sizes[label]) for label, axis in zip(batch, batch_axes, strict=False)
    }
    digits[query] = whole(QUERY, frame.queries)
    digits |= zip(feature, lower.positions.reshape([whole(FEATURE, width)], widths), strict=True)
    digits |= zip(
        product.summed, lower.positions.reshape([whole(KEY, frame.keys)], key_sizes), strict=True
    )

    weights = lower(w.node, index_of(w, digits))
    leaves = [leaf for leaf in walk(weights) if leaf.op == "weight"]
    if not leaves:
        raise lower.refusals[-1] if lower.refusals else blocked(lower.stack[0], "weights")
    try:
        shares = [linear_part(weights, leaf) for leaf in leaves]
    except NotLinearError:
        reason = "after softmax the weights are shifted, bent or detached, not just rescaled"
        raise lower.refusals[-1] if lower.refusals else NoKernelError(reason) from None
    terms = [
        _term(lower, lower.terms[x.number], s) for x, s in zip(leaves, shares, strict=True) if s
    ]
    used = {axis for term in terms for x in term.arranged for axis in x.axes}
    used |= {axis for term in terms for axis in term.spec.score.axes | term.spec.weight.axes}
    if unused := [x for x, axis in zip(batch, batch_axes, strict=False) if axis.number not in used]:
        return _site_along(query, output, product, w, v, effects, from_indices, unused)
    values = lower.arrange(v.node, index_of(v, digits), KEY, width, dtype(output))

    steps = steps_under(lower.stack[0])
    kernel_order = [*batch, *([] if query is None else [query]), *feature]
    kernel_order += [label for label in product.labels if label not in kernel_order]
    return Site(
        output,
        tuple(terms),
        values,
        split=tuple(sizes[label] for label in kernel_order),
        order=tuple(map(kernel_order.index, product.labels)),
        query_dim=None if query is None else product.labels.index(query),
        interior=frozenset([*product.inside, *(x for step in steps for x in step.inside)]),
        chain=frozenset(step.node for step in steps if step.expr.depends_on_scores),
        pairwise=frozenset(x for term in terms for x in _pairwise(term, output)),
    )


def _pairwise(term: SoftmaxTerm, output: Node) -> Iterator[Node]:
    """The operands with about an entry for each query and key, unlike a table of distances."""

    def example(size: nodes.Size) -> int:
        return symbolics.example(size, nodes.value(output))

    queries, keys = (example(x.merged[-2]) for x in (term.q, term.k))
    for load in walk(term.spec.score, term.spec.weight):
        if load.op == "load" and load.axes >= {QUERY_AXIS, KEY_AXIS}:
            node, shape = term.operands[load.number]
            along_keys = math.prod(
                n
                for n, at in zip(map(example, shape), load.args, strict=True)
                if KEY_AXIS in at.axes
            )
            entries = math.prod(map(example, shape))
            if 2 * along_keys > keys and holds_every_pair(entries, queries, keys):
                yield node


def _term(lower: Lowering, found: LoweredSoftmax, weight: Expr) -> SoftmaxTerm:
    """The spec of one softmax, with the operands and sizes that it uses numbered afresh."""
    used = walk(found.score, weight)
    numbers = {
        op: list(dict.fromkeys(e.number for e in used if e.op == op)) for op in ("load", "size")
    }

    def renumbered(part: Expr, args: list[Expr]) -> Expr | None:
        if part.op in numbers:
            return expr.node(part.op, part.dtype, *args, value=numbers[part.op].index(part.number))
        return expr.node(part.op, part.dtype) if part.op in ("score", "weight") else None

    def spec(replacements: dict[Expr, Expr]) -> Attention:
        roots = (transform(substitute(x, replacements), renumbered) for x in (found.score, weight))
        gain = 1 + sum(abs(weight) for weight, _, _ in found.product.summands)
        largest = gain * min(torch.finfo(dtype(found.product.node)).max, SCORE_LIMIT)
        return Attention(next(roots), next(roots), found.empty_rows_zero, largest_product=largest)

    return SoftmaxTerm(
        spec({}),
        spec({factor: const(1, factor.dtype) for factor in lower.dropouts}),
        found.product.q,
        found.product.k,
        found.sink,
        tuple(lower.operands[n] for n in numbers["load"]),
        tuple(lower.positions.sizes[n] for n in numbers["size"]),
        found.node,
        found.scores,
        found.dims,
        found.product.summands,
    )
