"""From a node and an index to the expression for that element.

Any tensor can be loaded as it is, so a node that no rule covers simply becomes an operand. The
rules exist to reach the product of queries and keys, and to keep [query, key] tensors unstored.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Node

from attn_rewrite.graph import nodes, views
from attn_rewrite.graph.effects import Effects
from attn_rewrite.graph.index import FEATURE, Digits, Index, Positions, axes, broadcast, whole
from attn_rewrite.graph.match import elements
from attn_rewrite.graph.match.contraction import contraction, is_product
from attn_rewrite.graph.match.frame import Frame, index_of, widens
from attn_rewrite.graph.match.lowerer import Lowerer
from attn_rewrite.graph.match.moves import through
from attn_rewrite.graph.match.softmax import Softmax, softmax
from attn_rewrite.graph.nodes import OpaqueError, arguments, dtype, name, shape
from attn_rewrite.graph.site import Arrangement, NoKernelError, RefusedError, Shape
from attn_rewrite.spec import expr
from attn_rewrite.spec.algebra import call, cast
from attn_rewrite.spec.expr import KEY, KEY_AXIS, QUERY, QUERY_AXIS, Expr, widened
from attn_rewrite.spec.linear import as_one_product

TRANSPARENT = views.VIEWS | views.PARTS | elements.OPS
MAX_DEPTH = 120  # nodes in one chain; keeps the walk linear, and inside Python's stack
# float32's exp overflows above the first, and is zero below the second
EXP_RANGE = {torch.float32: (88.7228, -103.972), torch.float64: (709.782, -745.133)}


@dataclass
class Step:
    """One node, lowered at one index."""

    node: Node
    expr: Expr
    parts: "list[Step]" = field(default_factory=list)
    inside: list[Node] = field(default_factory=list)  # the nodes that `expr` stands for
    blocked: str = ""  # why the node was loaded although it depends on both query and key


@dataclass(frozen=True)
class Product:
    node: Node
    q: Arrangement
    k: Arrangement
    summands: tuple[tuple[float, Arrangement, Arrangement], ...] = ()


@dataclass(frozen=True)
class LoweredSoftmax:
    node: Node
    scores: Node
    dims: tuple[int | None, int]
    score: Expr
    product: Product
    sink: Arrangement | None
    empty_rows_zero: bool


class Lowering(Lowerer):
    """Lowers the weights of one site. Softmax n appears in the result as `weight[n]`."""

    def __init__(self, frame: Frame, output: Node, effects: Effects, from_indices: set[Node]):
        self.frame, self.output, self.effects = frame, output, effects
        self.from_indices = from_indices  # the nodes that no input tensor feeds
        self.differentiates = nodes.modes(output).grad
        self.positions = Positions()
        self.operands: list[tuple[Node, Shape]] = []
        self.dropouts: list[Expr] = []
        self.terms: list[LoweredSoftmax] = []
        self.refusals: list[RefusedError] = []
        self.stack = [Step(output, expr.TRUE)]
        self._products: list[Product] | None = None  # a list while lowering a softmax's input
        self._only: Node | None = None
        self.rounds_every_step = False
        self._steps: dict[tuple[Node, Index], Step] = {}

    def __call__(self, node: Node, index: Index) -> Expr:
        if (step := self._steps.get((node, index))) is None:
            step = self._steps[node, index] = self._step(node, index)
        self.stack[-1].parts.append(step)
        return step.expr

    def operand(self, node: Node, index: Index) -> Expr:
        return self(node, broadcast(index, shape(node)))

    def rounded(self, x: Expr, as_type: torch.dtype) -> Expr:
        return cast(x, as_type) if self.rounds_every_step and "weight" not in x.ops else x

    def load(self, node: Node, index: Index) -> Expr:
        self._require_intact(node)
        digits = [digit for dimension in index for digit in dimension]
        operand = node, tuple(digit.size for digit in digits)
        if operand not in self.operands:
            self.operands.append(operand)
        positions = map(self.positions.digit, digits)
        return expr.load(self.operands.index(operand), dtype(node), *positions)

    def arrange(
        self, node: Node, index: Index, rows: Expr, width: nodes.Size, as_type: torch.dtype
    ) -> Arrangement:
        def may_skip(view: Node) -> bool:
            return not (self._stops_gradient(view) or self.effects.is_observed(view))

        arrangement, skipped = self.frame.arrange(node, index, rows, width, as_type, may_skip)
        self._require_intact(arrangement.node)
        self.stack[-1].inside += skipped
        return arrangement

    def _step(self, node: Node, index: Index) -> Step:
        pairwise = axes(index) >= {QUERY_AXIS, KEY_AXIS}
        decoding = self.frame.queries == 1 and KEY_AXIS in axes(index)
        if not (pairwise or decoding or node in self.from_indices):
            return Step(node, self.load(node, index))
        step = Step(node, expr.TRUE, inside=[node])
        self.stack.append(step)
        try:
            step.expr = self._by_rule(node, index)
        except OpaqueError as why:
            return Step(node, self.load(node, index), blocked=str(why))
        except RefusedError as refusal:
            self.refusals.append(refusal)
            return Step(node, self.load(node, index))
        finally:
            self.stack.pop()
        observed = self.effects.is_observed(node) and not step.expr.depends_on_scores
        if observed or not _worth_computing(step, pairwise):
            return Step(node, self.load(node, index))
        return step

    def _by_rule(self, node: Node, index: Index) -> Expr:
        op = name(node)
        if len(self.stack) > MAX_DEPTH:
            raise OpaqueError("ends a very long chain")
        if found := softmax(node):
            result = self._softmax(node, found, index)
        elif is_product(node):
            result = self._product(node, index)
        elif op in views.VIEWS or op in views.PARTS:
            result = self(*through(node, index, self.positions))
        else:
            result = elements.element(self, node, index)
        if self._stops_gradient(node):
            if nodes.changes_in_place(node):
                raise OpaqueError("changes a tensor behind autograd's back")
            result = call("detach", result)
        return result

    def _stops_gradient(self, node: Node) -> bool:
        return self.differentiates and not nodes.modes(node).grad

    def _require_intact(self, node: Node) -> None:
        if dtype(node).is_complex or not nodes.is_plain(node):
            raise RefusedError("unsupported-tensor", "an input is complex or a tensor subclass")
        if self.effects.last_write(node, self.output):
            reason = "an input is changed in place between the two products"
            raise RefusedError("input-overwritten", reason)

    def _softmax(self, node: Node, found: Softmax, index: Index) -> Expr:
        if self._products is not None:
            raise OpaqueError("is another softmax")
        if axes([index[found.dim]]) != {KEY_AXIS}:
            axis = "query" if QUERY_AXIS in axes([index[found.dim]]) else "batch"
            reason = f"softmax runs over the {axis} axis, so a query's weights do not sum to 1"
            raise NoKernelError(reason)
        scores, sink = found.scores, None
        if not all(map(self.frame.holds, index[found.dim])):
            scores, sink = self._sink(found, index)
            index = (*index[: found.dim], whole(KEY, self.frame.keys), *index[found.dim + 1 :])
        if KEY_AXIS in axes(index[: found.dim] + index[found.dim + 1 :]):
            raise NoKernelError("softmax runs over only part of the keys")
        if not nodes.same(math.prod(digit.size for digit in index[found.dim]), self.frame.keys):
            raise NoKernelError("the weights are repeated along the keys")

        score, product = self._scores(scores, index)
        if dtype(node).itemsize < dtype(scores).itemsize:
            score = cast(score, dtype(node))  # softmax(dtype=...) converts first
        score = cast(score, widened(torch.promote_types(dtype(node), product.q.dtype)))
        if found.unshifted:
            if dtype(scores) == torch.float16:
                raise NoKernelError("exp without a maximum overflows in float16")
            high, low = EXP_RANGE[widened(dtype(scores))]
            score = call("where", call("lt", score, low), -math.inf, score)
            score = call("where", call("lt", high, score), math.inf, score)
        rows = whole(QUERY, self.frame.queries)
        dims = index.index(rows) if rows and rows in index else None, found.dim
        self.terms.append(
            LoweredSoftmax(node, found.scores, dims, score, product, sink, found.empty_rows_zero)
        )
        weight = expr.node("weight", score.dtype, value=len(self.terms) - 1)
        return cast(weight, widened(dtype(node)))

    def _scores(self, scores: Node, index: Index) -> tuple[Expr, Product]:
        """The score expression and its product, lowered again where the first try shows a need."""
        outer_steps, parts = self._steps, self.stack[-1].parts
        self._only = None
        try:
            while True:
                self._steps, self._products = {}, []
                score = self(scores, index)
                used = [self._products[e.number] for e in expr.walk(score) if e.op == "score"]
                if len(used) > 1 and (joined := self._joined(score)):
                    score, used = joined[0], [joined[1]]
                if len(used) > 1 and not self._only:  # fuse the largest, and load the others
                    self._only = max(
                        used, key=lambda p: math.prod(nodes.example_shape(p.node))
                    ).node
                elif _has_kink(score) and not self.rounds_every_step:
                    self.rounds_every_step = True
                else:
                    break
                parts.pop()
        finally:
            self._steps, self._products, self.rounds_every_step = outer_steps, None, False
        if len(used) != 1:
            raise self.refusals[-1] if self.refusals else blocked(parts[-1], "scores")
        return score, used[0]

    def _joined(self, score: Expr) -> tuple[Expr, Product] | None:
        """a (q . k) + b (r . s) = a ([q, r b / a] . [k, s])"""
        if self._products is None or (found := as_one_product(score)) is None:
            return None
        (_, first), *rest = ((w, self._products[leaf.number]) for leaf, w in found[1].items())
        if any(x.q.dtype != first.q.dtype for _, x in rest):
            return None
        return found[0], replace(first, summands=tuple((w, x.q, x.k) for w, x in rest))

    def _product(self, node: Node, index: Index) -> Expr:
        product = contraction(node)
        if product is None or self._products is None or self._only not in (None, node):
            raise OpaqueError("is a further product")
        widths = [product.left.sizes[label] for label in product.summed]
        width = nodes.plain(math.prod(widths))
        features = self.positions.reshape([whole(FEATURE, width)], widths)
        digits: dict[Hashable, Digits] = dict(zip(product.labels, index, strict=True))
        digits |= zip(product.summed, features, strict=True)
        q, k = ((x.node, index_of(x, digits)) for x in (product.left, product.right))
        q, k = (k, q) if KEY_AXIS in axes(q[1]) else (q, k)
        if not dtype(node).is_floating_point:
            raise OpaqueError("is not a product of floats")
        if self.frame.queries != 1 and QUERY_AXIS not in axes(q[1]):
            raise OpaqueError("has no factor for the queries")
        # Products of half-precision numbers are exact in float32, so widening them first is idle.
        narrow = dtype(self.output)
        as_type = narrow if all(_widened_from(x) == narrow for x, _ in (q, k)) else dtype(node)
        laid_out = self.arrange(*q, QUERY, width, as_type), self.arrange(*k, KEY, width, as_type)
        self._products.append(Product(node, *laid_out))
        self.stack[-1].inside += product.inside
        score = expr.node("score", widened(dtype(node)), value=len(self._products) - 1)
        if name(node) != "baddbmm":
            return self.rounded(score, dtype(node))
        args = arguments(node)
        score = call("mul", score, elements.scalar(self, args["alpha"], score.dtype))
        beta = elements.scalar(self, args["beta"], score.dtype)
        if beta.constant == 0:
            return self.rounded(
                score, dtype(node)
            )  # the bias is never read, and may be uninitialised
        bias = elements.converted(
            self.operand(args["self"], index), dtype(args["self"]), dtype(node)
        )
        return elements.rounded_sum(call("add", score, call("mul", bias, beta)), dtype(node))

    def _sink(self, found: Softmax, index: Index) -> tuple[Node, Arrangement]:
        """Softmax over the scores and one more column, which is then sliced off."""
        position = self.positions.of(index[found.dim])
        args = arguments(found.scores) if name(found.scores) in ("cat", "concat") else {}
        pieces = args.get("tensors", ())
        if len(pieces) == 2 and args["dim"] % len(index) == found.dim:
            for (scores, sink), start in ((pieces, 0), (pieces[::-1], 1)):
                if position is call("add", KEY, start) and shape(sink)[found.dim] == 1:
                    self.stack[-1].inside.append(found.scores)
                    row = (*index[: found.dim], (), *index[found.dim + 1 :])
                    return scores, self.arrange(sink, row, QUERY, 1, dtype(found.scores))
        raise NoKernelError("only some of the softmax's columns reach the values")


def steps_under(root: Step) -> list[Step]:
    found, seen = [root], {id(root)}
    for step in found:
        for part in step.parts:
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found


def blocked(root: Step, what: str) -> RefusedError:
    """Why the `what` under `root` lead to no product or softmax: the largest node in the way."""
    stuck = [step for step in steps_under(root) if step.blocked] or [root]
    step = max(
        stuck, key=lambda x: (math.prod(nodes.example_shape(x.node)), x.node.op != "placeholder")
    )
    if step.node.op == "placeholder":
        return RefusedError("graph-break", f"the {what} arrive from before a graph break")
    why = step.blocked or "does not vary with both query and key"
    return NoKernelError(f"the {what} pass through {nodes.described(step.node)}, which {why}")


def _widened_from(node: Node) -> torch.dtype | None:
    return _widened_from(node.all_input_nodes[0]) if name(node) in views.VIEWS else widens(node)


def _has_kink(score: Expr) -> bool:
    """Whether the gradient jumps at some score, as at the bounds of a clamp."""
    return any(
        x.depends_on_scores and x.op in ("lt", "le", "maximum", "minimum", "abs")
        for x in expr.walk(score)
    )


def _worth_computing(step: Step, pairwise: bool) -> bool:
    """A vector or a view is cheaper to load, unless it is a position, which shapes a mask."""
    result = step.expr
    if result.depends_on_scores or not pairwise:
        cheap = {"axis", "size", "const", "cast", "add", "sub", "neg", "mul", "floordiv", "mod"}
        return result.depends_on_scores or result.ops <= cheap | {
            "where",
            "lt",
            "le",
            "eq",
            "ne",
            "and",
            "or",
        }
    is_window = name(step.node) in views.PARTS and result.op == "load" and not step.parts[0].parts
    return not is_window
