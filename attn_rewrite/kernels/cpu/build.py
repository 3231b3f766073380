"""From a variant to LLVM's IR, and on to machine code."""

from functools import cached_property, lru_cache

import torch
from llvmlite import ir

from attn_rewrite.kernels.cpu import blocks, rows
from attn_rewrite.kernels.cpu import language as ll
from attn_rewrite.kernels.cpu.arguments import Call, Variant
from attn_rewrite.kernels.cpu.scratch import LINE, Memory
from attn_rewrite.kernels.cpu.target import Executable
from attn_rewrite.kernels.cpu.task import tasks

_NAME = "attention"


class Build:
    """One function, `(thread, unused, arguments)`, as PyTorch's thread pool calls it."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        module, memory = generate(variant)
        self.fixed_bytes, self.slot_bytes = memory.fixed.size, memory.slot_size
        self._module: ir.Module | None = module

    @cached_property
    def executable(self) -> Executable:
        """Compiled on first use. The IR is then dropped, as it is far larger than the code."""
        module, self._module = self._module or generate(self.variant)[0], None
        return Executable(module, _NAME, self.variant.target)


def generate(variant: Variant) -> tuple[ir.Module, Memory]:
    """The kernel's IR, and the scratch memory that it lays out."""
    module, index = ir.Module(), ll.type_of(ll.I64)
    layout = rows if variant.by_rows else blocks
    with ll.function(module, _NAME, [index, index, ll.POINTER]) as function:
        thread = ll.Value(function.args[0], ll.I64)
        call = Call(variant, ll.Array(function.args[2], ll.I64))
        base = call.scratch.address + thread * call.scratch.total
        memory = Memory(ll.array_at((base + (LINE - 1)) & -LINE, torch.uint8), call.scratch)
        for task in tasks(call, thread):
            (layout.Backward if variant.backward else layout.Forward)(task, memory).run()
    return module, memory


build = lru_cache(512)(Build)
