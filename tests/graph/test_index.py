"""Index algebra and boxes, each against the flat positions of a real tensor."""

import random

import pytest
import torch

from attn_rewrite.graph.index import Positions, whole
from attn_rewrite.kernels.chunked.narrowing import narrowed
from attn_rewrite.kernels.chunked.program import Step
from attn_rewrite.kernels.schedule.evaluate import Evaluator
from attn_rewrite.spec.expr import axis

SHAPES = [(24,), (2, 12), (4, 6), (6, 4), (2, 3, 4), (3, 1, 8), (4, 3, 2, 1), (1, 8, 3)]
PAIRS = pytest.mark.parametrize("old", SHAPES)
FLAT = torch.arange(24)


@PAIRS
def test_a_reshaped_index_names_the_same_element(old):
    for new in SHAPES:
        axes, positions = [axis(n) for n in range(-len(new), 0)], Positions()
        index = positions.reshape([*map(whole, axes, new)], old)
        grid = torch.meshgrid([torch.arange(n, dtype=torch.int32) for n in new], indexing="ij")
        evaluate = Evaluator(dict(zip(axes, grid, strict=True)), torch.device("cpu"), ())
        found = FLAT.view(old)[tuple(evaluate(positions.of(x)).long() for x in index)]
        assert torch.equal(found, FLAT.view(new)), new


@PAIRS
def test_a_box_of_a_reshape(old):
    def part(x, box):
        return x[tuple(slice(run.start, run.stop) for run in box)]

    rng = random.Random(0)
    for new in SHAPES * 10:
        box = tuple(range(*sorted(rng.sample(range(n + 1), 2))) for n in new)
        found = narrowed(Step("reshape", new, "int64"), box, [old])
        assert all(set(a) <= set(b) for a, b in zip(box, found.box, strict=True))
        got = found.compute([part(FLAT.view(old), found.needs[0])], None)
        assert torch.equal(got, part(FLAT.view(new), found.box))
