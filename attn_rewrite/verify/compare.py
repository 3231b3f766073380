"""Whether two computations of the same tensors agree."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain

import torch
from torch import Tensor

Results = Mapping[str, Tensor]
NUDGES = 64  # nearby inputs on which the original's error may be measured


@dataclass(frozen=True)
class Difference:
    name: str
    error: float  # relative to the largest expected magnitude
    position: tuple[int, ...]

    def __str__(self) -> str:
        size = (
            "is not finite where the other is"
            if self.error == math.inf
            else f"differs by {self.error:.1e}"
        )
        return f"{self.name} {size} at {list(self.position)}"


def rounding(dtype: torch.dtype) -> float:
    """The relative error that rounding alone explains, over a softmax and two long sums."""
    return torch.finfo(dtype).eps * (2 if dtype.itemsize <= 2 else 256)


def tolerance(dtypes: Iterable[torch.dtype], device: torch.device) -> float:
    """For a computation in these types."""
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        floats.append(torch.float16)  # which has TF32's precision
    return max(map(rounding, floats), default=0.0)


def cotangents(
    results: Iterable[Tensor], dtype: torch.dtype | None = None, draw: int = 0
) -> list[Tensor]:
    """The same for both sides, and not from the model's random stream. `dtype` rounds them."""
    noise = torch.Generator().manual_seed(draw)
    return [
        torch.randn(x.shape, generator=noise, device="cpu").to(dtype or x.dtype).to(x)
        for x in results
    ]


def gradient_scale(results: Results) -> float:
    """A gradient that is zero but for cancellation is measured against the other results."""
    return max(map(magnitude, results.values()), default=0.0) / 4


def magnitude(x: Tensor) -> float:
    return x.detach().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0.0


def difference(name: str, got: Tensor, want: Tensor, scale: float = 0.0) -> Difference:
    """The worst entry. Entries that are not finite in both agree."""
    if not want.numel():
        return Difference(name, 0.0, ())
    wide = torch.promote_types(want.dtype, torch.float32)
    errors = (got.detach().to(wide) - want.detach()).abs_().nan_to_num_(0, 0)
    errors.masked_fill_(got.isfinite() != want.isfinite(), math.inf)
    position = tuple(int(n) for n in torch.unravel_index(errors.argmax(), errors.shape))
    return Difference(name, errors.max().item() / max(magnitude(want), scale, 1e-30), position)


def error(x: Tensor, truth: Tensor) -> float:
    """The largest absolute difference, over the entries that are finite in both."""
    return magnitude(x.detach().double() - truth)


def nudged(x: Tensor, tolerance: float, noise: torch.Generator) -> Tensor:
    """`x` with each entry moved by up to half of `tolerance`, so that it rounds afresh downstream.

    Whole numbers stay, because they may be flags, positions or fills.
    """
    x = x.detach()
    change = (torch.rand(x.shape, generator=noise, device="cpu") - 0.5) * tolerance
    moved = x + x * change.to(x.device)
    return torch.empty_like(x).copy_(x.where(x == x.round(), moved))  # in the type and layout of x


def is_within_twice(ours: float, errors: Iterable[float]) -> bool:
    """Whether `ours` is at most twice one of `errors`, which are read only as far as needed.

    Reading stops once they have settled far below it. They need not settle: where a score's last
    place is worth more than 1, they span orders of magnitude.
    """
    latest: deque[float] = deque(maxlen=8)
    for x in errors:
        if ours <= 2 * x:
            return True
        latest.append(x)
        have_settled = len(latest) == latest.maxlen and max(latest) <= 4 * min(latest)
        if have_settled and ours > 8 * max(latest):
            break
    return False


def compare(
    got: Results,
    want: Results,
    tolerance: float,
    exact: Callable[[], Results],
    expected_errors: Callable[[str], Iterable[float]] = lambda name: (),
) -> tuple[bool, Difference]:
    """Accept what matches `want` to `tolerance`, or errs from `exact()` at most twice as much.

    The error of `want` can be small by luck. So `expected_errors` may give, for a result's name,
    other absolute errors that rounding causes, and twice any of them is accepted too.

    Returns the first difference that fails, or else the largest.
    """
    least, exact = gradient_scale(want), cache(exact)
    differences = []
    for name in want:
        scale = 0.0 if name == "output" else least
        found = difference(name, got[name], want[name], scale)
        if found.error == math.inf:
            return False, found
        if found.error > tolerance:
            truth = exact()[name].where(want[name].isfinite(), math.nan)
            ours, theirs = error(got[name], truth), error(want[name], truth)
            is_rounding = ours <= tolerance * max(magnitude(truth), scale)
            if not (is_rounding or is_within_twice(ours, chain([theirs], expected_errors(name)))):
                return False, found
        differences.append(found)
    return True, max(differences, key=lambda d: d.error)
