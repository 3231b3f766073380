"""A site or a refusal, in the report's terms."""

import math

import torch
from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.axes import fake_of
from attn_rewrite.graph.cover import Cover
from attn_rewrite.graph.match.contraction import is_product
from attn_rewrite.graph.site import Refusal, Region, Replaced, Site, SoftmaxTerm
from attn_rewrite.graph.sizes import allocated, dominates, is_large_mask, size_of
from attn_rewrite.graph.sources import is_made
from attn_rewrite.internals import symbolics
from attn_rewrite.kernels.chunked.plan import default_budget, plan_for
from attn_rewrite.kernels.storage import distinct
from attn_rewrite.kernels.survey import Pattern
from attn_rewrite.report import made
from attn_rewrite.report.data import SiteReport
from attn_rewrite.report.units import format_bytes
from attn_rewrite.shapes.pairwise import has_two_long_axes
from attn_rewrite.spec.attention import scale_of
from attn_rewrite.spec.expr import KEY_AXIS, TRUE, Expr, dtype_name, walk

EXPANDED_MASK = "scaled_dot_product_attention stores an expanded boolean mask in full, as floats"


def declined(refusal: Refusal) -> SiteReport:
    report = _blank(refusal.anchor, refusal.anchor)
    report.code, report.reason = refusal.code, refusal.reason
    report.original_bytes = report.rewritten_bytes = allocated(refusal.stored)
    return report


def replaced(site: Replaced, cover: Cover) -> SiteReport:
    report, stored = _blank(site.anchor, site.output), cover.stored[site.output]
    report.rewritten = True
    if isinstance(site, Region):
        _as_region(report, site, cover)
    else:
        _as_site(report, site)
    report.original_bytes = allocated({site.output, *site.interior, *stored})
    report.rewritten_bytes += allocated(stored)
    if any(other.deferred and other.chain & site.chain for other in cover.sites):
        report.recognised.insert(0, "weights on demand")
    if stored:
        note = made_mask(allocated(stored), nodes.described(stored[0]))
        is_made_here = any(is_made(cover.sources[x]) and is_large_mask(x) for x in site.pairwise)
        if dominates(stored, site) or (is_made_here and is_long(site.anchor)):
            report.code, report.reason = "stays-quadratic", note
        else:
            report.findings.append(note)
    return report


def is_long(scores: Node) -> bool:
    """Whether what is stored for `scores` matters. Beside a short window it does not."""
    return has_two_long_axes(fake_of(scores).shape)  # type: ignore[union-attr]


def pytorch_attention(call: Node, mask: Node, cover: Cover) -> SiteReport:
    """The report on a call of PyTorch's fused attention. It has no code if `mask` was given."""
    report, source = _blank(call, call), cover.sources[mask]
    report.shape = [*report.shape[:-1], nodes.example_shape(mask)[-1]]
    if 0 in nodes.example_sizes(nodes.value(mask).stride()[-2:]):
        report.code, report.reason = "stays-quadratic", EXPANDED_MASK
    elif is_made(source):
        add_made_mask(report, size_of(mask), nodes.described(source))
    return report


def add_made_mask(report: SiteReport, size: int, maker: str) -> None:
    """Note that the attention reads a pairwise tensor of `size` bytes, which `maker` has made."""
    report.code, report.reason = "stays-quadratic", made_mask(size, maker)
    report.original_bytes += size
    report.rewritten_bytes += size


def add_mask_if_made(report: SiteReport, mask: torch.Tensor) -> bool:
    """Add `mask` to a report that has no code, if the model has made it. Returns whether it did."""
    maker = made.maker_of_mask(mask) if report.code is None else None
    if maker is not None:
        add_made_mask(report, distinct(mask).nbytes, maker)
    return maker is not None


def made_mask(size: int, maker: str) -> str:
    """The report's sentence for pairwise tensors of `size` bytes that `maker` still makes."""
    return f"{maker} still makes [query, key] tensors, of {format_bytes(size)}"


def _as_site(report: SiteReport, site: Site) -> None:
    statistics = 8 * math.prod(nodes.example_shape(site.output)[:-1])
    report.rewritten_bytes = len(site.terms) * (size_of(site.output) + statistics)
    joined = [x.node for term in site.terms if term.summands for x in term.arranged]
    report.rewritten_bytes += sum(map(size_of, joined))
    words = [word for term in site.terms for word in _steps(site, term)]
    report.recognised = [
        *dict.fromkeys(words),
        *[f"{len(site.terms)} maps"] * (len(site.terms) > 1),
    ]
    report.findings = _findings(site)


def _as_region(report: SiteReport, site: Region, cover: Cover) -> None:
    sizes, device = site.example_sizes, nodes.value(site.output).device
    plan = plan_for(site.program, sizes, default_budget(site.program, sizes, device))
    report.kernel, report.rewritten_bytes = "chunked", size_of(site.output) + plan.footprint
    report.recognised = [f"{len(site.interior)} steps"]
    report.recognised += ["dropout"] * any(nodes.name(x) == "dropout" for x in site.interior)
    if site.bottleneck is not None:
        step = nodes.described(site.bottleneck)
        report.code = "stays-quadratic"
        report.reason = f"the result of {step} is read by rows and by columns, one head at a time"
    if why := cover.unmatched.get(site.anchor):
        report.findings.append(f"it runs in blocks, and not in one kernel, because {why}")


def add_pattern(report: SiteReport, pattern: Pattern) -> None:
    if str(pattern):
        report.recognised = [*(word for word in report.recognised if word != "mask"), str(pattern)]
    if pattern.empty_rows:
        report.findings.append(
            "some rows have every key hidden: they attend to hidden keys, or give NaN"
        )


def _blank(softmax: Node, owner: Node) -> SiteReport:
    fake = nodes.example(softmax)
    is_ragged = getattr(fake, "is_nested", False)
    shape = [] if is_ragged else list(map(symbolics.hint, getattr(fake, "shape", ())))
    dtype = dtype_name(fake.dtype) if isinstance(fake, torch.Tensor) else ""
    file, line = nodes.source(softmax) or (None, None)
    return SiteReport(nodes.module_path(owner), file, line, shape, dtype)


def _steps(site: Site, term: SoftmaxTerm) -> list[str]:
    spec = term.spec
    visibility = spec.visibility
    words = [word for part in walk(spec.score) if part.depends_on_scores and (word := _word(part))]
    if visibility.by_key is not TRUE:
        words = [*(word for word in words if word != "mask"), "padding"]
    words += ["sink"] * (term.sink is not None) + ["dropout"] * (spec != term.without_dropout)
    words += ["gated weights"] * bool(term.without_dropout.weight.ops - {"weight", "cast"})
    words += ["shared keys"] * (term.k.merged[:-2] != term.q.merged[:-2])
    return words + [f"{1 + len(term.summands)} products"] * bool(term.summands)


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


def _findings(site: Site) -> list[str]:
    found = []
    products = [node for node in site.chain if is_product(node)]
    raw = max((nodes.example_shape(node) for node in products), key=math.prod)
    final = nodes.example_shape(site.anchor)
    if math.prod(final) >= 2 * math.prod(raw) and len(final) > len(raw):
        found.append(f"a mask broadcasts the scores from {list(raw)} to {list(final)}")
    for node in sorted({*site.interior, *site.inputs}):
        fills = [x for x in node.args if isinstance(x, int | float) and -math.inf < x < -65504]
        if fills and nodes.is_tensor(node) and nodes.dtype(node) == torch.float16:
            found.append(f"the fill {fills[0]:g} overflows float16, whose lowest value is -65504")
    return found
