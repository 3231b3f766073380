# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Adding a tile's gradient to an operand's, with as few atomics as its shape allows."""

import triton
import triton.language as tl


@triton.jit
def accumulate(buffer, offset, gradient, valid):
    """Add a tile's gradient to `buffer`, first summing along each side where `offset` is fixed."""
    gradient = tl.where(valid, gradient.to(tl.float32), 0.0)
    gradient, valid = tl.broadcast(gradient, valid)
    offset += tl.full((1, 1), 0, offset.dtype)
    for side in tl.static_range(2):
        if offset.shape[side] < gradient.shape[side]:
            gradient = tl.sum(gradient, side, keep_dims=True)
    # Hidden pairs add nothing, and invalid ones must not touch memory.
    tl.atomic_add(buffer + offset, gradient, mask=gradient != 0, sem="relaxed")


@triton.jit
def accumulate_by_pair(buffer, offset, gradient, valid):
    """For an entry of each pair. Adding zeros too lets the card add four entries at a time."""
    gradient, valid = tl.broadcast(gradient.to(tl.float32), valid)
    tl.atomic_add(buffer + offset, gradient, mask=valid, sem="relaxed")


@triton.jit
def accumulate_by_index(buffer, offset, gradient, valid):
    """For a table. Far from the diagonal, a whole tile often has one entry, and atomics queue."""
    first = tl.min(offset)
    if first == tl.max(offset):
        accumulate(buffer, first, gradient, valid)
    else:
        accumulate(buffer, offset, gradient, valid)


@triton.jit
def accumulate_by_age(buffer, gradient, valid, query, key):
    """Add the sum of each of a tile's diagonals to `buffer[age]`. `query` is a column."""
    gradient = tl.where(valid, gradient.to(tl.float32), 0.0)
    ROWS: tl.constexpr = gradient.shape[0]
    COLUMNS: tl.constexpr = gradient.shape[1]
    if COLUMNS == 1:  # the tile is itself a diagonal
        accumulate(buffer, tl.max(query - key), gradient, valid)
    else:
        # Rotating row i left by i stands the diagonals upright. Those that wrapped round the same
        # number of times form one lap.
        turned = tl.arange(0, ROWS)[:, None] + tl.arange(0, COLUMNS)[None, :]
        upright = tl.gather(gradient, turned % COLUMNS, 1)
        for lap in tl.static_range((ROWS + COLUMNS - 1) // COLUMNS + 1):
            sums = tl.sum(tl.where(turned // COLUMNS == lap, upright, 0.0), 0, keep_dims=True)
            age = tl.min(query) + lap * COLUMNS - key
            tl.atomic_add(buffer + age, sums, mask=sums != 0, sem="relaxed")
