"""The nodes behind one result, as a program that runs in blocks."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.axes import Rule, einsum_of, fake_of, shape_of
from attn_rewrite.graph.effects import Effects, storages
from attn_rewrite.graph.match.softmax import softmax
from attn_rewrite.graph.nodes import name, reach
from attn_rewrite.graph.regions.pairs import Pairs
from attn_rewrite.graph.site import RefusedError, Region
from attn_rewrite.graph.splice import attached
from attn_rewrite.internals import operators, symbolics, trees
from attn_rewrite.kernels.chunked.narrowing import Box
from attn_rewrite.kernels.chunked.plan import plan_for
from attn_rewrite.kernels.chunked.program import Program, Step
from attn_rewrite.spec.expr import dtype_name

NEAR = 8  # steps on small tensors that a region may take in, between two pairwise ones
MOST_IN_A_BLOCK = 0.4  # the share of a pairwise tensor, beyond which a block saves too little


def region(ends: Sequence[Node], pairs: Pairs, effects: Effects, deferred: bool = False) -> Region:
    """The region whose result is the first of `ends`. It holds the others too."""
    output = ends[0]
    if output in effects.differentiated_twice:
        raise RefusedError("second-derivative", "the graph differentiates its gradient again")
    is_view = any(storages(output) & storages(x) for x in output.all_input_nodes)
    if nodes.changes_in_place(output) or (is_view and effects.is_overwritten(output, output)):
        reason = f"{nodes.described(output)} writes, or shows memory that is written later"
        raise RefusedError("not-row-wise", reason)
    builder = _Builder(output, pairs, effects)
    # Statistics of rows, such as their sums, would each cost another pass over the scores.
    statistics = builder.between(builder.closure(ends))
    try:
        builder.closure([*ends, *statistics])
    except RefusedError:
        statistics = set()
    while True:
        found = builder.build(builder.closure([*ends, *statistics]), deferred)
        if not _makes_its_scores(found):
            for x in sorted(found.pairwise):
                if name(x) and builder.rule(x) is None:
                    raise builder.blocked(x)
            raise RefusedError("graph-break", "the scores arrive from before a graph break")
        if deferred:
            return found
        if (obstacle := builder.obstacle(found)) is None:
            return builder.with_bottleneck(found)
        if obstacle in pairs and obstacle not in pairs.scores:
            builder.stored.add(obstacle)  # a mask or a bias, which can stay as it is
        elif statistics:
            statistics = set()
        else:
            # Say which step reads along a whole axis, since a softmax is expected to.
            along = [x for x in sorted(found.chain) if (rule := pairs.rule(x)) and rule.whole]
            obstacle = next((x for x in along if not softmax(x)), obstacle)
            reason = f"{nodes.described(obstacle)} needs every row of the scores at once"
            raise RefusedError("not-row-wise", reason)


def _makes_its_scores(found: Region) -> bool:
    """Whether they grow out of smaller tensors in it. Otherwise they are stored already."""

    def entries(x: Node) -> int:
        return math.prod(_example_shape(x))

    given = max(map(entries, found.pairwise), default=0)
    return (
        any(
            (einsum_of(x) and x in found.chain)
            or entries(x) > max([given, *map(entries, x.all_input_nodes)])
            for x in found.interior
        )
        or not given
    )


class _Builder:
    def __init__(self, output: Node, pairs: Pairs, effects: Effects) -> None:
        self.output, self.pairs, self.effects = output, pairs, effects
        self.stored: set[Node] = set()
        self._members: list[Node] = []  # of the latest program, by step

    def rule(self, node: Node) -> Rule | None:
        """None for a node that must run as it is."""
        rule, fake, effects = self.pairs.rule(node), fake_of(node), self.effects
        if rule is None or fake is None or fake.device != nodes.value(self.output).device:
            return None
        plain = not fake.is_complex() and all(nodes.is_plain(x) for x in (node, *rule.operands))
        behind_autograd = nodes.modes(node).grad != nodes.modes(self.output).grad
        writes = nodes.changes_in_place(node) and (behind_autograd or effects.is_given(node))
        hooked = node is not self.output and effects.is_observed(node)
        return rule if plain and not (writes or hooked) else None

    def closure(self, ends: Sequence[Node]) -> list[Node]:
        def inside(x: Node) -> bool:
            large = x in self.pairs or not nodes.is_tensor(x)
            return large and x not in self.stored and self.rule(x) is not None

        def operands(node: Node) -> Iterator[Node]:
            rule = self.rule(node)
            for x in rule.operands if rule else [node]:
                if rule is None or (x in self.pairs.scores and not inside(x)):
                    raise self.blocked(x)
                if inside(x):
                    yield x

        return sorted(reach(ends, operands), key=self.effects.order.__getitem__)

    def between(self, members: Collection[Node]) -> set[Node]:
        """The small tensors on short paths from the scores to `members`, products apart."""

        def paths(node: Node, depth: int) -> set[Node]:
            rule = None if depth == 0 or node in self.pairs or einsum_of(node) else self.rule(node)
            operands = rule.operands if rule else []
            found = set().union(*(paths(x, depth - 1) for x in operands))
            return found | {node} if found or not self.pairs.scores.isdisjoint(operands) else found

        inputs = {x for node in members for x in node.all_input_nodes if x not in members}
        return set().union(*(paths(x, NEAR) for x in inputs))

    def build(self, members: Sequence[Node], deferred: bool) -> Region:
        rules = {node: rule for node in members if (rule := self.rule(node))}
        sizes: list[nodes.Size] = []
        described = {node: self._step(node, rule, sizes) for node, rule in rules.items()}
        operands = (x for _, own in described.values() for x in own)
        inputs = [x for x in dict.fromkeys(operands) if x not in rules]
        for x in inputs:
            if self.effects.last_write(x, self.output):
                reason = "an input is changed in place between the two products"
                raise RefusedError("input-overwritten", reason)
        numbers = {node: n for n, node in enumerate([*inputs, *rules])}
        steps = [Step("input", _tagged(shape_of(x), sizes), dtype_name(_dtype(x))) for x in inputs]
        steps += [
            replace(step, operands=[numbers[x] for x in own]) for step, own in described.values()
        ]
        chain = [x for x in members if x in self.pairs.scores and x is not self.output]
        anchors = [x for x in members if softmax(x)] or chain or [self.output]
        self._members = [*inputs, *rules]
        return Region(
            self.output,
            Program(steps, _tagged(_strides(self.output, deferred), sizes)),
            inputs,
            tuple(sizes),
            anchors[0],
            self.pairs.surviving_dim(self.output),
            interior=frozenset(members),
            chain=frozenset(chain),
            pairwise=frozenset(x for x in inputs if x in self.pairs),
            deferred=deferred,
        )

    def obstacle(self, found: Region) -> Node | None:
        """The last step that needs about as much of the scores in the smallest block as in all."""
        plan = plan_for(found.program, found.example_sizes, 0)
        for n, part in reversed(plan.typical().steps.items()):
            for m, need in zip(plan.steps[n].operands, part.needs, strict=True):
                x = self._members[m]
                if need is not None and x in found.interior and self._is_most_of(x, need):
                    return self._members[n]
        return None

    def with_bottleneck(self, found: Region) -> Region:
        """`found`, with any step that is made for nearly all pairs even in the smallest block.

        That is one which is read both by rows and by columns, as under a dual softmax. Blocks can
        then part only the batch and the heads. Without several of those, the region is refused.
        """
        for n, part in plan_for(found.program, found.example_sizes, 0).typical().steps.items():
            x = self._members[n]
            # Even a view has a gradient of its full size.
            is_stored = found.program.steps[n].allocates or x in self.effects.needs_grad
            if is_stored and x is not found.output and self._is_most_of(x, part.box):
                shape = _example_shape(x)
                if math.prod(map(len, part.box[: len(shape)])) > MOST_IN_A_BLOCK * math.prod(shape):
                    reason = f"the result of {nodes.described(x)} is read by rows and by columns"
                    raise RefusedError("not-row-wise", reason)
                return replace(found, bottleneck=x)
        return found

    def _is_most_of(self, node: Node, box: Box) -> bool:
        """Whether `node` is pairwise, and `box` holds a large share of its pairs."""
        if node not in self.pairs:
            return False
        dims, shape = self.pairs.spans[node].dims, _example_shape(node)
        kept = math.prod(len(box[d]) / shape[d] for d in dims)
        return kept > max(MOST_IN_A_BLOCK, 3 / min(shape[d] for d in dims))

    def blocked(self, node: Node) -> RefusedError:
        """Why `node` cannot be a step of a region."""
        if operators.is_hook(node.target):
            node = node.all_input_nodes[0]
        if self.pairs.rule(node) and self.effects.is_observed(node):
            return RefusedError("weights-escape", f"{nodes.described(node)} has a gradient hook")
        if fake_of(node) is not None and not all(map(nodes.is_plain, node.all_input_nodes)):
            return RefusedError("unsupported-tensor", "an input is complex or a tensor subclass")
        reason = f"the scores pass through {nodes.described(node)}, which cannot run on a few rows"
        return RefusedError("not-row-wise", reason)

    def _step(self, node: Node, rule: Rule, sizes: list[nodes.Size]) -> tuple[Step, list[Node]]:
        """A step that lacks only the numbers of its operands, and those."""
        operands, labels = rule.operands, [list(own) for own in rule.labels]
        places = iter(range(len(operands)))

        def extra(x: Node) -> int:
            operands.append(x)
            labels.append([])
            return len(operands) - 1

        def tagged(x: Any) -> Any:
            if isinstance(x, torch.dtype | torch.memory_format | torch.layout):
                return {"torch": str(x).removeprefix("torch.")}
            if isinstance(x, complex | torch.device):
                raise self.blocked(node)
            if not isinstance(x, Node):
                return x
            if fake_of(x) is not None:
                return {"tensor": next(places)}
            if isinstance(nodes.value(x), torch.SymInt):
                return _tagged([nodes.size(x)], sizes)[0]
            if (number := symbolics.constant(nodes.value(x))) is not None:
                return number
            one = partial(torch.ones, (), dtype=torch.float64, device="cpu")
            return {"number": extra(attached(x, node, "number", lambda y: one() * y, x))}

        args = trees.tree_map(tagged, rule.args)
        modes, device = nodes.modes(node), nodes.value(self.output).device
        autocast = dict(modes.autocast).get(device.type)
        is_view = any(storages(node) & storages(x) for x in node.all_input_nodes)
        is_view = (is_view and not nodes.changes_in_place(node)) or not rule.operands
        step = rule.step(_tagged(shape_of(node), sizes), _dtype(node), args)
        return replace(
            step,
            labels=labels,
            allocates=not is_view and (rule.kind != "reshape" or name(node) != "clone"),
            grad=modes.grad and name(node) != "detach",
            autocast=dtype_name(autocast) if autocast else None,
        ), operands


def _strides(output: Node, exactly: bool) -> list[nodes.Size]:
    """Otherwise without gaps, which a small part of the scores would keep quadratic."""
    if exactly:
        return [*map(nodes.size, nodes.value(output).stride())]
    return nodes.dense_strides(output)


def _example_shape(node: Node) -> tuple[int, ...]:
    return nodes.example_sizes(getattr(fake_of(node), "shape", ()))


def _dtype(node: Node) -> torch.dtype:
    return getattr(fake_of(node), "dtype", torch.float32)


def _tagged(shape: Sequence[nodes.Size], sizes: list[nodes.Size]) -> list[Any]:
    sizes += [x for x in dict.fromkeys(shape) if not isinstance(x, int) and x not in sizes]
    return [x if isinstance(x, int) else {"size": sizes.index(x)} for x in shape]
