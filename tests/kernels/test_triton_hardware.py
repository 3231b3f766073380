"""The interpreter, taught two things that a card does: fused multiply-adds, and cutting to TF32."""

import math

import numpy as np
import pytest
import torch

import attn_rewrite
from tests.support import Compiled, qkv

interpreter = pytest.importorskip("triton.runtime.interpreter")
from attn_rewrite.kernels.triton import compiled, flash, hazards, launch  # noqa: E402

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the card does these itself"),
    pytest.mark.usefixtures("small_tiles", "quick_interpreter"),
]
Builder = interpreter.InterpreterBuilder


@pytest.fixture
def contracting(monkeypatch):
    """Where a kernel is compiled to allow it, a product stays exact for the next subtraction."""
    multiply, subtract = Builder.create_fmul, Builder.create_fsub

    def product(self, a, b):
        result = multiply(self, a, b)
        result.exact = a.data.astype(np.float64) * b.data
        return result

    def difference(self, a, b):
        result = subtract(self, a, b)
        if compiled._OPTIONS["enable_fp_fusion"] and hasattr(a, "exact"):
            result.data = (a.exact - b.data).astype(result.data.dtype)
        return result

    monkeypatch.setattr(Builder, "create_fmul", product)
    monkeypatch.setattr(Builder, "create_fsub", difference)


@pytest.mark.parametrize("allowed", [False, True])
def test_left_padding_scaled_after_its_mask(allowed, contracting, monkeypatch):
    def attention(q, k, v, mask):
        return ((q @ k.mT + mask) * 80**-0.5).softmax(-1) @ v

    monkeypatch.setitem(compiled._OPTIONS, "enable_fp_fusion", allowed)
    mask = torch.full((32, 32), torch.finfo(torch.float32).min).triu(1)
    mask[:, :3] = mask.min()
    fused, args = Compiled(attention, kernel="triton", verify=False), qkv(32, batch=(1,))
    if not allowed:
        assert fused.matches_eager(*args, mask).sites[0].kernel == "triton"
        return
    with pytest.raises(AssertionError):  # so the emulation does show the fault
        fused.matches_eager(*args, mask)


def test_tf32_is_rounded_as_cublas_rounds_it(monkeypatch):
    dot = Builder.create_dot

    def cutting(self, a, b, *rest):
        bits = (np.ascontiguousarray(x.data).view(np.int32) & -(2**13) for x in (a, b))
        a, b = (interpreter.TensorHandle(x.view(np.float32), a.dtype) for x in bits)
        return dot(self, a, b, *rest)

    monkeypatch.setattr(Builder, "create_dot", cutting)
    for module in flash, launch:
        monkeypatch.setattr(module, "allows_tf32", lambda: True)
    q, k, v = (x.detach() for x in qkv(32, batch=(1,), width=16))
    v = v.abs() + 1  # cutting would make every result too small, by about 2**-11
    got = attn_rewrite.flash_attention(q, k, v, kernel="triton")
    errors = got / ((q @ k.mT / 4).softmax(-1) @ v) - 1
    assert errors.abs().max() > 1e-5
    assert math.fabs(errors.mean()) < 2**-14


LISTING = """
/*0000*/ UMOV UR4, 0x400 ;
/*0010*/ UMOV UR5, 0x0 ;
/*0020*/ {} ;
/*0030*/ UMOV UR7, 0x0 ;
/*0040*/ HGMMA.64x16x16.F32 R24, R8, gdesc[UR4], RZ, !UPT, gsb0 ;
/*0050*/ {} ;
/*0060*/ MOV R9, RZ ;
/*0070*/ EXIT ;
"""
WRITE, WAIT = "UMOV UR6, 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x0"


@pytest.mark.parametrize(
    ("lines", "fault"),
    [((WRITE, WAIT), ""), (("NOP", WAIT), "reads UR6"), ((WRITE, "NOP"), "overwrites R9")],
)
def test_the_scan_of_machine_code(lines, fault):
    found = list(hazards.faults(hazards.parse(LISTING.format(*lines))))
    assert [fault in x for x in found] == [True] * bool(fault)
