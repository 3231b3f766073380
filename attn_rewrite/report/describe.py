"""A site or a refusal, in the report's terms."""

import math

import torch
from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import storages
from attn_rewrite.graph.match.contraction import PRODUCTS
from attn_rewrite.graph.site import Refusal, Site, SoftmaxTerm
from attn_rewrite.internals import symbolics
from attn_rewrite.kernels.survey import Pattern
from attn_rewrite.report.data import SiteReport
from attn_rewrite.spec.attention import scale_of
from attn_rewrite.spec.expr import KEY_AXIS, QUERY_AXIS, TRUE, Expr, dtype_name, walk

MEGABYTE = 2**20


def declined(refusal: Refusal) -> SiteReport:
    report = _blank(refusal.softmax, refusal.softmax)
    report.code, report.reason = refusal.code, refusal.reason
    if nodes.is_tensor(refusal.softmax):
        shape = nodes.shape(refusal.softmax)

        def alike(node: Node) -> list[Node]:
            near = [] if nodes.name(node) in PRODUCTS else node.all_input_nodes
            return [x for x in near if nodes.is_tensor(x) and nodes.shape(x) == shape]

        stored = _allocated(nodes.reach([refusal.softmax], alike))
        report.original_bytes = report.rewritten_bytes = stored
    if refusal.code == "weights-escape":
        saving = f"{report.original_bytes / MEGABYTE:,.1f} MB"
        report.findings.append(f"{refusal.reason}; dropping them would save {saving} here")
    if refusal.code == "wrong-axis" and "query" in refusal.reason:
        report.findings.append(f"{refusal.reason}, so a query's weights do not sum to 1")
    return report


def matched(site: Site) -> SiteReport:
    report = _blank(site.softmax, site.output)
    report.original_bytes = _allocated([site.output, *site.interior])
    statistics = 8 * math.prod(nodes.example_shape(site.output)[:-1])
    report.rewritten_bytes = len(site.terms) * (_allocated([site.output]) + statistics)
    words = [word for term in site.terms for word in _steps(site, term)]
    report.recognised = [
        *dict.fromkeys(words),
        *[f"{len(site.terms)} maps"] * (len(site.terms) > 1),
    ]
    report.findings = _findings(site)
    return report


def add_pattern(report: SiteReport, pattern: Pattern) -> None:
    if str(pattern):
        report.recognised = [*(word for word in report.recognised if word != "mask"), str(pattern)]
    if pattern.empty_rows:
        report.findings.append(
            "some rows have every key hidden: they attend to hidden keys, or give NaN"
        )


def _blank(softmax: Node, owner: Node) -> SiteReport:
    fake = softmax.meta.get("val", softmax.meta.get("example_value"))
    shape = list(map(symbolics.hint, getattr(fake, "shape", ())))
    dtype = dtype_name(fake.dtype) if isinstance(fake, torch.Tensor) else ""
    file, line = nodes.source(softmax) or (None, None)
    return SiteReport(nodes.module_path(owner), file, line, shape, dtype)


def _allocated(members: list[Node]) -> int:
    """The bytes of the tensors that these nodes make, views and writes in place apart."""
    fresh = [
        node
        for node in members
        if nodes.is_tensor(node)
        and node.op == "call_function"
        and not any(storages(node) & storages(x) for x in node.all_input_nodes)
    ]
    return sum(math.prod(nodes.example_shape(x)) * nodes.dtype(x).itemsize for x in fresh)


def _steps(site: Site, term: SoftmaxTerm) -> list[str]:
    spec = term.spec
    visibility = spec.visibility
    words = [word for part in walk(spec.score) if part.depends_on_scores and (word := _word(part))]
    if visibility.by_key is not TRUE:
        words = [*(word for word in words if word != "mask"), "padding"]
    words += ["sink"] * (term.sink is not None) + ["dropout"] * (spec != term.without_dropout)
    words += ["gated weights"] * bool(term.without_dropout.weight.ops - {"weight", "cast"})
    words += ["shared keys"] * (term.k.merged[:-2] != term.q.merged[:-2])
    stored = [node for node, _ in term.operands if _is_quadratic(node, term)]
    return words + ["stored bias"] * bool(stored)


def _word(part: Expr) -> str | None:
    other = [arg for arg in part.args if not arg.depends_on_scores]
    if part.op in ("mul", "div") and other:
        return "scale" if scale_of(part) or KEY_AXIS not in other[0].axes else "mask"
    if part.op in ("add", "sub") and other:
        fills = other[0].op == "where" and all(side.op == "const" for side in other[0].args[1:])
        return "mask" if fills else "bias"
    if part.op == "where":
        return "clamp" if part.args[0].depends_on_scores else "mask"
    return "softcap" if part.op == "tanh" else None


def _is_quadratic(node: Node, term: SoftmaxTerm) -> bool:
    number = [x for x, _ in term.operands].index(node)
    loads = [x for x in walk(term.spec.score) if x.op == "load" and x.number == number]
    while node.all_input_nodes and storages(node) & storages(node.all_input_nodes[0]):
        node = node.all_input_nodes[0]
    copied = node.op == "call_function"
    return copied and any(
        {a.number for a in x.args if a.op == "axis"} >= {QUERY_AXIS, KEY_AXIS} for x in loads
    )


def _findings(site: Site) -> list[str]:
    found = []
    products = [node for node in site.chain if nodes.name(node) in PRODUCTS]
    raw = max((nodes.example_shape(node) for node in products), key=math.prod)
    final = nodes.example_shape(site.softmax)
    if math.prod(final) >= 2 * math.prod(raw) and len(final) > len(raw):
        found.append(f"a mask broadcasts the scores from {list(raw)} to {list(final)}")
    for node in sorted({*site.interior, *site.inputs}):
        fills = [x for x in node.args if isinstance(x, int | float) and -math.inf < x < -65504]
        if fills and nodes.is_tensor(node) and nodes.dtype(node) == torch.float16:
            found.append(f"the fill {fills[0]:g} overflows float16, whose lowest value is -65504")
    return found
