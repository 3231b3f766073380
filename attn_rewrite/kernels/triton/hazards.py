"""Reading Hopper machine code for faults of the assembler, before it can run.

ptxas 12.8 may build a `wgmma`'s address from uniform registers that nothing has written, where
narrow keys and values of unequal widths take turns in one piece of shared memory. An illegal
address ends the process, so verification would come too late. A `wgmma` also reads its register
operand after it is issued, and that must not be overwritten until it has been waited for.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import triton
from triton.runtime.cache import get_cache_manager

Fact = TypeVar("Fact")

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([\w.]+) ?([^;]*);")
_PREDICATE = re.compile(r"!?U?P[T\d]")
# These only read their first register.
_READERS = re.compile(r"\w*SETP|U?PLOP|R2P|R2UP|RED\b|REDG|RET|BAR|BRX|WARPSYNC|NANOSLEEP|FCHK")
_VERDICT = "hazards-1.txt"  # beside the binary in Triton's cache; numbered for this file's rules


class MiscompiledError(RuntimeError):
    """The assembler made a kernel that must not run."""


class Instruction(NamedTuple):
    address: int
    guarded: bool
    op: str
    operands: tuple[str, ...]

    @property
    def target(self) -> int:
        """Where a branch goes."""
        return int(self.operands[-1].split()[-1], 16)

    def __str__(self) -> str:
        return f"{self.op} {', '.join(self.operands)}"


def check(binary: Any) -> None:
    if binary.metadata.target.arch != 90 or "wgmma" not in binary.asm["ptx"]:
        return
    cache = get_cache_manager(binary.hash)
    saved = cache.get_file(_VERDICT)
    if saved is None:
        saved = cache.put("\n".join(faults(parse(disassembly(binary)))), _VERDICT, binary=False)
    if verdict := Path(saved).read_text():
        raise MiscompiledError(f"ptxas miscompiled {binary.name}: {verdict}")


def disassembly(binary: Any) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.PIPE)


def parse(listing: str) -> list[Instruction]:
    """With each label replaced by its address."""
    labels = dict(re.findall(r"^(\S+):\n(?:\S+:\n)*\s+/\*(\w+)\*/", listing, re.MULTILINE))
    listing = re.sub(r"`\((\S+)\)", lambda label: f"0x{labels.get(label[1], 0)}", listing)
    return [
        Instruction(int(address, 16), bool(guard), op, tuple(map(str.strip, rest.split(","))))
        for address, guard, op, rest in _LINE.findall(listing.replace(".reuse", ""))
    ]


def faults(code: Sequence[Instruction]) -> Iterator[str]:
    writes = [_written(instruction) for instruction in code]

    def still_unwritten(n: int, registers: frozenset[str]) -> frozenset[str]:
        return registers - writes[n] if registers & writes[n] else registers

    def still_in_use(n: int, uses: frozenset[tuple[str, int]]) -> frozenset[tuple[str, int]]:
        """Each register comes with the number of `wgmma` groups closed since it was handed over."""
        _, _, op, operands = code[n]
        if op.startswith("HGMMA"):
            uses |= {(register, 0) for register in _run(operands[1], 4)}
            if operands[-1].startswith("gsb"):
                return frozenset((register, min(age + 1, 8)) for register, age in uses)
        elif op.startswith("WARPGROUP.DEPBAR"):  # waits for all but so many of the latest groups
            return frozenset(use for use in uses if use[1] <= int(operands[-1], 16))
        return uses

    for n, unwritten in _flow(code, frozenset(_run("UR0", 63)), still_unwritten).items():
        if unwritten and (found := unwritten & _uniform_reads(code[n], writes[n])):
            yield f"`{code[n]}` reads {min(found)}, which nothing has written"
    for n, uses in _flow(code, frozenset(), still_in_use).items():
        if found := frozenset(register for register, _ in uses) & writes[n]:
            yield f"`{code[n]}` overwrites {min(found)}, which a wgmma is reading"


def _flow(
    code: Sequence[Instruction],
    start: frozenset[Fact],
    after: Callable[[int, frozenset[Fact]], frozenset[Fact]],
) -> dict[int, frozenset[Fact]]:
    """For each reachable instruction, what holds before it along some path."""
    numbers = {instruction.address: n for n, instruction in enumerate(code)}
    before, pending = {0: start}, [0]
    while pending:
        n = pending.pop()
        _, guarded, op, operands = code[n]
        jumps, facts = op.startswith("BRA"), after(n, before[n])
        ends = op in ("EXIT", "BRA") and len(operands) == 1 and not guarded
        following = [numbers[code[n].target]] if jumps else []
        for successor in following if ends or n + 1 == len(code) else [n + 1, *following]:
            if successor not in before or not facts <= before[successor]:
                before[successor] = facts | before.get(successor, frozenset())
                pending.append(successor)
    return before


def _run(operand: str, count: int) -> list[str]:
    """`count` consecutive registers from `operand`, if it is one."""
    found = re.fullmatch(r"(U?R)(\d+)", operand)
    return [f"{found[1]}{int(found[2]) + n}" for n in range(count)] if found else []


def _written(instruction: Instruction) -> frozenset[str]:
    op = instruction.op
    result = next((x for x in instruction.operands if not _PREDICATE.fullmatch(x)), "")
    if product := re.match(r"HGMMA\.64x(\d+)", op):
        count = int(product[1]) // 2
    elif re.search(r"\.128|^LDSM.*\.4$", op):
        count = 4
    else:
        count = 2 if re.search(r"\.64|\.WIDE|^LDSM.*\.2$|^CS2R$", op) else 1
    return frozenset(() if _READERS.match(op) else _run(result, count))


def _uniform_reads(instruction: Instruction, written: frozenset[str]) -> set[str]:
    operands = instruction.operands
    if instruction.op.startswith("HGMMA"):  # two addresses, of which a register replaces the first
        base = re.search(r"gdesc\[(UR\d+)", str(instruction))
        return set(_run(base[1], 4)[2 if _run(operands[1], 1) else 0 :]) if base else set()
    named = re.findall(r"UR\d+", str(instruction))
    return set(named[1:] if named and named[0] in written else named)
