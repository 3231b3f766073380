"""Reading the YAML file. Numbers may be quoted, and every mistake gets a message."""

from pathlib import Path
from typing import Any

import yaml

ATTENTION_TYPES = ("standard", "flash", "logsparse")
NUMBERS: dict[str, dict[str, type]] = {
    "model": {"d_model": int, "n_heads": int, "num_layers": int, "d_ff": int, "dropout": float},
    "training": {
        **dict.fromkeys(
            ("batch_size", "gradient_accumulation_steps", "max_seq_len", "epochs"), int
        ),
        "learning_rate": float,
    },
    "data": {"vocab_size": int},
}


def read(path: Path) -> dict[str, Any]:
    config = yaml.safe_load(path.read_text(encoding="utf-8-sig"))
    for name, kinds in NUMBERS.items():
        _convert(_section(config, name), kinds, name)
    model, training, data = (config[name] for name in NUMBERS)
    if "synthetic" in data:
        _convert(_section(data, "synthetic"), {"train": int, "val": int}, "synthetic")
    elif not all(isinstance(data.get(key), str) for key in ("train_path", "val_path")):
        raise ValueError("data needs train_path and val_path, or synthetic")
    chosen = model.get("attention_type")
    model["attention_type"] = chosen if isinstance(chosen, list) and chosen else [chosen]
    if not all(kind in ATTENTION_TYPES for kind in model["attention_type"]):
        raise ValueError(f"attention_type must be among {', '.join(ATTENTION_TYPES)}, not {chosen}")
    if unknown := model.keys() - NUMBERS["model"].keys() - {"name", "attention_type"}:
        raise ValueError(f"model has no setting {unknown.pop()!r}")
    if model["d_model"] % model["n_heads"]:
        raise ValueError("d_model must be a multiple of n_heads")
    if training.get("mixed_precision") not in ("bf16", "no", None, False):
        raise ValueError("mixed_precision must be bf16 or no")
    if training.setdefault("compiler", "inductor") not in ("inductor", "aot_eager"):
        raise ValueError("compiler must be inductor or aot_eager")
    return config


def _section(parent: Any, name: str) -> dict[str, Any]:
    if not (isinstance(parent, dict) and isinstance(parent.get(name), dict)):
        raise ValueError(f"the section {name!r} is missing or empty")
    return parent[name]


def _convert(section: dict[str, Any], kinds: dict[str, type], name: str) -> None:
    for key, kind in kinds.items():
        try:
            section[key] = kind(str(section.get(key)))
            valid = 0 <= section[key] < 1 if kind is float else section[key] > 0
        except ValueError:
            valid = False
        if not valid:
            wanted = "a number from 0 up to 1" if kind is float else "a positive whole number"
            raise ValueError(f"{name}.{key} must be {wanted}, not {section.get(key)!r}")
