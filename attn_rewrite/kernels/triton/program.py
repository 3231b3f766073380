"""A spec as Triton sees it: generated functions, and the facts that select code around them."""

import hashlib
import linecache
import weakref
from functools import lru_cache
from typing import Any

import triton
import triton.language as tl

from attn_rewrite.kernels.schedule.derived import derivatives, derived
from attn_rewrite.kernels.triton import pointwise, scatter
from attn_rewrite.kernels.triton.codegen import Module
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.expr import TRUE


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
        visibility, facts = spec.visibility, derived(spec)
        self.offset_type = tl.int64 if wide else tl.int32
        self.empty_rows_zero = spec.empty_rows_zero
        self.scale, self.skips, self.finite_fill = facts.scale, facts.skips, facts.finite_fill
        self.weighted, self.overwrites = facts.weighted, facts.overwrites
        self.uses_block_map = visibility.by_pair is not TRUE
        self.padded = visibility.by_key is not TRUE and not self.uses_block_map
        self.scatters = bool(wanted)

        module = Module("tl.int64" if wide else "tl.int32", wanted or ())
        module.define("score", ["score"], facts.score)
        module.define("interior", ["score"], facts.interior)
        module.define("weight", ["weight"], facts.weight)
        module.define("key_visible", [], visibility.by_key)
        module.define("pair_visible", [], facts.visible)
        if wanted is not None:
            d = derivatives(spec, wanted)
            self.factor, self.sums_rows = d.factor, d.sums_rows
            module.define("score_gradient", ["score", "grad"], d.score)
            module.define("interior_gradient", ["score", "grad"], d.interior)
            module.define("weight_gradient", ["weight", "grad"], d.weight)
            module.define_scatter("score_scatter", "score", d.score_loads)
            module.define_scatter("weight_scatter", "weight", d.weight_loads)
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


@lru_cache(1024)
def program_of(spec: Attention, wanted: tuple[int, ...] | None, wide: bool) -> Program:
    """`wanted` is None for forward. `wide` makes offsets 64-bit."""
    return Program(spec, wanted, wide)


def jitted(module: Module) -> dict[str, Any]:
    """The module's functions, as Triton functions."""
    source = _sources.get(module.source) or _Source(module.source)
    # The functions keep their globals alive, and through those their source.
    names = vars(pointwise) | vars(scatter) | {"__source__": source}
    definitions: dict[str, Any] = {}
    exec(compile(module.source, source.filename, "exec"), names, definitions)
    return {name: triton.jit(function) for name, function in definitions.items()}


class _Source:
    """Keeps generated text in `linecache` while it lives. Triton reads it from there."""

    def __init__(self, text: str) -> None:
        self.filename = f"<attention {_digest(text)}>"
        linecache.cache[self.filename] = (len(text), None, text.splitlines(True), self.filename)
        weakref.finalize(self, linecache.cache.pop, self.filename, None)
        _sources[text] = self


_sources: weakref.WeakValueDictionary[str, _Source] = weakref.WeakValueDictionary()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
