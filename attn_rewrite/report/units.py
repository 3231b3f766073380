"""Sizes and shapes, read and written as people do."""

import re
from collections.abc import Iterable

# Powers of 1024, as on a graphics card's box: a 24 GB card holds 24 * 2**30 bytes.
UNITS = {"B": 1, "KB": 2**10, "MB": 2**20, "GB": 2**30, "TB": 2**40}


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(?:I?B)?|B)\s*", text.upper())
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not a size; write it with a unit, as in 24GB or 512MB")
    return int(float(match[1]) * UNITS[f"{match[2] or ''}B"])


def format_bytes(count: int) -> str:
    unit = next((unit for unit in reversed(UNITS) if count >= UNITS[unit]), "B")
    amount = count / UNITS[unit]
    return f"{amount:,.{0 if unit == 'B' or amount >= 100 else 1}f} {unit}"


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"
