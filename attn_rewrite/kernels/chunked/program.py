"""A region's steps as frozen data, and their literal form."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_rewrite.spec.attention import VERSION, check_version

Labels = Sequence[int | None]


class Operand(NamedTuple):
    """In a bound step's arguments: the step's nth operand."""

    n: int
    is_number: bool = False  # a float that the graph computes travels as a tensor


@dataclass(frozen=True)
class Step:
    """One operator. Every field is JSON, so sizes and arguments may be tags.

    {"size": n} is the call's nth integer, {"tensor": n} and {"number": n} are the step's nth
    operand, and {"torch": name} is a constant such as a dtype.
    """

    kind: str  # "input", or the rule in `narrowing` that computes a part of its result
    shape: Sequence[Any]
    dtype: str
    op: str = ""  # as in "add.Tensor"
    args: Any = None  # by name
    operands: Sequence[int] = ()  # earlier steps
    # For each dimension of each operand, the dimension of the result that it runs along. Beyond the
    # result's rank it is one that the step reduces. None is read whole.
    labels: Sequence[Labels] = ()
    whole: Sequence[int] = ()  # dimensions of the result that cannot be computed in parts
    combine: str | None = None  # how results over parts of a reduced dimension add up
    item: int | None = None  # which of the operator's results
    allocates: bool = True
    grad: bool = True
    autocast: str | None = None


@dataclass(frozen=True, eq=False)
class Program:
    """The inputs come first, and the last step is the result."""

    steps: Sequence[Step]
    strides: Sequence[Any]  # of the result

    @cached_property
    def literal(self) -> str:
        return json.dumps(
            [VERSION, [*map(astuple, self.steps)], self.strides], separators=(",", ":")
        )

    @staticmethod
    @lru_cache(1024)
    def parse(literal: str) -> Program:
        version, *fields = json.loads(literal)
        check_version(version)
        steps, strides = fields
        return Program([Step(*step) for step in steps], strides)

    @cached_property
    def without_dropout(self) -> Program:
        def kept(step: Step) -> Step:
            return replace(step, args=step.args | {"p": 0}) if step.kind == "dropout" else step

        return replace(self, steps=[*map(kept, self.steps)])

    @cached_property
    def differentiable(self) -> frozenset[int]:
        """The steps that the result's gradient reaches."""
        reached = {len(self.steps) - 1}
        for n, step in reversed(list(enumerate(self.steps))):
            if n in reached and step.grad and getattr(torch, step.dtype).is_floating_point:
                reached.update(step.operands)
        return frozenset(reached)

    def bound(self, sizes: Sequence[int]) -> list[Step]:
        """The steps with every tag replaced."""
        return [
            replace(
                step,
                shape=_bound(step.shape, sizes),
                args={name: _bound(x, sizes) for name, x in (step.args or {}).items()},
            )
            for step in self.steps
        ]

    def result_layout(self, sizes: Sequence[int]) -> tuple[Any, Any, torch.dtype]:
        """The shape, the strides and the type."""
        shape, strides = (tuple(_bound(x, sizes)) for x in (self.steps[-1].shape, self.strides))
        return shape, strides, getattr(torch, self.steps[-1].dtype)


def device_of(inputs: Sequence[Tensor]) -> torch.device:
    """Numbers may stay on the CPU."""
    return next((x for x in inputs if not x.is_cpu), inputs[0]).device


def _bound(x: Any, sizes: Sequence[int]) -> Any:
    match x:
        case {"size": n}:
            return sizes[n]
        case {"tensor": n}:
            return Operand(n)
        case {"number": n}:
            return Operand(n, is_number=True)
        case {"torch": name}:
            return getattr(torch, name)
        case [*parts]:
            return [_bound(part, sizes) for part in parts]
    return x
