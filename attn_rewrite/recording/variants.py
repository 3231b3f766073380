"""Something that was worked out for some numbers, and serves others too."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Variant(Generic[T]):
    def __init__(
        self,
        numbers: Sequence[Any],
        varying: Sequence[int],
        accepts: Callable[[Sequence[int]], bool],
        result: T,
    ) -> None:
        """Only the `numbers` at the `varying` positions may differ, and if `accepts` agrees."""
        self.numbers, self.varying, self.result = numbers, varying, result
        self._accepts = accepts

    def serves(self, numbers: Sequence[Any]) -> bool:
        others = list(numbers)
        for n in self.varying:
            others[n] = self.numbers[n]
        return others == list(self.numbers) and self._accepts(self.integers(numbers))

    def integers(self, numbers: Sequence[Any]) -> list[int]:
        """The varying ones among `numbers`."""
        return [numbers[n] for n in self.varying if numbers[n].__class__ is int]


def changed_positions(numbers: Sequence[Any], known: Sequence[Variant[Any]]) -> list[int]:
    """Where `numbers` differ from those of any `known` variant."""
    return [n for n, x in enumerate(numbers) if any(x != other.numbers[n] for other in known)]
