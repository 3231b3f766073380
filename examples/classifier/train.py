"""Train one classifier with standard, flash or LogSparse attention.

    python examples/classifier/train.py examples/classifier/small.yaml

The model is the same source for all three. Only the compile call differs.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import configuration
import data
import torch
import torch.nn.functional as F
import yaml
from model import Classifier
from tabulate import tabulate
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

from attn_rewrite.report.memory.measure import measure

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compiled(model: Classifier, attention_type: str, compiler: str) -> Callable[[Tensor], Tensor]:
    if attention_type == "standard":
        return model
    approximate = "logsparse" if attention_type == "logsparse" else None
    options = {"approximate": approximate, "compiler": compiler}
    return torch.compile(model, backend="attn_rewrite", options=options)


def train(attention_type: str, config: dict[str, Any], examples: list[TensorDataset]) -> list[Any]:
    torch.manual_seed(0)
    settings = config["training"]
    sizes = {k: x for k, x in config["model"].items() if k not in ("name", "attention_type")}
    classes = 1 + max(int(split.tensors[1].max()) for split in examples)
    model = Classifier(config["data"]["vocab_size"], settings["max_seq_len"], classes, **sizes)
    forward = compiled(model.to(DEVICE), attention_type, settings["compiler"])

    def logits(input_ids: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, settings.get("mixed_precision") == "bf16"):
            return forward(input_ids.to(DEVICE)).float()

    def backpropagate(input_ids: Tensor, labels: Tensor, share: float = 1.0) -> float:
        loss = F.cross_entropy(logits(input_ids), labels.to(DEVICE))
        (loss * share).backward()
        return loss.item()

    # A step takes several batches, and adds up their gradients.
    batch = settings["batch_size"]
    steps = DataLoader(examples[0], batch * settings["gradient_accumulation_steps"], shuffle=True)
    total = settings["epochs"] * len(steps)
    optimizer = torch.optim.AdamW(model.parameters(), settings["learning_rate"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)
    seconds = []
    with tqdm(total=total, desc=attention_type, disable=None) as progress:
        for _ in range(settings["epochs"]):
            for input_ids, labels in steps:
                start = time.perf_counter()
                for part in zip(input_ids.split(batch), labels.split(batch), strict=True):
                    loss = backpropagate(*part, share=len(part[1]) / len(labels))
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                seconds.append(time.perf_counter() - start)
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
                progress.update()
    peak, _ = measure(lambda: backpropagate(*examples[0][:batch]), DEVICE)

    model.eval()
    input_ids, labels = examples[1].tensors
    with torch.no_grad():
        predicted = torch.cat([logits(part).argmax(-1).cpu() for part in input_ids.split(batch)])
    accuracy = (predicted == labels).float().mean().item()
    return [
        attention_type,
        accuracy,
        macro_f1(predicted, labels),
        statistics.median(seconds),
        math.ceil(peak / 2**20),
    ]


def macro_f1(predicted: Tensor, labels: Tensor) -> float:
    pairs = [(predicted == c, labels == c) for c in torch.cat([predicted, labels]).unique()]
    return statistics.mean(float(2 * (a & b).sum() / (a.sum() + b.sum())) for a, b in pairs)


def load(config: dict[str, Any], folder: Path) -> list[TensorDataset]:
    """The training and validation examples. Paths are relative to `folder`."""
    source = config["data"]
    shape = config["training"]["max_seq_len"], source["vocab_size"]
    if "synthetic" not in source:
        return [data.read(folder / source[key], *shape) for key in ("train_path", "val_path")]
    with tempfile.TemporaryDirectory() as scratch:
        paths = {split: Path(scratch, f"{split}.jsonl") for split in ("train", "val")}
        for seed, (split, path) in enumerate(paths.items()):
            data.synthesise(path, source["synthetic"][split], *shape, seed)
        return [data.read(path, *shape) for path in paths.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", type=Path)
    path = parser.parse_args().config
    try:
        config = configuration.read(path)
        examples = load(config, path.parent)
    except (OSError, yaml.YAMLError, ValueError) as error:
        parser.error(f"{path}: {error}")
    kinds = config["model"]["attention_type"]
    rows = [train(kind, config, examples) for kind in kinds]
    print(tabulate(rows, ["attention", "accuracy", "F1", "step, s", "peak, MB"], "github", ".3f"))


if __name__ == "__main__":
    main()
