"""Launches kernels on cards that are not there. A script: the interpreter must be off.

    python -m tests.kernels.compilation JOB [ARGUMENT...]

It prints JSON.
"""

import gc
import itertools
import json
import re
import sys
import weakref
from dataclasses import replace
from unittest import mock

import torch
import triton

from attn_rewrite.kernels.triton import hazards, kernel, script, tiles
from bench import compiler_report, launching
from bench.variants import problem_of
from tests.kernels import driver, operations
from tests.kernels.cases import CASES


def _describe(attempts):
    return [{"name": x.binary.name, "key": x.binary.hash, "refusal": x.refusal} for x in attempts]


def shipped(family):
    """Each entry of the tile tables, on a causal problem. 512 is too short for descriptors."""
    attempts = []
    for itemsize, width in tiles.TABLE[family]:
        dtype = torch.bfloat16 if itemsize == 2 else torch.float32
        described = tiles.Card(family, 1).has_tma and itemsize == 2
        for n in (512, 8192) if described else (512,):
            case = replace(CASES["causal"], batch=(1, 2), queries=n, keys=n, dtype=dtype)
            problem = replace(case, width=width, value_width=width).problem()
            attempts += driver.attempts_at(problem, family)
    return _describe(attempts)


def cases(family, stretch, *names):
    problems = ((CASES[name].problem("cpu", int(stretch)), CASES[name].wanted) for name in names)
    return _describe(x for p, wanted in problems for x in driver.attempts_at(p, family, wanted))


def summed_groups():
    """So many heads that dK/dV sums each group itself."""
    problem = problem_of("decoding", torch.float16, 64, 1024, "cpu", batch=(8, 16))
    return _describe(driver.attempts_at(problem, "sm_90"))


def narrow_widths():
    """Widths that Triton 3.6's assembler has got wrong, and the faults in what was launched."""
    case = replace(CASES["odd_widths"], width=24, value_width=8, dtype=torch.float16)
    attempts = driver.attempts_at(case.problem("cpu", 16), "sm_90", None)
    attempts += driver.attempts_at(CASES["odd_widths"].problem("cpu", 16), "sm_90", None)
    launched = [x.binary for x in attempts if not x.refusal]
    return [[*hazards.faults(hazards.parse(hazards.disassembly(x)))] for x in launched]


def miscompiled():
    """Whether each attempt used Hopper's product and was refused, if the scan faults them all."""

    def check(binary):
        if "wgmma" in binary.asm["ptx"]:
            raise hazards.MiscompiledError("a fault")

    with mock.patch.object(hazards, "check", check):
        attempts = driver.attempts_at(CASES["odd_widths"].problem("cpu", 16), "sm_90", None)
    return [["wgmma" in x.binary.asm["ptx"], x.refusal] for x in attempts]


def every_operation(family):
    names = []
    with driver.card(family):
        for dtype, values in operations.VALUES.items():
            for expr in operations.expressions(dtype):
                arguments = operations.arguments(expr, torch.tensor(values, dtype=dtype))
                names.append(operations.apply.warmup(*arguments, grid=(1,)).name)
    return names


def stored_dropout(family):
    """How many kernels ten calls launch, how many binaries those are, and if all use vectors."""
    tensors = [torch.zeros(2, 3, 40, 128, dtype=x) for x in (torch.bfloat16, torch.float64)]
    tensors += [tensors[0].half().transpose(1, 2), tensors[0].float()[..., :120]]
    tensors.append(torch.zeros(5, 104, dtype=torch.bfloat16))  # the first one's binary serves
    with driver.card(family), driver.watched() as attempts:
        for x, p in itertools.product(tensors, (0.1, 0.7)):
            kernel.dropout(x, p, torch.tensor(1))
    in_vectors = all(re.search(r"st\.global\.v[248]", x.binary.asm["ptx"]) for x in attempts)
    return len(attempts), len({x.binary.hash for x in attempts}), in_vectors


def evictions():
    """With room for two binaries, which are loaded after each step, and at each wait for the card.

    They are numbered as they are compiled. The first is launched into a CUDA graph.
    """
    binaries, waits = [], []

    def loaded():
        gc.collect()
        return [n for n, binary in enumerate(binaries) if binary()]

    def drop(rank, capturing=False):
        """Each rank needs its own binary."""
        with mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: capturing):
            kernel.dropout(torch.zeros([3] * rank)[(slice(2),) * rank], 0.1, seed)
        return loaded()

    def noted(*arguments, **options):
        binaries.append(weakref.ref(binary := compile_(*arguments, **options)))
        return binary

    seed = torch.tensor(1)
    with driver.card("sm_90"), driver.counted(most=2):
        compile_ = triton.compile
        with (
            mock.patch.object(triton, "compile", noted),
            mock.patch.object(torch.cuda, "is_initialized", lambda: True),
            mock.patch.object(torch.cuda, "synchronize", lambda device: waits.append(loaded())),
        ):
            steps = {"with scripts": [drop(n, capturing=n == 2) for n in range(2, 6)][-1]}
            script._scripts.clear()
            steps["without"] = loaded()
            steps["while capturing"] = drop(6, capturing=True)
            steps["afterwards"] = drop(7)
    return steps | {"waits": waits}


def report(kind):
    options = {"with_plain": False} if kind == "shipped" else {}
    return list(getattr(compiler_report, kind)("sm_90", **options))


def compilations():
    return launching.compilations()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
