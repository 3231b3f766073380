"""The calls that may be recorded. Any other call computes its deferred arguments first.

Each is deterministic, and depends on nothing but its arguments and the `Modes`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_rewrite.internals import operators
from attn_rewrite.kernels.dropout import seeded_dropout
from attn_rewrite.shapes import pairwise, products


def spellings(names: str, patterns: str = "{} __{}__ __r{}__") -> set[Any]:
    """The functions, methods and operators that have one of these names."""
    homes = torch, Tensor, F, torch.special, torch.linalg
    spelled = [pattern.format(name) for name in names.split() for pattern in patterns.split()]
    return {getattr(home, x) for home in homes for x in spelled if callable(getattr(home, x, None))}


ARITHMETIC = "add sub subtract rsub mul multiply div divide truediv true_divide"
COMPARISONS = "eq ne lt le gt ge greater greater_equal less less_equal not_equal"
LOGIC = "and or xor invert logical_and logical_or logical_xor logical_not"
LOGIC += " bitwise_and bitwise_or bitwise_xor bitwise_not"
CASTS = "to type float double half bfloat16 bool byte int long contiguous clone"
MASKING = "where masked_fill tril triu"
_POINTWISE = f"""{ARITHMETIC} {COMPARISONS} {LOGIC} {MASKING}
    abs absolute addcdiv addcmul ceil clamp clamp_max clamp_min clip copy cos erf exp exp2 expm1
    fill floor floor_divide floordiv fmod isfinite isinf isnan isneginf isposinf lerp log log1p
    log2 log10 logaddexp lshift maximum minimum mod nan_to_num neg negative pow reciprocal remainder
    round rshift rsqrt sgn sign sin sqrt square trunc xlogy zero entr expit
    celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu sigmoid
    silu softplus softsign tanh threshold"""
_VIEWS = """broadcast_to chunk expand flatten getitem moveaxis movedim narrow permute reshape select
    split split_with_sizes squeeze swapaxes swapdims t transpose unbind unflatten unsqueeze view"""
_REARRANGING = """cat concat concatenate constant_pad_nd embedding flip gather index_select pad
    repeat repeat_interleave roll scatter scatter_add slice_scatter stack take_along_dim tile"""
_ALONG_AN_AXIS = """all amax amin any argmax argmin argsort count_nonzero cummax cummin cumprod
    cumsum glu kthvalue layer_norm logcumsumexp logsumexp max mean median min nansum norm normalize
    prod rms_norm sort std sum topk var vector_norm"""

SOFTMAXES = spellings("softmax log_softmax softmin") | {operators.safe_softmax}
PRODUCTS = spellings(" ".join(products.PRODUCTS))
NORMALISERS = SOFTMAXES | spellings(" ".join(pairwise.NORMALISERS))
TRIANGLES = spellings(" ".join(pairwise.TRIANGLES), "{} {}_")
LAYERS = spellings(" ".join(products.LAYERS))
LOOKUPS = spellings("getitem embedding index_select gather take_along_dim")
LIKE = spellings("zeros_like ones_like full_like empty_like")
FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.eye}
DROPOUTS = {F.dropout, torch.dropout}
RECORDED = {
    *(SOFTMAXES | PRODUCTS | LIKE | FACTORIES),
    *spellings(f"{_POINTWISE} {CASTS} {_VIEWS} {_REARRANGING} {_ALONG_AN_AXIS}"),
    *spellings("conv1d conv2d"),
    *spellings(f"{_POINTWISE} setitem scatter", "{}_ __i{}__"),
    *(Tensor.__setitem__, Tensor.T.__get__, Tensor.mT.__get__, seeded_dropout),  # type: ignore[attr-defined]
}
