"""Which ops are products, and which dimensions each of them sums."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

Labels = tuple[Hashable, ...]  # one for each dimension: a letter, or a number if it broadcasts


class Product(NamedTuple):
    """How an op takes its arguments."""

    first_factor: int = 0  # its position among them
    bias: str | None = None  # the name of the argument that is added to the result
    equation: str | None = None  # None where it multiplies as `matmul` does


PRODUCTS = {
    **dict.fromkeys(("matmul", "linalg_matmul", "bmm", "mm", "mv", "einsum"), Product()),
    **dict.fromkeys(("baddbmm", "addmm"), Product(first_factor=1, bias="self")),
    "linear": Product(bias="bias", equation="...ik,jk->...ij"),
    "cdist": Product(equation="...ik,...jk->...ij"),  # distances line up as a product does
    "outer": Product(equation="i,j->ij"),
}
LAYERS = frozenset({"linear", "addmm"})  # whose second factor is a layer's weights
OF_ACTIVATIONS = frozenset(PRODUCTS) - LAYERS
OF_MATRICES = OF_ACTIVATIONS - {"mv", "outer", "cdist"}  # which a fused kernel can take over


def equation_of(op: str, left_rank: int, right_rank: int) -> str:
    """The einsum that the product `op` computes from factors of these ranks."""
    rows, columns = "i" if left_rank > 1 else "", "j" if right_rank > 1 else ""
    equation = PRODUCTS[op].equation
    if equation and (op == "outer" or (rows and columns)):
        return equation
    return f"...{rows}k,...k{columns}->...{rows}{columns}"


@lru_cache(1024)
def parse_einsum(equation: str, ranks: Sequence[int]) -> tuple[tuple[Labels, ...], Labels]:
    """The labels of each factor and of the result. A label that the result lacks is summed.

    For the ranks (4, 2), "...ik,jk" gives (-2, -1, "i", "k") and ("j", "k"), and the result
    (-2, -1, "i", "j"). Raises ValueError if the equation has another number of factors.
    """
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    terms = list(zip(inputs.split(","), ranks, strict=True))
    unnamed = [rank - len(term.replace("...", "")) for term, rank in terms]
    factors = tuple(_labels(term, n) for (term, _), n in zip(terms, unnamed, strict=True))
    return factors, _labels(output, max(unnamed))


def _labels(term: str, unnamed: int) -> Labels:
    """The labels of one term, in which "..." stands for `unnamed` dimensions."""
    before, dots, after = term.partition("...")
    return (*before, *range(-unnamed if dots else 0, 0), *after)
