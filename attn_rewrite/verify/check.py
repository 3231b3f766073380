"""One fused site against its original nodes: the output, and gradients when training."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.replace.fusion import Replacement, Symbols
from attn_rewrite.graph.site import Region, Replaced
from attn_rewrite.graph.splice import concrete
from attn_rewrite.verify.compare import Difference, compare
from attn_rewrite.verify.in_blocks import OriginalInBlocks
from attn_rewrite.verify.original import Original, is_float
from attn_rewrite.verify.replay import Edits, TooLargeError, Window
from attn_rewrite.verify.rounding import expected_errors

BUDGET = 2**22  # scores held at once; the original keeps several tensors of this size


@dataclass(frozen=True)
class Verdict:
    passed: bool
    difference: Difference
    sampled_rows: int | None  # None when every row was compared
    output: Tensor


def boundary(site: Replaced) -> list[Node]:
    """The values from which both the original nodes and the fused call can be computed."""
    edge = set(site.inputs) - site.interior

    def stops(node: Node) -> bool:
        return node in edge or node.op == "placeholder" or nodes.OPAQUE in node.meta

    found = nodes.reach(
        [site.output, *site.inputs], lambda x: () if stops(x) else x.all_input_nodes
    )
    return list(filter(stops, found))


def check(
    fusion: Replacement,
    values: Mapping[Node, Any],
    symbols: Symbols,
    needs_grad: Collection[Node],
    edits: Edits,
) -> Verdict:
    """Compare `fusion` with the nodes that it replaces.

    `values` holds the boundary. Gradients are compared for the nodes in `needs_grad`.
    """
    site, windows = fusion.site, _windows(fusion.site, symbols)
    learned = [node for node, x in values.items() if node in needs_grad and is_float(x)]
    limit = max(16 * BUDGET, *(x.numel() for x in values.values() if isinstance(x, Tensor)))
    original = Original(site, values, learned, symbols, edits, windows, limit).on(values)
    with torch.set_grad_enabled(bool(learned)):
        try:
            want = original.results()
        except TooLargeError:
            if not isinstance(site, Region):
                raise
            original = OriginalInBlocks(
                site, original.values, learned, symbols, edits, [None], limit
            )
            want = original.results()
        inputs = original.replay()
        output = fusion({node: inputs(node) for node in site.inputs}, symbols, dropout=False)
        got = original.results_of(lambda window: window.of(output) if window else output)
        _allow_departures(original, got, want)
        exact, errors = partial(original.results, exact=True), expected_errors(original)
        passed, difference = compare(got, want, original.tolerance, exact, errors)
    rows = sum(window.length for window in original.windows if window)
    return Verdict(passed, difference, rows or None, output.detach())


def _windows(site: Replaced, symbols: Symbols) -> list[Window | None]:
    """Everything, or the first, middle and last rows."""
    held = filter(nodes.is_tensor, [site.anchor, *site.interior - {site.output}])
    scores = max(math.prod(concrete(nodes.shape(x), symbols)) for x in held)
    if site.query_dim is None or scores <= BUDGET:
        return [None]
    queries = concrete(nodes.shape(site.output), symbols)[site.query_dim]
    length = max(1, queries * BUDGET // scores // 3)
    starts = sorted({0, (queries - length) // 2, queries - length})
    return [Window(site.query_dim, start, length) for start in starts]


def _allow_departures(original: Original, got: dict[str, Tensor], want: dict[str, Tensor]) -> None:
    """Blank out the entries on which the contract lets the two sides differ."""
    poisoned = _is_poisoned(original.site, original.values)  # a hidden NaN need not spread
    gradients = [name for name in want if name != "output"]
    # Skipping a hidden pair can spare a gradient the 0 * inf that the original computes there.
    free = {name: ~want[name].isfinite() for name in (want if poisoned else gradients)}
    if original.windows != [None]:
        ours_alone = {name: ~got[name].isfinite() & ~free[name] for name in gradients}
        for name, unexplained in _finite_over_all_rows(original, ours_alone).items():
            free[name] |= ours_alone[name] & ~unexplained
    for name, blank in free.items():
        got[name], want[name] = got[name].masked_fill(blank, 0), want[name].masked_fill(blank, 0)


def _is_poisoned(site: Replaced, values: Mapping[Node, Any]) -> bool:
    """Whether an input holds a NaN or an infinity, other than a mask's own -inf."""
    masks = {node for term in site.terms for node, _ in term.operands}
    return any(
        not (x.max() < math.inf and (node in masks or x.min() > -math.inf))
        for node, x in values.items()
        if is_float(x) and x.numel()
    )


def _finite_over_all_rows(original: Original, entries: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of the marked entries of each gradient that no row of the original makes NaN.

    A NaN row outside the sample reaches the fused gradients, though its cotangent is zero, and not
    the replayed ones. So rows are replayed a window at a time, until no marked entry is left.
    """
    left, last = dict(entries), original.windows[-1]
    assert last is not None
    for start in range(0, last.start + last.length, last.length):
        if not any(marked.any() for marked in left.values()):
            break
        window = last._replace(start=min(start, last.start))
        results = replace(original, windows=[window]).results()
        left = {name: marked & results[name].isfinite() for name, marked in left.items()}
    return left
