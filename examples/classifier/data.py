"""Examples in JSON Lines, one to a line: {"input_ids": [5, 17, ...], "label": 2}. Id 0 pads."""

import json
from pathlib import Path

import torch
from torch.utils.data import TensorDataset


def read(path: Path, length: int, vocab_size: int) -> TensorDataset:
    """Each example cut or padded to `length`."""
    rows, labels = [], []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), start=1):
        if not line.strip():
            continue
        try:
            example = json.loads(line)
            ids, label = torch.tensor(example["input_ids"][:length]), int(example["label"])
            if not ids.any() or ids.min() < 0 or ids.max() >= vocab_size or label < 0:
                raise ValueError(f"needs a label from 0 and tokens from 1 to {vocab_size - 1}")
        except (KeyError, TypeError, ValueError) as error:
            raise SystemExit(f"{path}:{number}: {error!r}") from None
        rows.append(torch.nn.functional.pad(ids.long(), (0, length - len(ids))))
        labels.append(label)
    if not rows:
        raise SystemExit(f"{path} has no examples")
    return TensorDataset(torch.stack(rows), torch.tensor(labels))


def synthesise(path: Path, count: int, length: int, vocab_size: int, seed: int) -> None:
    """Uniformly random tokens, a fifth of them redrawn from a group of 8 that names the label."""
    generator = torch.Generator().manual_seed(seed)

    def draw(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=generator)

    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            label, n = int(draw(0, 4)), int(draw(length // 2, length + 1))
            topical = draw(1 + 8 * label, 9 + 8 * label, n)
            ids = topical.where(draw(0, 5, n) == 0, draw(1, vocab_size, n))
            print(json.dumps({"input_ids": ids.tolist(), "label": label}), file=file)
