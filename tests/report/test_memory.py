import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from attn_rewrite.inspection.capture import Capture
from attn_rewrite.inspection.runs import measured, predicted
from attn_rewrite.inspection.workload import Workload
from attn_rewrite.options import Options
from attn_rewrite.report.memory.measure import measure
from examples.standard_attention import StandardAttention

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def standard():
    return StandardAttention(128, 4), torch.randn(4, 512, 128)


def half_precision():
    return StandardAttention(128, 4).bfloat16(), torch.randn(4, 512, 128).bfloat16()


def encoder_layer():
    return nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), torch.randn(4, 512, 128)


def from_transformers(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 99}
    config = transformers.AutoConfig.for_model(
        name, use_cache=False, intermediate_size=256, **sizes
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    return model, torch.randint(99, (4, 512))


def gpt2():
    return from_transformers("gpt2")


def bert():
    return from_transformers("bert")


@pytest.mark.parametrize("device", DEVICES)
def test_a_measured_peak_counts_what_is_held_at_once(device):
    def run():
        held = torch.empty(2**20, dtype=torch.uint8, device=device)
        for _ in range(3):
            torch.empty(2**19, dtype=torch.uint8, device=device)
        return held

    assert measure(run, torch.device(device))[0] == 2**20 + 2**19


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("train", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("make", [standard, half_precision, encoder_layer, gpt2, bert])
@pytest.mark.slow
def test_predictions_are_within_a_tenth(make, train, device):
    model, x = make()
    x = torch.cat([x] * 8) if device == "cuda" else x  # its libraries take a few MB at any size
    workload = Workload(model, (x,), {}, torch.device(device), train, mode=train)
    before = measured(workload).peak
    after = measured(workload, Capture(Options(verify=False))).peak
    assert predicted(workload, device).peak == pytest.approx(before, rel=0.1)
    assert predicted(workload, device, Capture(Options())).peak == pytest.approx(after, rel=0.1)


def test_a_gpu_keeps_a_byte_of_dropout_mask_where_the_cpu_keeps_a_float():
    def kept_by_a_layer(device):
        """The last layer's backward sets the peak, and those before it add what they keep."""
        stacks = (nn.Sequential(*(standard()[0] for _ in range(n))) for n in (2, 3))
        two, three = (
            predicted(Workload(stack, standard()[1:], {}, CPU, train=True, mode=True), device).peak
            for stack in stacks
        )
        return three - two

    difference = kept_by_a_layer("cpu") - kept_by_a_layer("cuda")
    assert difference == pytest.approx(3 * 4 * 4 * 512 * 512, rel=0.01)


def test_checkpoints_still_save_memory_after_the_rewrite():
    layers = nn.Sequential(*(StandardAttention(32, 2, dropout=0) for _ in range(4)))

    def checkpointed(x):
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    plain, saving = (
        measured(Workload(model, (torch.randn(4, 256, 32),), {}, CPU, True), Capture(Options()))
        for model in (layers, checkpointed)
    )
    assert len(saving.sites) == 4 and saving.peak < 0.8 * plain.peak
