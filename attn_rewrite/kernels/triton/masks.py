"""What the pre-pass sees of a spec."""

import math
from functools import lru_cache

from attn_rewrite.kernels.schedule.derived import derived
from attn_rewrite.spec import expr
from attn_rewrite.spec.algebra import call
from attn_rewrite.spec.attention import Attention


def is_mapped(spec: Attention) -> bool:
    return spec.visibility.by_pair is not expr.TRUE


@lru_cache(1024)
def mask_of(spec: Attention) -> Attention:
    """A spec that hides the same pairs and does nothing else, so that more layers agree on it."""
    visible = derived(spec).visible
    score = call("where", visible, expr.score(), -math.inf)
    bare = Attention(score, expr.weight(), diagonals=spec.diagonals)
    return bare if derived(bare).visible is visible else spec
