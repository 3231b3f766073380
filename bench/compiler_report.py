"""What the compiler makes of the Triton kernels. Needs no GPU.

    python -m bench.compiler_report [--family sm_90] [--variants | --widths]

The main loop is the one over full blocks. `plain` is the same loop in a minimal kernel with the
same tiles, which has no masks, strides or ragged edges.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from tabulate import tabulate

from attn_rewrite.kernels.problem import Problem
from attn_rewrite.kernels.triton import hazards, tiles
from attn_rewrite.kernels.triton.arguments import Plan
from attn_rewrite.kernels.triton.tiles import Role
from bench.variants import VARIANTS, problem_of
from tests.kernels import driver

LENGTH = 4096
KERNELS: dict[str, Role] = {"attend": "forward", "query_gradients": "dq", "key_gradients": "dkv"}


class Figures(NamedTuple):
    registers: int
    spilled: int  # bytes of stack for each thread
    shared: int
    product: str  # the main loop's tensor-core instruction
    loads: str  # how it fetches its blocks
    instructions: int
    loop_spills: int  # local loads and stores in it
    mask_ops: int  # its comparisons and selects of whole tiles


@triton.jit
def plain(
    a, b, c, d, out, rows, length,
    ROLE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """The textbook loop of each kernel: it holds blocks of `a` and `b`, and walks `c` and `d`."""
    own = tl.program_id(0) * OWN + tl.arange(0, OWN)
    held = own[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    x, y = tl.load(a + held), tl.load(b + held)
    maximum, total = tl.load(rows + own), tl.load(rows + length + own)
    acc, second = tl.zeros((OWN, WIDTH), tl.float32), tl.zeros((OWN, WIDTH), tl.float32)
    for start in range(0, length, STEP):
        step = start + tl.arange(0, STEP)
        walked = step[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
        u, w = tl.load(c + walked), tl.load(d + walked)
        s = tl.dot(x, tl.trans(u), input_precision=PRECISION)
        if ROLE == "forward":
            top = tl.maximum(maximum, tl.max(s, 1) * 0.18)
            p, decay = tl.exp2(s * 0.18 - top[:, None]), tl.exp2(maximum - top)
            maximum, total = top, total * decay + tl.sum(p, 1)
            acc = tl.dot(p.to(w.dtype), w, acc * decay[:, None], input_precision=PRECISION)
        else:
            dp = tl.dot(y, tl.trans(w), input_precision=PRECISION)
            if ROLE == "dq":
                ds = tl.exp2(s * 0.18 - maximum[:, None]) * (dp - total[:, None])
            else:
                p = tl.exp2(s * 0.18 - tl.load(rows + step)[None, :])
                ds = p * (dp - tl.load(rows + length + step)[None, :])
                second = tl.dot(p.to(w.dtype), w, second, input_precision=PRECISION)
            acc = tl.dot(ds.to(u.dtype), u, acc, input_precision=PRECISION)
    tl.store(out + held, (acc + second) / total[:, None])


def _usage(kernel: Any) -> dict[str, str]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))


def main_loop(kernel: Any) -> list[str]:
    """The machine instructions of the first innermost loop that uses the tensor cores."""
    code = hazards.parse(hazards.disassembly(kernel))
    for last in code:
        if last.op.startswith("BRA") and (first := last.target) < last.address:
            loop = [str(x) for x in code if first <= x.address <= last.address]
            if any(re.match(r"\w*MMA", line) for line in loop):
                return loop
    return []


def _mask_ops(kernel: Any) -> int:
    loops = re.finditer(r"^( +)\S.*scf\.for.*\n((?:\1 .*\n)+)", kernel.asm["ttir"], re.MULTILINE)
    body = next(loop[2] for loop in loops if "tt.dot" in loop[2])
    while inner := re.search(r"^( +)\S.*scf\.for.*\n((?:\1 .*\n)+)", body, re.MULTILINE):
        body = inner[2]
    return len(re.findall(r"arith\.(?:select|cmp).*tensor<(?!1x)\d+x(?!1x)\d+x", body))


def figures(kernel: Any) -> Figures:
    usage = _usage(kernel)
    loop = main_loop(kernel)
    text = "\n".join(loop)
    if "UTMALDG" in text:
        loads = "TMA"
    elif re.search(r"LDGSTS\S*\.128", text):
        loads = "async 16 B"
    else:
        loads = "16 B" if re.search(r"LDG\S*\.128", text) else "narrow"
    return Figures(
        int(usage["REG"]),
        int(usage["STACK"]),
        kernel.metadata.shared,
        "tcgen05" if "UTC" in text else "wgmma" if "HGMMA" in text else "mma",
        loads,
        len(loop),
        len(re.findall(r"\b(?:LDL|STL)\b", text)),
        _mask_ops(kernel),
    )


def plain_instructions(family: str, role: Role, plan: Plan, q: torch.Tensor) -> int:
    arguments = (*[q] * 5, torch.empty(16), LENGTH, role, plan.own, plan.step, plan.width)
    with driver.card(family):
        options = {"num_warps": plan.warps, "num_stages": plan.stages}
        return len(main_loop(plain.warmup(*arguments, plan.precision, grid=(1,), **options)))


def launched(
    problem: Problem, family: str, wanted: tuple[int, ...] = ()
) -> Iterator[tuple[Role, Any, Plan]]:
    """The kernel that would run in each role."""
    attempts = [x for x in driver.attempts_at(problem, family, wanted) if not x.refusal]
    last = {KERNELS[x.binary.name]: x for x in attempts if x.binary.name in KERNELS}
    return ((role, x.binary, x.plan) for role, x in last.items())


def _label(plan: Plan) -> str:
    return str(tiles.Tiles(plan.own, plan.step, plan.stages, plan.warps, plan.registers))


def shipped(family: str, with_plain: bool = True) -> Iterator[dict[str, object]]:
    for itemsize, width in tiles.TABLE[family]:
        dtype = torch.bfloat16 if itemsize == 2 else torch.float32
        problem = problem_of("causal", dtype, width, LENGTH, "cpu")
        for role, kernel, plan in launched(problem, family):
            row = {"type": str(dtype).removeprefix("torch."), "width": width, "kernel": role}
            row |= {"tiles": _label(plan), **figures(kernel)._asdict()}
            if with_plain:
                row["plain"] = plain_instructions(family, role, plan, problem.q)
            yield row


def variants(family: str) -> Iterator[dict[str, object]]:
    for name, variant in VARIANTS.items():
        for width in 64, 128:
            problem = problem_of(name, torch.bfloat16, width, LENGTH, "cpu")
            for role, kernel, _ in launched(problem, family, variant.wanted):
                yield {"variant": name, "width": width, "kernel": role, **figures(kernel)._asdict()}


def widths(family: str) -> Iterator[dict[str, object]]:
    """Rows of whole 16-byte vectors but not of 16 numbers, too short for descriptors."""
    for width in 40, 72:
        for role, kernel, _ in launched(
            problem_of("causal", torch.bfloat16, width, 999, "cpu"), family
        ):
            yield {"width": width, "kernel": role, **figures(kernel)._asdict()}


def main() -> None:
    parser = argparse.ArgumentParser(description="What the compiler makes of the Triton kernels.")
    parser.add_argument("--family", choices=tiles.TABLE, default="sm_90")
    parser.set_defaults(rows=shipped)
    for rows, what in (variants, "masks, biases and dropout"), (widths, "head widths 40 and 72"):
        parser.add_argument(
            f"--{rows.__name__}", dest="rows", action="store_const", const=rows, help=what
        )
    options = parser.parse_args()
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        sys.exit("Unset TRITON_INTERPRET: this report compiles the kernels.")
    print(f"{options.family}, Triton {triton.__version__}\n")
    print(tabulate(list(options.rows(options.family)), headers="keys", tablefmt="github"))


if __name__ == "__main__":
    main()
