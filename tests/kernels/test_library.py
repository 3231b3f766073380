"""The registered ops. Exported programs store their names and schemas."""

from pathlib import Path

import torch

import attn_rewrite.kernels.dropout

SITE = (
    "str kernel, str spec, Tensor q, Tensor k, Tensor v, Tensor? sink, "
    "Tensor[] operands, SymInt[] sizes, int[] layout"
)
REGION = "str program, Tensor[] inputs, SymInt[] sizes, int budget"
SCHEMAS = {
    f"attention({SITE}) -> Tensor",
    f"attention_forward({SITE}) -> (Tensor, Tensor)",
    f"attention_backward({SITE}, Tensor out, Tensor statistics, Tensor grad_out, int[] wanted)"
    " -> Tensor[]",
    "block_map(str spec, Tensor?[] operands, SymInt[] sizes, SymInt[] shape, Device device)"
    " -> Tensor",
    f"chunked({REGION}) -> Tensor",
    f"chunked_forward({REGION}) -> Tensor",
    f"chunked_backward({REGION}, Tensor grad, int[] wanted) -> Tensor[]",
    "dropout(Tensor input, float p, bool train, Tensor seed) -> Tensor",
    "dropout.Tensor(Tensor input, Tensor p, bool train, Tensor seed) -> Tensor",
    "snapshot(Tensor x) -> Tensor",
    "snapshot_forward(Tensor x) -> Tensor",
    "unchanged(Tensor x, Tensor checksum, Tensor grad) -> Tensor",
    "watch(Tensor result, Tensor x) -> Tensor",
    "watch_forward(Tensor result, Tensor x) -> (Tensor, Tensor)",
}


def test_the_schemas_are_those_that_saved_programs_hold():
    defined = {
        str(x) for x in torch._C._jit_get_all_schemas() if x.name.startswith("attn_rewrite::")
    }
    assert defined == {f"attn_rewrite::{schema}" for schema in SCHEMAS}


def test_one_module_registers_them():
    files = Path(attn_rewrite.__file__).parent.rglob("*.py")
    users = {path.name for path in files if "torch.library" in path.read_text()}
    assert users == {"library.py", "hollow.py"}  # which adds a kernel to one of ATen's ops
