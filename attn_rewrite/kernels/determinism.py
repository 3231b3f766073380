"""Following `torch.use_deterministic_algorithms` in a kernel that adds atomically."""

from collections.abc import Sequence

from torch import Tensor

from attn_rewrite.internals.switches import is_deterministic
from attn_rewrite.kernels.kernel import Kernel
from attn_rewrite.kernels.problem import Gradients, Problem
from attn_rewrite.kernels.tiled import kernel as tiled


def without_atomics_on_request(kernel: Kernel) -> Kernel:
    """`kernel`, except that under the switch `tiled` runs a backward with operands' gradients.

    Only those are added atomically. `tiled` reads nothing that forward left, so the switch may
    change in between. As with PyTorch's operators that have a repeatable form, `warn_only` takes
    that form too, and warns of nothing.
    """

    def backward(
        problem: Problem, out: Tensor, statistics: Tensor, grad_out: Tensor, wanted: Sequence[int]
    ) -> Gradients:
        chosen = tiled.KERNEL if wanted and is_deterministic() else kernel
        return chosen.backward(problem, out, statistics, grad_out, wanted)

    def workspace(problem: Problem, grad_out: Tensor | None, wanted: Sequence[int]) -> int:
        chosen = tiled.KERNEL if wanted and is_deterministic() else kernel
        return chosen.workspace(problem, grad_out, wanted)

    return kernel._replace(backward=backward, workspace=workspace)
