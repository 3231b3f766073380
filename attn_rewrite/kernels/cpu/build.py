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
        self.variant, self.module = variant, ir.Module()
        layout = rows if variant.by_rows else blocks
        index = ll.type_of(ll.I64)
        with ll.function(self.module, _NAME, [index, index, ll.POINTER]) as function:
            thread = ll.Value(function.args[0], ll.I64)
            call = Call(variant, ll.Array(function.args[2], ll.I64))
            base = call.scratch.address + thread * call.scratch.total
            memory = Memory(ll.array_at((base + (LINE - 1)) & -LINE, torch.uint8), call.scratch)
            for task in tasks(call, thread):
                (layout.Backward if variant.backward else layout.Forward)(task, memory).run()
        self.fixed_bytes, self.slot_bytes = memory.fixed.size, memory.slot_size

    @cached_property
    def executable(self) -> Executable:
        return Executable(self.module, _NAME, self.variant.target)


build = lru_cache(512)(Build)
