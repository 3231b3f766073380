"""What the compiler makes of the Triton kernels. Needs no GPU.

    python -m bench.compiler_report [--family sm_90] [--variants]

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
from attn_rewrite.kernels.triton import offline, tiles
from attn_rewrite.kernels.triton.tiles import Role, Tiles
from bench.tune import VARIANTS, label, problem_of, shipped_tiles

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


def _cuobjdump(kernel: Any, flag: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        return subprocess.check_output([tool, flag, file.name], text=True, stderr=subprocess.PIPE)


def main_loop(kernel: Any) -> list[str]:
    """The machine instructions of the first innermost loop that uses the tensor cores."""
    listing = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", _cuobjdump(kernel, "-sass"))
    code = {int(address, 16): text for address, text in listing}
    for end, text in code.items():
        if (jump := re.search(r"BRA.* 0x([0-9a-f]+)", text)) and int(jump[1], 16) < end:
            loop = [code[address] for address in range(int(jump[1], 16), end + 1, 16)]
            if any("MMA" in line for line in loop):
                return loop
    return []


def _mask_ops(kernel: Any) -> int:
    loops = re.finditer(r"^( +)\S.*scf\.for.*\n((?:\1 .*\n)+)", kernel.asm["ttir"], re.MULTILINE)
    body = next(loop[2] for loop in loops if "tt.dot" in loop[2])
    while inner := re.search(r"^( +)\S.*scf\.for.*\n((?:\1 .*\n)+)", body, re.MULTILINE):
        body = inner[2]
    return len(re.findall(r"arith\.(?:select|cmp).*tensor<(?!1x)\d+x(?!1x)\d+x", body))


def figures(kernel: Any) -> Figures:
    usage = dict(re.findall(r"(REG|STACK):(\d+)", _cuobjdump(kernel, "-res-usage")))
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
        "wgmma" if "HGMMA" in text else "mma",
        loads,
        len(loop),
        len(re.findall(r"\b(?:LDL|STL)\b", text)),
        _mask_ops(kernel),
    )


def plain_instructions(family: str, role: Role, chosen: Tiles, q: torch.Tensor) -> int:
    precision = "tf32x3" if q.dtype == torch.float32 else "tf32"
    arguments = (q, q, q, q, q, q.float(), LENGTH, role, *chosen[:2], q.shape[-1], precision)
    options = {"num_warps": chosen.warps, "num_stages": chosen.stages}
    return len(main_loop(offline.compile_only(plain, family, *arguments, **options)))


def compiled(problem: Problem, family: str, wanted: tuple[int, ...]) -> dict[Role, Any]:
    """The kernel that would run in each role: the last one tried."""
    kernels = offline.compile_problem(problem, family, wanted)
    return {KERNELS[kernel.name]: kernel for kernel in kernels if kernel.name in KERNELS}


def shipped(family: str) -> Iterator[dict[str, object]]:
    for itemsize, width in tiles.TABLE[family]:
        dtype = torch.bfloat16 if itemsize == 2 else torch.float32
        problem = problem_of("causal", dtype, width, LENGTH, "meta")
        for role, kernel in compiled(problem, family, ()).items():
            chosen = shipped_tiles(family, role, dtype, width)
            yield {
                "type": str(dtype).removeprefix("torch."),
                "width": width,
                "kernel": role,
                "tiles": label(chosen),
                **figures(kernel)._asdict(),
                "plain": plain_instructions(family, role, chosen, problem.q),
            }


def variants(family: str) -> Iterator[dict[str, object]]:
    for name, variant in VARIANTS.items():
        for width in 64, 128:
            problem = problem_of(name, torch.bfloat16, width, LENGTH, "meta")
            for role, kernel in compiled(problem, family, variant.wanted).items():
                yield {"variant": name, "width": width, "kernel": role, **figures(kernel)._asdict()}


def main() -> None:
    parser = argparse.ArgumentParser(description="What the compiler makes of the Triton kernels.")
    parser.add_argument("--family", choices=tiles.TABLE, default="sm_90")
    parser.add_argument("--variants", action="store_true", help="masks, biases and dropout")
    options = parser.parse_args()
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        sys.exit("Unset TRITON_INTERPRET: this report compiles the kernels.")
    rows = (variants if options.variants else shipped)(options.family)
    print(f"{options.family}, Triton {triton.__version__}, length {LENGTH}\n")
    print(tabulate(list(rows), headers="keys", tablefmt="github"))


if __name__ == "__main__":
    main()
