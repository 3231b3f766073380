"""Compiles kernels for real cards. A script, as it cannot share a process with the interpreter.

    python -m tests.kernels.compilation JOB [ARGUMENT...]

It prints JSON.
"""

import json
import sys
from dataclasses import replace

import torch

from attn_rewrite.kernels.triton import offline, tiles
from tests.kernels import operations
from tests.kernels.cases import CASES


def _describe(kernels):
    return [(kernel.name, kernel.metadata.shared, kernel.hash) for kernel in kernels]


def shipped(family):
    """Each entry of the tile tables, on a causal problem. 512 is too short for descriptors."""
    kernels = []
    for itemsize, width in tiles.TABLE[family]:
        dtype = torch.bfloat16 if itemsize == 2 else torch.float32
        for n in (512, 2048) if family == "sm_90" and itemsize == 2 else (512,):
            case = replace(CASES["causal"], batch=(4, 16), queries=n, keys=n, dtype=dtype)
            problem = replace(case, width=width, value_width=width).problem("meta")
            kernels += offline.compile_problem(problem, family)
    return _describe(kernels)


def cases(family, stretch, *names):
    kernels = []
    for name in names:
        case = CASES[name]
        problem = case.problem("meta", int(stretch))
        kernels += offline.compile_problem(problem, family, case.wanted)
    return _describe(kernels)


def every_operation(family):
    kernels = []
    for dtype, values in operations.VALUES.items():
        values = torch.tensor(values, dtype=dtype)
        for expr in operations.expressions(dtype):
            arguments = operations.arguments(expr, values)
            kernels.append(offline.compile_only(operations.apply, family, *arguments))
    return _describe(kernels)


if __name__ == "__main__":
    job = {job.__name__: job for job in (shipped, cases, every_operation)}[sys.argv[1]]
    print(json.dumps(job(*sys.argv[2:])))
