"""A graph's result that is left to be computed when it is read."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from attn_rewrite.deferred.links import link
from attn_rewrite.deferred.recipe import Form, Step
from attn_rewrite.deferred.tensor import Deferred, Memory
from attn_rewrite.internals import ambient
from attn_rewrite.kernels.chunked.ops import whole
from attn_rewrite.kernels.chunked.program import Program, device_of


def defer(literal: str, sizes: Sequence[int], inputs: Sequence[Tensor]) -> Tensor:
    """The result of a program. Nothing else may write `inputs`."""
    program = Program.parse(literal)
    inputs = [x if n in program.differentiable else x.detach() for n, x in enumerate(inputs)]
    leaves = {Step(Form.of(x)): x for x in inputs}
    shape, strides, dtype = program.result_layout(sizes)
    form = Form(shape, strides, dtype, device_of(inputs), any(x.requires_grad for x in inputs))
    step = Step(form, partial(whole, program, sizes), tuple(leaves), modes=ambient.Modes())
    with torch.enable_grad():  # the graph may have turned gradients on for itself
        return link(Deferred(Memory(step, leaves)), step, leaves, {})
