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


def format_seconds(seconds: float) -> str:
    return (
        f"{seconds:,.2f} s"
        if seconds >= 1
        else f"{1e3 * seconds:.{0 if seconds >= 0.1 else 1}f} ms"
    )


def parse_count(text: str) -> int | None:
    """A positive number such as 8192 or 8k, or None."""
    match = re.fullmatch(r"(\d+)(k?)", text.strip().lower())
    return (match and int(match[1]) * (1024 if match[2] else 1)) or None


def parse_counts(text: str) -> list[int | None]:
    """A list, in which a comma may also group thousands, as a report prints them."""
    words, counts = re.split(r",?\s+", text.strip("[], ")), list[str]()
    for word in words:
        first, *rest = word.split(",")
        counts.append(first)
        for group in rest:
            joined = counts[-1] + group
            could = re.fullmatch(r"\d{3}", group) and re.fullmatch(r"\d{4,7}", joined)
            # 64,128 is two lengths, and 1,024 and 16,384 are one each.
            if could and (
                len(words) > 1 or group[0] == "0" or len(joined) == 4 or int(joined) % 4096 == 0
            ):
                counts[-1] = joined
            else:
                counts.append(group)
    return [*map(parse_count, counts)]
