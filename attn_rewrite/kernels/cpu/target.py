"""The processor to compile for, and compiling for it."""

import contextlib
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding as llvm

from attn_rewrite.internals import locks, threads

_lock = locks.fork_safe_lock()  # LLVM's default context is not thread-safe
# llvmlite takes this one for each call, also to free a kernel, which any thread may do.
with contextlib.suppress(AttributeError):  # it is private
    locks.make_forks_wait_for(llvm.ffi.lib._lock._lock)


class Target(NamedTuple):
    triple: str
    processor: str
    features: frozenset[str]
    lacks: frozenset[str] = frozenset()  # a virtual machine may hide what the name implies

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_supported(self) -> bool:
        vectors = self.triple.startswith("x86_64") and self.features >= {"avx2", "fma", "f16c"}
        return (vectors or self.is_arm) and "windows" not in self.triple

    @property
    def lanes(self) -> int:
        """The float32s in a vector register."""
        return 4 if self.is_arm else 16 if "avx512bw" in self.features else 8

    @property
    def registers(self) -> int:
        return 16 if self.lanes == 8 else 32

    @property
    def bfloat16_dot(self) -> str | None:
        """The intrinsic that adds the products of two pairs of bfloat16s to each float32."""
        if self.is_arm:
            return "llvm.aarch64.neon.bfdot.v4f32.v8bf16" if "bf16" in self.features else None
        return "llvm.x86.avx512bf16.dpbf16ps.512" if "avx512bf16" in self.features else None


@cache
def host() -> Target:
    flags: dict[str, bool] = {}
    with contextlib.suppress(RuntimeError):  # on a Mac, the processor's name must do
        flags = llvm.get_host_cpu_features()
    features = frozenset(filter(flags.get, flags))
    return Target(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), features, frozenset(flags) - features
    )


class Executable:
    """Machine code, which lives as long as this object."""

    def __init__(self, module: Any, name: str, target: Target) -> None:
        with _lock:
            self._engine = llvm.create_mcjit_compiler(*_optimised(module, target))
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address(name)

    def run(self, shares: int, arguments: int) -> None:
        """Call it on PyTorch's threads. It stays alive meanwhile, even if its cache drops it."""
        threads.run(self.address, shares, arguments)


def assembly(module: Any, target: Target) -> str:
    with _lock:
        optimised, machine = _optimised(module, target)
        return machine.emit_assembly(optimised)


def _optimised(module: Any, target: Target) -> tuple[Any, Any]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    flags = [*(f"-{name}" for name in target.lacks), *(f"+{name}" for name in target.features)]
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.processor, ",".join(flags), opt=2, jit=True
    )
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    # The code is vectorised and unrolled as written.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    return parsed, machine
