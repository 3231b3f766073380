"""How far from float64 rounding can take a sound kernel, on a site's own inputs.

The original's error on those inputs is a poor measure by itself. It is one random draw, and on
one-hot rows it is zero, for a reason that no flash kernel shares. Everything here is measured on
the original nodes, so a faulty kernel cannot widen its own allowance.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from attn_rewrite.graph import nodes
from attn_rewrite.graph.site import Site, SoftmaxTerm
from attn_rewrite.graph.splice import concrete
from attn_rewrite.kernels.chunked.narrowing import Box
from attn_rewrite.spec.expr import widened
from attn_rewrite.spec.visibility import STARVED
from attn_rewrite.verify.compare import NUDGES, error, magnitude, nudged
from attn_rewrite.verify.original import Original, is_float

WORST_RECOMPUTED_WEIGHT = 1e-3  # a relative error beyond this is not excused, whatever its cause


def expected_errors(original: Original) -> Callable[[str], Iterator[float]]:
    """The absolute errors that rounding causes in a named result. Each is measured when read."""
    of_flash = cache(partial(_errors_of_flash_backward, original))
    of_nearby_inputs = cache(partial(_errors_on_nudged_inputs, original))

    def errors(name: str) -> Iterator[float]:
        if name != "output":
            yield of_flash().get(name, 0.0)
        for draw in range(1, NUDGES + 1):
            yield of_nearby_inputs(draw)[name]

    return errors


def _errors_on_nudged_inputs(original: Original, draw: int) -> dict[str, float]:
    """The original's errors against float64, with every rounding drawn afresh.

    Where a few rows decide an error, one draw of it is often far below the next. A new cotangent
    alone would leave the rounding of the scores as it was.
    """
    noise = torch.Generator().manual_seed(-draw)  # not the cotangent's stream
    values = dict(original.values)
    for node, x in original.values.items():
        if is_float(x) and node not in original.site.pairwise:  # those are too large to copy
            values[node] = nudged(x, original.tolerance, noise)
    nearby = replace(original.on(values), draw=draw)
    rounded, exact = nearby.results(), nearby.results(exact=True)
    return {name: error(rounded[name], exact[name]) for name in rounded}


def _errors_of_flash_backward(original: Original) -> dict[str, float]:
    """What each gradient loses to the two roundings that a flash backward has, and eager's lacks.

    The gradient of a row's scores is P * (dP - D).

    - Eager keeps P. A kernel recomputes it as exp(score - logsumexp), which scales the whole row by
      the rounding of its largest score.
    - Eager takes D = sum(P * dP), so in a one-hot row it subtracts dP from itself, exactly. A
      kernel takes D = sum(dO * O), which rounds another way, and leaves P times the difference.
    """
    site = original.site
    if not isinstance(site, Site):
        return {}  # a region runs the model's own operators
    with torch.no_grad():
        output = original.results()["output"]
    (width,) = concrete(site.v.merged[-1:], original.symbols)
    stored, summed = (torch.finfo(x).eps for x in (output.dtype, widened(nodes.dtype(site.output))))
    # D's errors, relative to O's largest entry: the usual bound for a dot product, and from storing
    # O, half an epsilon of that entry and a random walk over the smaller ones.
    of_summing, of_storing = summed * width, stored * (1 / 2 + math.sqrt(width) / 8)
    noise = torch.Generator().manual_seed(0)

    largest_score, roots, leftovers = 0.0, [], []
    for scores, dim in _scores(original):
        maxima = scores.detach().amax(dim)
        largest_score = max(largest_score, magnitude(maxima.where(maxima > STARVED, 0)))  # no fill
        if scores.requires_grad:
            weights = scores.detach().softmax(dim).nan_to_num_(0)
            # A one-hot row's O is a stored value already, so it rounds only by what other keys add.
            from_other_keys = (1 - weights.amax(dim, keepdim=True)) * math.sqrt(width)
            error_of_d = magnitude(output) * (of_summing + from_other_keys.clamp(max=of_storing))
            signs = torch.randn(error_of_d.shape, generator=noise, device="cpu").sign()
            roots.append(scores)
            leftovers.append(weights * (error_of_d * signs.to(weights)))

    from_d = original.gradients(roots, leftovers) if roots else {}
    error_of_p = min(2 * summed * largest_score, WORST_RECOMPUTED_WEIGHT)
    return {
        name: error_of_p * magnitude(x) + (magnitude(from_d[name]) if from_d else 0)
        for name, x in original.results().items()
        if name != "output"
    }


def _scores(original: Original) -> list[tuple[Tensor, int]]:
    """The input of each softmax in each window, in float64, with its key dimension."""
    seen = []

    def watch(term: SoftmaxTerm, scores: Tensor, box: Box) -> Tensor:
        if term.scores in original.edits:
            scores = original.edits[term.scores](scores, box)
        seen.append((scores, term.dims[1]))
        return scores

    watchers = {term.scores: partial(watch, term) for term in original.site.terms}
    watched = replace(original, edits={**original.edits, **watchers})
    for window in original.windows:
        watched.replay(exact=True)(original.site.output, window)
    return seen
