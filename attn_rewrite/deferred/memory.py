"""What a deferred tensor shares with its views, and how all of them get their values.

Usually each becomes, in place, the plain tensor that eager would have made, with eager's history.
Where something already relies on its link, it is only filled: it gets memory, and keeps its class
and its link.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_rewrite.deferred.links import evaluate_from_aliases, pass_hooks_to_history
from attn_rewrite.deferred.steps import Form, Node, Stored, Values, evaluate
from attn_rewrite.internals import ambient, checkpoints, hollow, locks, operators
from attn_rewrite.kernels.storage import distinct

ATTRIBUTES = ("memory", "node", "inputs", "history")  # of a deferred tensor
_lock = locks.fork_safe_lock()


class Memory:
    references: tuple[weakref.ref[Any], ...] = ()  # to its tensors; the first is no view
    is_computed = False
    is_open = False  # whether calls on it may still be recorded
    is_pinned = False  # whether a checkpoint will read its recipe again
    version = 0  # of its tensors, when they were filled
    script_guard: object = None
    # Only where gradients flow: the deferred tensors that it is made from, and goes into
    upstream: tuple[Node, ...] = ()
    downstream: tuple["weakref.ref[Memory]", ...] = ()

    def __init__(self, node: Node, checkpoint: checkpoints.Identity = None) -> None:
        self.node = node  # which gives the contents
        self.checkpoint = checkpoint  # in which it was made

    def tensors(self) -> list[Any]:
        """The deferred tensors that show this memory, and are still held."""
        return [x for reference in self.references if (x := reference()) is not None]

    def check_inputs(self) -> None:
        """Raise if the inputs are no longer what they were."""

    def on_computed(self, contents: Tensor) -> None:
        """Called once, when the tensors have their values."""


def compute(memory: Memory, keep_objects: bool = False) -> None:
    """Give values to the tensors of `memory`, and to those that share their gradients.

    With `keep_objects` they are only filled, because C++ code is looking at them.
    """
    checkpoint = checkpoints.current()
    keep_objects = keep_objects or checkpoints.is_in_function(checkpoint)
    # A checkpoint must count only what it will compute again.
    hooks = contextlib.nullcontext() if memory.checkpoint == checkpoint else ambient.unhooked()
    with _lock, ambient.computing(), hooks, torch.enable_grad():
        if memory.is_computed:
            return
        group = _with_relatives(memory, only_its_checkpoint=checkpoint is not None)
        tensors = {member: member.tensors() for member in group}  # held, so that none goes midway
        for member in group:
            member.check_inputs()
        kept = [x for x in group if _must_keep_link(x) or (keep_objects and x is memory)]
        filled = {*kept, *(y for x in kept for y in _upstream(x))}
        given = _inputs([x for held in tensors.values() for x in held])
        for member in (x for x in group if x in filled):
            given |= _fill(member, tensors[member], given)
        _replace({x: held for x, held in tensors.items() if x not in filled}, given)


def _with_relatives(memory: Memory, only_its_checkpoint: bool) -> list[Memory]:
    """`memory`, and all that its gradient passes through or comes from, earliest first."""
    group = [memory]
    for member in group:
        for other in (*_upstream(member), *(reference() for reference in member.downstream)):
            if other is None or other.is_computed or other in group or not other.tensors():
                continue
            if other.checkpoint == memory.checkpoint or not only_its_checkpoint:
                group.append(other)
    return sorted(group, key=lambda member: member.node.order)


def _upstream(memory: Memory) -> Iterator[Memory]:
    for node in memory.upstream:
        if (x := node.tensor()) is not None:
            yield x.memory


def _must_keep_link(memory: Memory) -> bool:
    """Whether a kernel, a checkpoint or a custom function has built on the tensors as they are."""
    return memory.is_pinned or any(
        x.node.is_built_on or x.grad_fn is not x.history or (x.is_leaf and x.requires_grad)
        for x in memory.tensors()
    )


def _inputs(tensors: Sequence[Any]) -> dict[Node, Tensor]:
    """Those of all `tensors`. A detached tensor has detached ones, which give way."""
    inputs: dict[Node, Tensor] = {}
    for x in tensors:
        inputs |= {node: y for node, y in x.inputs.items() if y.requires_grad or node not in inputs}
    return inputs


def _fill(memory: Memory, tensors: Sequence[Any], given: Values) -> Values:
    """Give `tensors` their memory, and their link a history to pass gradients through."""
    edges = {*tensors[0].inputs, *memory.upstream}
    value, sources = evaluate_from_aliases(memory.node, {x: given[x] for x in given if x in edges})
    contents = _laid_out(value.detach(), memory.node.step.form)
    _give_memory(memory, tensors, contents)
    for x in tensors:
        if x.node.tensor() is x:
            with hollow.as_dense():
                witness = x.detach()
            version = operators.version(witness)
            if x.node is memory.node:
                views = [y.node for y in tensors if y is not x]
                x.node.stored = Stored(value, witness, version, sources, views)
                pass_hooks_to_history(x.history)
            else:
                x.node.stored = Stored(witness, witness, version, {}, ())
    memory.on_computed(contents)
    return {x.node: x for x in tensors}


def _replace(tensors: dict[Memory, list[Any]], given: Values) -> None:
    """Turn each tensor into the plain one that eager would have made."""
    roots = [
        node for memory, held in tensors.items() for node in (memory.node, *(x.node for x in held))
    ]
    values = dict(zip(roots, evaluate(roots, given), strict=True))
    for memory, held in tensors.items():
        contents = values[memory.node].detach()
        # C++ code may hold the old tensors, so they must be whole too.
        _give_memory(memory, held, _laid_out(contents, memory.node.step.form))
        for x in held:
            x.node.forget_tensor()
            hollow.become(x, values.pop(x.node), ATTRIBUTES)
        memory.references = ()
        memory.on_computed(contents)


def _give_memory(memory: Memory, tensors: Sequence[Any], contents: Tensor) -> None:
    for x in tensors:
        hollow.fill(x, contents)
        if not memory.is_pinned:
            x.inputs = {}
    memory.is_computed, memory.script_guard = True, None
    if not tensors[0].is_inference():
        memory.version = operators.version(tensors[0])


def has_strides(x: Tensor, strides: Sequence[int]) -> bool:
    """Whether `x` has these strides, along each dimension on which a stride matters."""
    return all(a == b or size == 1 for size, a, b in zip(x.shape, x.stride(), strides, strict=True))


def _laid_out(x: Tensor, form: Form) -> Tensor:
    """`x`, or a copy if it does not lie in memory as `form` says."""
    if not x.storage_offset() and has_strides(x, form.strides):
        return x
    copy = x.new_empty_strided(form.shape, form.strides)
    distinct(copy).copy_(x[tuple(slice(None if step else 1) for step in form.strides)])
    return copy
