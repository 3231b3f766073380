"""Going through what a tensor stores, without a temporary of its size."""

from collections.abc import Iterator

from torch import Tensor

from attn_rewrite.internals import symbolics


def distinct(x: Tensor) -> Tensor:
    """`x` with one entry along each dimension that only repeats, as after `expand`."""
    if type(x) is Tensor and 0 not in x.stride():  # quickly, where sizes are no symbols
        return x
    for dim, stride in enumerate(x.stride()):
        if symbolics.known(stride == 0) and not symbolics.known(x.shape[dim] == 0):
            x = x.narrow(dim, 0, 1)
    return x


def chunks(x: Tensor, limit: int) -> Iterator[Tensor]:
    """Views that cover `x` in order, each of at most `limit` entries."""
    if x.numel() <= limit:
        yield x
    elif x[0].numel() <= limit:
        yield from x.split(limit // x[0].numel())
    else:
        for part in x:
            yield from chunks(part, limit)
