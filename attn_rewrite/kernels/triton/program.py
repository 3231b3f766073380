"""A spec as Triton sees it: generated functions, and the facts that select code around them."""

import hashlib
import linecache
import math
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

from attn_rewrite.kernels.triton import pointwise, scatter
from attn_rewrite.kernels.triton.codegen import Module
from attn_rewrite.spec.algebra import all_of, assuming, call, cast, const
from attn_rewrite.spec.attention import Attention, scale_of
from attn_rewrite.spec.derivative import gradients
from attn_rewrite.spec.expr import TRUE, Expr, walk
from attn_rewrite.spec.visibility import HIDDEN, at_most


class Program:
    """Each function ends in the parameters `query, key, at, call`; `at` is the batch position.

    score(score), interior(score)     the score anywhere, and where every pair is visible
    weight(weight)
    key_visible(), pair_visible()     `by_key`, and all three conditions together

    For backward, where `wanted` lists the operands that need a gradient:

    score_gradient(score, grad), interior_gradient(score, grad)    both divided by `factor`
    weight_gradient(weight, grad)
    score_scatter(score, grad, valid, buffers), weight_scatter(weight, grad, valid, buffers)

    `fill` and `drain` take a row of positions instead: see `tabulate`.
    """

    def __init__(self, spec: Attention, wanted: tuple[int, ...] | None, wide: bool) -> None:
        visibility = spec.visibility
        visible = all_of(visibility.by_age, visibility.by_key, visibility.by_pair)
        score, weight = _as_float32(spec.score), cast(spec.weight, torch.float32)
        interior = assuming(score, visible)

        self.offset_type = tl.int64 if wide else tl.int32
        self.empty_rows_zero = spec.empty_rows_zero
        self.scale = scale_of(interior) or 0.0
        self.skips = visible is not TRUE
        self.listed = visibility.by_pair is not TRUE
        self.padded = visibility.by_key is not TRUE and not self.listed
        self.mask_axes = tuple(sorted(visible.axes))
        # Under a fill of -inf, a hidden pair adds nothing even to a starved row.
        hidden, erased = (at_most(score, x, spec.largest_product) for x in (HIDDEN, -math.inf))
        self.finite_fill = self.skips and hidden is not erased
        self.weighted = weight.op != "weight"
        self.overwrites = any(x.op == "where" and x.live for x in walk(weight))
        self.scatters = bool(wanted)
        self.factor = 1.0

        module = Module("tl.int64" if wide else "tl.int32", wanted or ())
        module.define("score", ["score"], score)
        module.define("interior", ["score"], interior)
        module.define("weight", ["weight"], weight)
        module.define("key_visible", [], visibility.by_key)
        module.define("pair_visible", [], visible)
        if wanted is not None:
            self._differentiate(module, score, interior, weight, wanted)
        self.table_axes = tuple(sorted(module.define_tables()))
        functions = jitted(module)
        # A function's cache key covers the helpers that it calls. The interpreter has none.
        keys = [getattr(function, "cache_key", "") for function in functions.values()]
        self._digest = _digest(f"{vars(self)}{module.source}{keys}")
        vars(self).update(functions, source=module.source)
        self.tables, self.summed_tables = tuple(module.tables), tuple(module.summed_tables)

    def __repr__(self) -> str:
        """Triton keys its caches on this, in memory and on disk."""
        return f"program_{self._digest}"

    def _differentiate(
        self, module: Module, score: Expr, interior: Expr, weight: Expr, wanted: tuple[int, ...]
    ) -> None:
        whole, inner = _gradient(score), _gradient(interior)
        if whole.op == inner.op == "mul" and whole.args[1] is inner.args[1]:
            factor = whole.args[1].constant
            if factor is not None:  # applied once to dQ and dK, instead of to every pair
                self.factor, whole, inner = factor, whole.args[0], inner.args[0]
        module.define("score_gradient", ["score", "grad"], whole)
        module.define("interior_gradient", ["score", "grad"], inner)
        module.define("weight_gradient", ["weight", "grad"], _gradient(weight))
        for name, root in ("score", score), ("weight", weight):
            loads = {x: grad for x, grad in gradients(root, wanted).items() if x.op == "load"}
            module.define_scatter(f"{name}_scatter", name, loads)


@lru_cache(1024)
def program_of(spec: Attention, wanted: tuple[int, ...] | None, wide: bool) -> Program:
    """`wanted` is None for forward. `wide` makes offsets 64-bit."""
    return Program(spec, wanted, wide)


def jitted(module: Module) -> dict[str, Any]:
    """The module's functions, as Triton functions."""
    source = module.source
    # Triton reads a function's source through `inspect`, which asks `linecache`.
    filename = f"<attention {_digest(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    definitions: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), vars(pointwise) | vars(scatter), definitions)
    return {name: triton.jit(function) for name, function in definitions.items()}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _gradient(root: Expr) -> Expr:
    """In the score or the weight."""
    found = next(iter(gradients(root).values()), const(0.0, torch.float32))
    return cast(found, torch.float32)


def _as_float32(score: Expr) -> Expr:
    """The softmax runs in float32, where a finite float64 fill must stay finite."""
    if score.dtype == torch.float64:
        lowest = torch.finfo(torch.float32).min
        overflows = all_of(call("lt", score, lowest), call("lt", -math.inf, score))
        score = call("where", overflows, lowest, score)
    return cast(score, torch.float32)
