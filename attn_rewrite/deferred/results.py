"""A graph's result that is left to be computed when it is read."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from attn_rewrite.deferred.links import link
from attn_rewrite.deferred.memory import Memory, has_strides
from attn_rewrite.deferred.steps import Form, Node, Step, StepNode
from attn_rewrite.deferred.tensor import Deferred, is_smaller_deferred, new_deferred, note_history
from attn_rewrite.internals import ambient, dispatch
from attn_rewrite.kernels.chunked.ops import chunked, whole
from attn_rewrite.kernels.chunked.program import Program, device_of


def defer(literal: str, sizes: Sequence[int], inputs: Sequence[Tensor]) -> Tensor:
    """The result of a program, deferred if that saves memory. Nothing else may write `inputs`."""
    program = Program.parse(literal)
    inputs = [x if n in program.differentiable else x.detach() for n, x in enumerate(inputs)]
    shape, strides, dtype = program.result_layout(sizes)
    form = Form(shape, strides, dtype, device_of(inputs), any(x.requires_grad for x in inputs))
    if not (form.requires_grad or is_smaller_deferred(form, inputs)):
        return chunked(program, inputs, sizes)
    values = {Node(): x for x in inputs}
    step = Step(form, partial(_computed, program, sizes), ((), *[Tensor] * len(inputs)))
    node = StepNode(step, tuple(values))
    # The graph may have turned gradients on for itself.
    with dispatch.no_functions(), torch.enable_grad():
        result = new_deferred(Deferred, Memory(node), values)
        if form.requires_grad:
            link(result, node, values, {})
            note_history(result)
    return result


def _computed(program: Program, sizes: Sequence[int], *inputs: Tensor) -> Tensor:
    """The result of a program, laid out as promised, without the idle view that it ends in."""
    result = whole(program, sizes, *inputs)
    shape, strides, _ = program.result_layout(sizes)
    if 0 not in strides and not has_strides(result, strides):
        return result.new_empty_strided(shape, strides).copy_(result)
    base = ambient.base_of(result)
    return base if Form.of(base) == Form.of(result) else result
