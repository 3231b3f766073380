"""Deciding what to do with a call on recorded tensors. It is done once for each such call.

A call is known by its function, its arguments and the steps of its operands. Since those steps
were found in the same way, a step stands for the whole sequence of calls behind it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from attn_rewrite.deferred.steps import Form, Node, Step, nodes_behind
from attn_rewrite.deferred.templates import Template, join_arguments, split_arguments
from attn_rewrite.internals.ambient import Modes
from attn_rewrite.recording import allowed
from attn_rewrite.recording.calls import Item, Write
from attn_rewrite.recording.outcomes import Result, outcome
from attn_rewrite.recording.places import Match, call_cut_off, model_frame
from attn_rewrite.shapes.pairwise import Pairing, keeps_both_axes

MOST_STEPS = 192  # behind one tensor
MOST_REPEATS = 4  # of one call in the model's code; more are a loop, as is a second after a read


class Action(Enum):
    RETURN = auto()  # the result is an argument
    VIEW = auto()
    DEFER = auto()  # the result is pairwise too
    WRITE = auto()
    REDUCE = auto()  # the result is small, so the pass gets the recording


@dataclass
class Task:
    """How to get one of a call's results."""

    action: Action
    step: Step
    offset: int = 0  # of a view
    argument: int = 0  # which is returned
    match: Match | None = None  # once the pass has been asked


class Plan(NamedTuple):
    tasks: list[Task]
    nesting: Any  # None for a lone tensor


class Operand(NamedTuple):
    form: Form
    node: Node | None  # None for a stored tensor
    whole: Node | None  # of a recorded tensor: the node that it is a view of, or its own


class Request(NamedTuple):
    function: Any
    template: Template
    numbers: tuple[Any, ...]
    operands: Sequence[Operand]
    pairing: Pairing  # of the recording's main origin
    was_read: bool  # whether a kernel has read that origin's scores


def make_plan(request: Request) -> Plan | None:
    """None if the call must run as written."""
    function, template, numbers, operands, *_ = request
    modes = Modes.current()
    found = call_cut_off(outcome, function, template, numbers, [x.form for x in operands], modes)
    if found is None:
        return None
    frame, is_inference = model_frame(), torch.is_inference_mode_enabled()
    line = frame.f_code.co_filename, frame.f_lineno, frame.f_lasti
    tasks = []
    for n, result in enumerate(found.results):
        single: Any = function if found.nesting is None else Item(function, n)
        step = Step(result.form, single, template, numbers, modes, is_inference, line=line)
        task = _writing(step, request) if found.writes else _task(step, result, request)
        if task is None or _is_too_long(task, request):
            return None
        tasks.append(task)
    return Plan(tasks, found.nesting)


def views_between(whole: Node, view: Node) -> list[Node]:
    """The nodes that lead from `whole` to one of its views, in order."""
    return [] if view is whole else [*views_between(whole, view.operands[0]), view]


def _task(step: Step, result: Result, request: Request) -> Task | None:
    """How to get one result of a call that writes nothing. None if it must run as written."""
    operands = request.operands
    if result.aliases is not None:
        viewed = operands[result.aliases]
        if result.is_argument and viewed.whole is not None:
            return Task(Action.RETURN, step, argument=result.aliases)
        is_plain_view = len(operands) == 1 and viewed.whole and viewed.form.dtype == step.form.dtype
        return Task(Action.VIEW, step, result.offset) if is_plain_view else None
    if not _stays_pairwise(step.form, request):
        return Task(Action.REDUCE, step)
    return None if _joins_activations(step.form, request) else Task(Action.DEFER, step)


def _stays_pairwise(form: Form, request: Request) -> bool:
    shapes = [(x.form.shape, x.whole.step.form.shape) for x in request.operands if x.whole]
    if not shapes:
        return True
    own, whole = max(shapes, key=lambda pair: math.prod(pair[0]))
    before = own if 8 * math.prod(own) > math.prod(whole) else whole
    is_product = request.function in allowed.PRODUCTS
    return keeps_both_axes(before, form.shape, request.pairing, is_product)


def _joins_activations(form: Form, request: Request) -> bool:
    """Whether a mask or a table of positions meets a stored tensor as large as the result."""
    if request.pairing.summed:
        return False
    stored = (x.form for x in request.operands if not x.node and x.form.dtype.is_floating_point)
    return any(0 not in x.strides and math.prod(x.shape) >= math.prod(form.shape) for x in stored)


def _writing(step: Step, request: Request) -> Task | None:
    """The step that gives a copy of the whole tensor, with the write made."""
    _, target, whole = request.operands[0]
    if target is None or whole is None:
        return None
    before = whole.step.form
    # Autograd would not see this write, and eager's backward would.
    if before.requires_grad and not (step.modes.grad and target.step.form.requires_grad):
        return None
    calls = [*(node.step for node in views_between(whole, target)), step]
    function: Any = Write(tuple(x.function for x in calls), tuple(x.template[0] for x in calls))  # type: ignore[misc]
    arguments = []
    for call in calls:
        args, kwargs = join_arguments(call.template, [_ANY] * len(request.operands), call.numbers)
        arguments.append((args[1:], [*kwargs.values()]))
    template, _, numbers = split_arguments([_ANY, *arguments], {})
    form = before._replace(requires_grad=step.form.requires_grad)
    modes = step.modes, step.is_inference
    return Task(
        Action.WRITE, Step(form, function, template, numbers, *modes, function.in_place, step.line)
    )


def _is_too_long(task: Task, request: Request) -> bool:
    """Whether the recipe would grow through a loop, or beyond all that attention needs."""
    if task.action is Action.RETURN:
        return False
    behind = nodes_behind([x.node for x in request.operands if x.node])
    if len(behind) > MOST_STEPS:
        return True
    repeats = sum(_is_same_call(x.step, task.step) for x in behind if x.step)
    return task.action is not Action.VIEW and repeats >= (1 if request.was_read else MOST_REPEATS)


def _is_same_call(a: Step, b: Step) -> bool:
    """Whether one instruction of the model made both. It may make several, through PyTorch."""
    return a.line == b.line and (a.function == b.function or bool(a.in_place and b.in_place))


_ANY = torch.empty(0, device="cpu")  # stands for a tensor in a template
