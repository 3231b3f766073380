"""One fused site against its original nodes: the output, and gradients when training."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.replace.fusion import Replacement, Symbols
from attn_rewrite.graph.site import Replaced, Site
from attn_rewrite.graph.splice import concrete
from attn_rewrite.verify.compare import Difference, compare, cotangents, tolerance
from attn_rewrite.verify.replay import Replay, Window

BUDGET = 2**22  # scores held at once; the original keeps several tensors of this size
Edits = Mapping[Node, Callable[[Tensor, Window | None], Tensor]]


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
    """`values` holds the boundary. Gradients are compared for the nodes in `needs_grad`.

    In half precision the original's error, which bounds ours, can be small by luck. A fault shows
    under any cotangent, so a gradient that fails is given two more, and must pass both.
    """
    verdicts = (_once(fusion, values, symbols, needs_grad, edits, draw) for draw in range(3))
    first = next(verdicts)
    if first.passed or first.difference.name == "output" or _tolerance(fusion.site) < 2**-10:
        return first
    second = next(verdicts)
    return second if second.passed and next(verdicts).passed else first


def _once(
    fusion: Replacement,
    values: Mapping[Node, Any],
    symbols: Symbols,
    needs_grad: Collection[Node],
    edits: Edits,
    draw: int,
) -> Verdict:
    site = fusion.site
    leaves = {
        node: x.detach().requires_grad_(node in needs_grad and x.is_floating_point())
        if isinstance(x, Tensor)
        else x
        for node, x in values.items()
    }
    sources = {node: x for node, x in leaves.items() if getattr(x, "requires_grad", False)}
    windows = _windows(site, symbols)
    largest = max(x.numel() for x in leaves.values() if isinstance(x, Tensor))
    replay = partial(Replay, leaves, symbols, max(16 * BUDGET, largest), edits=edits)

    def sampled(rows: Callable[[Window | None], Tensor]) -> Tensor:
        parts = [rows(window) for window in windows]
        return torch.cat(parts, site.query_dim or 0) if len(parts) > 1 else parts[0]

    def results(out: Tensor) -> dict[str, Tensor]:
        found = {"output": out.detach() if out.is_floating_point() else out.double()}
        if sources and out.requires_grad:
            cotangent = cotangents([out], nodes.dtype(site.output), draw)
            grads = torch.autograd.grad(
                out, list(sources.values()), cotangent, materialize_grads=True
            )
            found |= {_label(site, node): grad for node, grad in zip(sources, grads, strict=True)}
        return found

    def original(exact: bool) -> dict[str, Tensor]:
        return results(sampled(lambda window: replay(exact=exact)(site.output, window)))

    with torch.set_grad_enabled(bool(sources)):
        inputs = replay()
        output = fusion({node: inputs(node) for node in site.inputs}, symbols, dropout=False)
        got = results(sampled(lambda window: window.of(output) if window else output))
        want = original(exact=False)
        _allow_departures(site, got, want, values, output, windows != [None])
        passed, difference = compare(got, want, _tolerance(site), partial(original, exact=True))
    rows = sum(window.length for window in windows if window)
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


def _allow_departures(
    site: Replaced,
    got: dict[str, Tensor],
    want: dict[str, Tensor],
    values: Mapping[Node, Any],
    output: Tensor,
    sampled: bool,
) -> None:
    """Blank out the entries on which the contract lets the two sides differ."""
    tensors = {node: x for node, x in values.items() if isinstance(x, Tensor) and x.numel()}
    # A NaN stored under the mask need not spread. A mask's own -inf is no such thing.
    masks = {node for term in site.terms for node, _ in term.operands}
    poisoned = any(
        not (x.max() < math.inf and (node in masks or x.min() > -math.inf))
        for node, x in tensors.items()
        if x.is_floating_point()
    )
    # A NaN row outside the sample reaches the fused gradients and not the replayed ones.
    overwrites = any("where" in term.without_dropout.weight.ops for term in site.terms)
    leaks = sampled and (overwrites or not output.isfinite().all())
    for name in want:
        free = ~want[name].isfinite() if poisoned or name != "output" else None
        if leaks and free is not None and name != "output":
            free |= ~got[name].isfinite()
        if free is not None:
            got[name], want[name] = got[name].masked_fill(free, 0), want[name].masked_fill(free, 0)


def _tolerance(site: Replaced) -> float:
    tensors = filter(nodes.is_tensor, (site.output, *site.chain))
    return tolerance(map(nodes.dtype, tensors), nodes.value(site.output).device)


def _label(site: Replaced, node: Node) -> str:
    roles = ({site.v.node: "v"} if isinstance(site, Site) else {}) | {
        x: role for m in site.terms for x, role in ((m.k.node, "k"), (m.q.node, "q"))
    }
    return f"the gradient of {roles.get(node, 'operand')} ({node.name})"
