"""One call on recorded tensors: put off if its result is pairwise, or else handed to the pass.

This runs for every such call, so it only looks the call's plan up and follows it.
"""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from attn_rewrite.deferred.links import link, link_kernel_result
from attn_rewrite.deferred.memory import compute
from attn_rewrite.deferred.steps import Form, Node, Step, StepNode
from attn_rewrite.deferred.templates import UnsupportedError, split_arguments
from attn_rewrite.deferred.tensor import (
    Deferred,
    making_views,
    new_deferred,
    new_view,
    note_history,
)
from attn_rewrite.internals import ambient, checkpoints, trees
from attn_rewrite.kernels.storage import distinct
from attn_rewrite.recording import allowed
from attn_rewrite.recording.calls import positions
from attn_rewrite.recording.inputs import Loan, private_copy
from attn_rewrite.recording.places import Cause, Origin, Place
from attn_rewrite.recording.plans import Action, Operand, Request, Task, make_plan, views_between
from attn_rewrite.recording.recording import Recording
from attn_rewrite.recording.running import Call
from attn_rewrite.report import made
from attn_rewrite.shapes.pairwise import Kind, Pairing, holds_every_pair

MOST_PLANS = 4096  # for one model; each length has its own
MOST_PRODUCTS = 4  # behind one tensor; more come from other layers
MOST_READS = 6  # of one origin's scores, each of which computes them again
LEAST_IN_BLOCKS, LEAST_IN_BLOCKS_ON_A_GPU = 2**22, 2**26  # entries, about those of one block
_SAVES_ITS_MASK = allowed.LOOKUPS | allowed.spellings("where masked_fill masked_fill_")


def record(
    kind: type[Deferred],
    call: Call,
    function: Any,
    args: Any,
    kwargs: Any,
    start: Origin | None = None,
) -> Any:
    """The call's result, as a tensor of this `kind` or by the pass. Or else NotImplemented.

    With `start`, the call begins a new recording.
    """
    try:
        template, tensors, numbers = split_arguments(args, kwargs)
    except UnsupportedError:
        return NotImplemented
    recorder = _Recorder(kind, call, function, tensors)
    state = ambient.call_state()
    if state is None or (kwargs and kwargs.get("out") is not None) or not recorder.gather(start):
        return NotImplemented
    origin, plans = recorder.origins[-1], call.scope.rewriter.plans
    key = function, template, numbers, state, origin.reads > 0, *recorder.key
    try:
        plan = plans[key]
    except KeyError:
        if len(plans) >= MOST_PLANS:
            plans.clear()
        request = Request(
            function, template, numbers, recorder.operands(), origin.pairing, origin.reads > 0
        )
        plan = plans[key] = make_plan(request)
    if plan is None:
        return NotImplemented
    if plan.nesting is None:
        return recorder.carry_out(plan.tasks[0])
    results = []
    for task in plan.tasks:
        if (result := recorder.carry_out(task)) is NotImplemented:
            return NotImplemented
        results.append(result)
    return trees.tree_unflatten(results, plan.nesting)


class _Recorder:
    """The tensors of one call, and what their recordings bring to its results."""

    def __init__(self, kind: type[Deferred], call: Call, function: Any, tensors: list[Any]) -> None:
        self.kind, self.call, self.function, self.tensors = kind, call, function, tensors
        self.checkpoint = checkpoints.current()

    def gather(self, start: Origin | None) -> bool:
        """Look at each tensor. Returns whether the call can be recorded."""
        self.nodes: list[Any] = []  # for each tensor; None for a stored one
        self.recorded: list[Any] = []
        self.inputs: dict[Node, Tensor] = {}
        self.origins: Sequence[Origin] = () if start is None else (start,)
        self.loans: Sequence[Loan] = ()
        self.key: list[Hashable] = (
            [] if start is None else [start.place.key, start.pairing, torch.get_default_dtype()]
        )
        for x in self.tensors:
            kind = x.__class__
            if kind is self.kind and x.memory.can_grow(x, self.checkpoint, self.call):
                self._add_recorded(x)
            elif kind is Tensor or kind is nn.Parameter:
                if x.is_nested or x.is_meta or x.layout is not torch.strided:
                    return False
                self._add_stored(x, start)
            elif not isinstance(x, Deferred):
                return False
            elif x.memory.is_computed:
                self._add_stored(x, None)
            else:
                compute(x.memory)  # which may compute those before it too
                return self.gather(start)
        if self.origins[MOST_PRODUCTS:]:
            return sum(x.pairing.kind is Kind.PRODUCT for x in self.origins) <= MOST_PRODUCTS
        return bool(self.origins)

    def operands(self) -> list[Operand]:
        """What a plan is made from."""
        wholes = [
            x.memory.node if node and isinstance(x, Deferred) else None
            for x, node in zip(self.tensors, self.nodes, strict=True)
        ]
        return [
            Operand(node.step.form if node else Form.of(x), node, whole)
            for x, node, whole in zip(self.tensors, self.nodes, wholes, strict=True)
        ]

    def carry_out(self, task: Task) -> Any:
        """One of the call's results. NotImplemented if the call must run as written."""
        action = task.action
        if self.function in allowed.TRIANGLES:
            self.origins[-1].is_triangle = True
        if action is Action.RETURN:
            return self.tensors[task.argument]
        if action is Action.VIEW:
            return new_view(self.tensors[0], task.step, task.offset)
        if action is Action.DEFER:
            return self._defer(task.step)
        return self._reduce(task) if action is Action.REDUCE else self._write(task.step)

    def _add_recorded(self, x: Any) -> None:
        memory, inputs = x.memory, x.inputs
        self.nodes += (x.node,)
        self.recorded += (x,)
        self.key += (x.node.step,)
        self.loans += memory.loans
        if not self.inputs:
            self.inputs = inputs
        else:
            is_shared = not self.inputs.keys().isdisjoint(inputs)
            self.inputs = self.inputs | inputs
            if is_shared:  # which the steps alone do not say
                self.key += (tuple(map([*self.inputs].index, inputs)),)
        if not self.origins:
            self.origins = memory.origins
        elif self.origins is not memory.origins:
            self.origins = _merged(self.origins, memory.origins)

    def _add_stored(self, x: Tensor, start: Origin | None) -> None:
        form = x.shape, x.stride(), x.dtype, x.device, x.requires_grad
        is_an_axis = start and start.pairing.kind is Kind.MASK and x.numel() in start.pairing[1:3]
        if is_an_axis and self.call.run.keeper.are_positions(x):
            self.nodes += (StepNode(step := _positions_step(form)),)
            self.key += (step,)
        else:
            self.nodes += (None,)
            self.key += (form,)

    def _defer(self, step: Step) -> Tensor:
        node, inputs = self._new_node(step, self.nodes, keeps_inputs=True)
        upstream = self._upstream(self.recorded) if step.form.requires_grad else {}
        memory = Recording(node, self.checkpoint, self.origins, self.loans, self.call.run)
        x = new_deferred(self.kind, memory, inputs)
        if self.function in allowed.SOFTMAXES:
            self.origins[-1].has_softmax = True
        if step.form.requires_grad:
            _link(x, upstream, is_write=False)
        return x

    def _reduce(self, task: Task) -> Any:
        """The pass's result for a small tensor."""
        step, origin = task.step, self.origins[-1]
        origin.is_small = not (origin.has_softmax or self._pays_in_blocks(origin))
        if origin.is_small or origin.reads >= MOST_READS:
            return NotImplemented
        for loan in self.loans:
            loan.check()
        if task.match is None:
            if self.recorded[0].is_cuda and torch.cuda.is_current_stream_capturing():
                return NotImplemented  # verifying would wait for the device
            node, inputs = self._new_node(step, self.nodes, keeps_inputs=False)
            task.match = self.call.scope.rewriter.match(node, inputs, origin)
        if task.match.launch is None:
            origin.place.note_match(task.match)
            return NotImplemented
        node, inputs = self._new_node(step, self.nodes, keeps_inputs=step.form.requires_grad)
        for position, site in task.match.masks:
            self.call.scope.rewriter.check_mask(site, [*inputs.values()][position])
        result = task.match.launch(*inputs.values())
        origin.reads += origin.checkpoint == self.checkpoint  # or a recomputation would count too
        for other in self.origins:
            other.is_fused = other.place.has_saved = True
            other.is_consumed |= self.function in allowed.PRODUCTS
        if not step.form.requires_grad:
            return result
        upstream = self._upstream(self.recorded)
        on_stored = partial(_report_recomputed, origin.place, origin.pairing, step.form.dtype)
        return link_kernel_result(result, node, inputs, upstream, on_stored)

    def _pays_in_blocks(self, origin: Origin) -> bool:
        """Whether scores that have met no softmax are worth the time that blocks take."""
        scope, pairing = self.call.scope, origin.pairing
        if scope.rewriter.options.strict or not scope.limits.entries:
            return True
        least = LEAST_IN_BLOCKS if self.recorded[0].is_cpu else LEAST_IN_BLOCKS_ON_A_GPU
        return pairing.kind is not Kind.TABLE and pairing.entries >= least

    def _write(self, step: Step) -> Any:
        """Give the target's memory a new node, and so every tensor that shows it."""
        target = self.tensors[0]
        memory, owner = target.memory, target.memory.references[0]()
        views = [x for x in memory.tensors() if x is not owner]
        if memory.is_pinned or memory.checkpoint != self.checkpoint:
            return NotImplemented
        if step.form.requires_grad and (owner is None or not all(map(_passes_gradients, views))):
            return NotImplemented
        upstream = {
            node: x for node, x in self._upstream(self.recorded).items() if x.memory is not memory
        }
        old = memory.node
        memory.node, inputs = self._new_node(step, [old, *self.nodes[1:]], keeps_inputs=True)
        memory.origins, memory.loans = self.origins, self.loans
        moved = {old: memory.node}
        for x in memory.tensors():
            for node in views_between(old, x.node):
                if node not in moved:
                    source = moved[node.operands[0]]
                    moved[node] = StepNode(_view_step(node.step, source.step), (source,))
            x.node.forget_tensor()
            x.node, x.inputs = moved[x.node], inputs
        if step.form.requires_grad:
            _link(owner, upstream, is_write=True)
            with making_views:  # autograd makes each view again
                for x in views:
                    note_history(x)
        return None if self.function is Tensor.__setitem__ else target

    def _new_node(
        self, step: Step, operands: list[Any], keeps_inputs: bool
    ) -> tuple[Node, dict[Node, Tensor]]:
        """A node for `step`, and all its inputs. If they are kept, no later write reaches them."""
        inputs = self.inputs
        if None in operands:
            operands, inputs = [*operands], {**inputs}
            for n, x in enumerate(self.tensors):
                if operands[n] is None:
                    operands[n] = Node()
                    inputs[operands[n]] = self._kept(x, step) if keeps_inputs else x
        if step.form.requires_grad and keeps_inputs:
            for loan in self.loans:
                if not loan.is_saved_by_eager:
                    loan.end()
        return StepNode(step, operands), inputs

    def _kept(self, x: Tensor, step: Step) -> Tensor:
        """What a recipe holds in place of the stored tensor `x`."""
        pairing, keeper = self.origins[-1].pairing, self.call.run.keeper
        is_factor = self.function in allowed.PRODUCTS and x.shape[-2:] != pairing[1:3]
        if is_factor or not _is_pairwise(x, pairing):
            return private_copy(x)
        is_saved = step.form.requires_grad and self.function in _SAVES_ITS_MASK
        is_saved = is_saved and not x.is_floating_point()
        if (is_saved or not step.modes.grad) and (loan := keeper.borrow(x, is_saved)):
            self.loans = (*self.loans, loan)
            return loan.alias
        copy = keeper.shared_copy(x)
        made.note_maker(copy, made.maker_of(x))
        return copy

    @staticmethod
    def _upstream(recorded: Sequence[Any]) -> dict[Node, Any]:
        """The deferred tensors that a gradient would pass through, and that the model holds."""
        upstream = {}
        for x in recorded:
            if x.requires_grad:
                memory = x.memory
                views = () if x.node is memory.node else views_between(memory.node, x.node)
                for node in (*memory.upstream, memory.node, *views):
                    if (held := node.tensor()) is not None:
                        upstream[node] = held
        return upstream


def _is_pairwise(x: Tensor, pairing: Pairing) -> bool:
    """Whether the memory of `x` has an entry for each pair. The first test is the cheaper."""
    axes = pairing.queries, pairing.keys
    return holds_every_pair(x.numel(), *axes) and holds_every_pair(distinct(x).numel(), *axes)


def _report_recomputed(place: Place, pairing: Pairing, dtype: torch.dtype) -> None:
    """Report that backward has stored the scores, since no kernel gives what it was asked for."""
    cause = Cause("second-derivative", "backward takes a batch of gradients, or differentiates one")
    batch = pairing.entries // (pairing.queries * pairing.keys)
    place.report(place, (batch, pairing.queries, pairing.keys), dtype, cause)


def _link(x: Any, upstream: dict[Node, Any], is_write: bool) -> None:
    """Put `x` into autograd, and tell it and the tensors `upstream` of each other."""
    link(x, x.node, x.inputs, upstream, is_write)
    note_history(x)
    x.memory.upstream, reference = (*upstream,), weakref.ref(x.memory)
    for source in upstream.values():
        source.memory.downstream += (reference,)


def _merged(a: Sequence[Origin], b: Sequence[Origin]) -> Sequence[Origin]:
    """The origins of both, with the one that most surely has the scores last."""
    return sorted({*a, *b}, key=attrgetter("rank"))


def _passes_gradients(view: Any) -> bool:
    """Whether autograd follows `view` through a write. It does not follow a split or a detach."""
    steps = [node.step for node in views_between(view.memory.node, view.node)]
    return all(step.modes.grad and step.function in allowed.RECORDED for step in steps)


@lru_cache(256)
def _positions_step(form: tuple[Any, ...]) -> Step:
    shape, _, dtype, device, _ = form
    template, _, numbers = split_arguments((shape, dtype, device), {})
    return Step(Form(*form), positions, template, numbers)


@lru_cache(1024)
def _view_step(step: Step, source: Step) -> Step:
    """`step`, as a view of what `source` gives."""
    return replace(step, form=step.form._replace(requires_grad=source.form.requires_grad))
