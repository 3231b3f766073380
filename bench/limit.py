"""The most arithmetic that a device can do, measured."""

import time

import torch

STEPS, CHAINS = 2**22, 12  # so many independent sums hide the instruction's latency


def multiply_add_limit(dtype: torch.dtype) -> float:
    """In TFLOP/s: every thread issues the CPU kernel's multiply-add on registers alone."""
    from llvmlite import ir

    from attn_rewrite.internals import threads
    from attn_rewrite.kernels.cpu import language as ll
    from attn_rewrite.kernels.cpu.target import Executable, host
    from attn_rewrite.kernels.cpu.tiles import Multiplier

    target, module, index = host(), ir.Module(), ll.type_of(ll.I64)
    unit = Multiplier(target, 2 if dtype == torch.bfloat16 and target.bfloat16_dot else 1)
    with ll.function(module, "spin", [index, index, ll.POINTER]) as function:
        rows = ll.Array(function.args[2], ll.F32, (target.lanes, 1))
        factor, *starts = (rows[n].load(target.lanes) for n in range(1 + CHAINS))
        sums = [ll.Variable(x) for x in starts]
        for _ in ll.loop(STEPS):
            for total in sums:
                total.set(unit.add_product(total.get(), factor, factor))
        for n, total in enumerate(sums, start=1):
            rows[n].store(total.get())
    spin, count = Executable(module, "spin", target), torch.get_num_threads()
    numbers, times = torch.zeros(1 + CHAINS, target.lanes), []
    for _ in range(20):
        start = time.perf_counter()
        threads.run(spin.address, count, numbers.data_ptr())
        times.append(time.perf_counter() - start)
    return 2 * unit.pack * target.lanes * CHAINS * STEPS * count / min(times) / 1e12
