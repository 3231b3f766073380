"""Ways to use each public method, property and operator of a tensor.

A use takes the tensor and `other`, a plain tensor of the same shape and dtype.
"""

import operator
from functools import partial

import torch
from torch import Tensor

UNARY = ["neg", "pos", "abs", "invert"]
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
BITWISE = ["and", "or", "xor", "lshift", "rshift"]
BINARY = [
    *(form + name for name in ARITHMETIC + BITWISE for form in ("", "r", "i")),
    *("eq", "ne", "lt", "le", "gt", "ge"),
]

# A method is called with the first of these that eager accepts.
ARGUMENTS = [
    lambda other: (),
    lambda other: (other,),
    lambda other: (-1,),
    lambda other: (0.5,),
    lambda other: (-1, -2),
    lambda other: (other, other),
    lambda other: (other > 0.5, 2),
    lambda other: (other > 0.5, other),
    lambda other: (-1, other.argsort(-1)),
    lambda other: (-1, other.argsort(-1), other),
    lambda other: (-1, torch.tensor([3, 1])),
    lambda other: (-1, torch.tensor([3, 1]), 1),
    lambda other: (-1, torch.tensor([3, 1]), other[..., :2]),
    lambda other: (2,),
    lambda other: (other.shape,),
]

UNSWEPT = {
    "another device": "cuda ipu mtia xpu pin_memory record_stream",
    "quantized tensors only": "int_repr qscheme q_scale q_zero_point q_per_channel_axis "
    "q_per_channel_scales q_per_channel_zero_points",
    "sparse or nested tensors only": "ccol_indices col_indices crow_indices row_indices indices "
    "values coalesce is_coalesced smm sspaddmm sparse_resize_ sparse_resize_and_clear_ "
    "resize_as_sparse_ to_padded_tensor",
    "complex tensors only": "imag istft",
    "named tensors only": "align_as align_to refine_names rename rename_",
    "removed from PyTorch": "cholesky eig lstsq qr solve symeig reinforce",
}


def matrix(x):
    return x[(0,) * (x.dim() - 2)]


def vector(x):
    return matrix(x)[1]


def triangle(x):
    """A well-conditioned Cholesky factor."""
    return x.tril(-1) / 8 + torch.eye(x.shape[-1])


# Methods that need arguments of their own, or for which the first accepted would do nothing.
OWN_ARGUMENTS = {
    "addr addr_": lambda other: (vector(other), vector(other)),
    "addbmm addbmm_": lambda other: (matrix(other)[None], matrix(other)[None]),
    "apply_": lambda other: (abs,),
    "as_strided as_strided_": lambda other: ((5, 7), (1, 9), 2),
    "as_strided_scatter": lambda other: (matrix(other)[:5, :7], (5, 7), (1, 9)),
    "as_subclass": lambda other: (Tensor,),
    "clamp clamp_ clip clip_": lambda other: (0.01, 0.05),
    "diagonal": lambda other: (1, -2, -1),
    "diagonal_scatter": lambda other: (other[..., 0], 0, -2, -1),
    "expand broadcast_to": lambda other: ((3, *other.shape),),
    "fill_ fill_diagonal_": lambda other: (0.5,),
    "index_put index_put_": lambda other: ((other > 0.5,), other.new_ones(())),
    "index_reduce index_reduce_": lambda other: (-1, torch.tensor([3]), other[..., :1], "amax"),
    "map_": lambda other: (other, max),
    "map2_": lambda other: (other, other, max),
    "mvlgamma mvlgamma_ polygamma polygamma_": lambda other: (1,),
    "narrow narrow_copy": lambda other: (-1, 2, 5),
    "new": lambda other: ([1, 0],),
    "new_full": lambda other: (other.shape, 2),
    "new_ones new_zeros": lambda other: (other.shape,),
    "permute": lambda other: (*range(other.dim() - 2), -1, -2),
    "prelu": lambda other: (other.new_full((1,), 0.25),),
    "put put_": lambda other: (torch.tensor([3, 50]), vector(other)[:2]),
    "renorm renorm_": lambda other: (2, -1, 0.1),
    "repeat tile": lambda other: (2, 1, 1, 1),
    "resize": lambda other: (other.numel(),),
    "resize_": lambda other: (5, 7),
    "resize_as_": lambda other: (other.flatten(),),
    "scatter_reduce scatter_reduce_": lambda other: (-1, other.argsort(-1), other, "sum"),
    "select_scatter": lambda other: (other[..., 0], -1, 2),
    "backward set_ slice_scatter": lambda other: (other,),
    "split_with_sizes unsafe_split_with_sizes": lambda other: ([5, other.shape[-1] - 5], -1),
    "split unsafe_split chunk unsafe_chunk tensor_split topk": lambda other: (3, -1),
    "take": lambda other: (torch.tensor([3, 50]),),
    "to": lambda other: (torch.float32,),
    "to_sparse_bsc to_sparse_bsr": lambda other: ((2, 2),),
    "unflatten": lambda other: (-1, (2, -1)),
    "unfold": lambda other: (-1, 4, 2),
    "unsqueeze unsqueeze_": lambda other: (0,),
}


def assign(name, x, value):
    setattr(x, name, value)


def hooked(x, other):
    x.register_hook(lambda grad: grad * other)


def accumulating(x, other):
    def negate(leaf):
        leaf.grad.neg_()

    x.detach_().requires_grad_().register_post_accumulate_grad_hook(negate)


# Whole uses, under the name that each exercises and, after a space, what sets it apart.
OWN_USES = {
    # Addresses and unset memory differ from run to run.
    "data_ptr": lambda x, other: x.data_ptr() == x.detach().data_ptr() != 0,
    "const_data_ptr": lambda x, other: x.const_data_ptr() == x.data_ptr() != 0,
    "storage": lambda x, other: x.storage().tolist(),
    "untyped_storage": lambda x, other: x.untyped_storage().nbytes(),
    "new_empty": lambda x, other: x.new_empty(x.shape).zero_(),
    "new_empty_strided": lambda x, other: x.new_empty_strided((3, 4), (1, 3)).zero_(),
    # These need fewer axes, or special values.
    "addmv": lambda x, other: vector(x).addmv(matrix(other), vector(other)),
    "addmv_": lambda x, other: vector(x).addmv_(matrix(other), vector(other)),
    "baddbmm": lambda x, other: x[0].baddbmm(other[0], other[0]),
    "baddbmm_": lambda x, other: x[0].baddbmm_(other[0], other[0]),
    "bincount": lambda x, other: vector(x).abs().bincount(),
    "bmm": lambda x, other: x[0].bmm(other[0]),
    "cholesky_inverse": lambda x, other: triangle(x).cholesky_inverse(),
    "cholesky_solve": lambda x, other: x.cholesky_solve(triangle(other)),
    "cross": lambda x, other: x[..., :3].cross(other[..., :3], -1),
    "dot": lambda x, other: vector(x).dot(vector(other)),
    "ger": lambda x, other: vector(x).ger(vector(other)),
    "inverse": lambda x, other: triangle(x).inverse(),
    "is_nonzero": lambda x, other: vector(x)[2].is_nonzero(),
    "item": lambda x, other: vector(x)[2].item(),
    "lu_solve": lambda x, other: x.lu_solve(*torch.linalg.lu_factor(triangle(other))),
    "multinomial": lambda x, other: matrix(x).exp().multinomial(2),
    "mv": lambda x, other: matrix(x).mv(vector(other)),
    "nonzero_static": lambda x, other: x.nonzero_static(size=9),
    "orgqr": lambda x, other: x.orgqr(other[..., 0] / 8),
    "ormqr": lambda x, other: x.ormqr(other[..., 0] / 8, other),
    "outer": lambda x, other: vector(x).outer(vector(other)),
    "slice_inverse": lambda x, other: x[..., 1:].slice_inverse(x, -1, 1),
    "sparse_mask": lambda x, other: x.sparse_mask(other.triu().to_sparse()),
    "stft": lambda x, other: matrix(x).stft(8, return_complex=True),
    "to_mkldnn": lambda x, other: x.detach().float().to_mkldnn(),
    "vdot": lambda x, other: vector(x).vdot(vector(other)),
    # Autograd's flags and hooks
    "register_hook": hooked,
    "register_post_accumulate_grad_hook": accumulating,
    "requires_grad_ off": lambda x, other: x.detach_().requires_grad_(False),
    "requires_grad_ anew": lambda x, other: x.detach_().requires_grad_(),
    "requires_grad assigned": lambda x, other: assign("requires_grad", x.detach_(), True),
    "grad assigned": lambda x, other: assign("grad", x, other),
    "data assigned": lambda x, other: assign("data", x, other),
    "data taken": lambda x, other: (assign("data", other, x), other.clone()),
    "data written": lambda x, other: x.data.masked_fill_(other > 0.5, 0),
    # Python's protocols
    "__array__": lambda x, other: x.__array__(),
    "__bool__": lambda x, other: bool(vector(x)[2]),
    "__contains__": lambda x, other: 0 in x,
    "__dlpack__": lambda x, other: torch.from_dlpack(x),
    "__float__": lambda x, other: float(vector(x)[2]),
    "__getitem__ by mask": lambda x, other: x[other > 0.5],
    "__getitem__ by slice": lambda x, other: x[..., None, 1::2, :],
    "__getitem__ of all": lambda x, other: x[...],
    "__int__": lambda x, other: int(vector(x)[2]),
    "__iter__": lambda x, other: list(x),
    "__len__": lambda x, other: len(x),
    "__reversed__": lambda x, other: reversed(x),
    "__setitem__ by mask": lambda x, other: operator.setitem(x, other > 0.5, 0),
    "__setitem__ by slice": lambda x, other: operator.setitem(x, (..., 2), other[..., 0]),
}


def read_property(name, x, other):
    return getattr(x, name)


def call_method(name, arguments, x, other):
    return getattr(x, name)(*arguments(other))


def apply_operator(name, arguments, x, other):
    """As Python's syntax does, so that `x @= other` falls back on `x @ other`."""
    if hasattr(operator, f"__{name}__"):
        return getattr(operator, f"__{name}__")(x, *arguments(other))
    return getattr(operator, f"__{name.removeprefix('r')}__")(*arguments(other), x)


def all_uses():
    """By name, the uses to try in turn until eager accepts one."""
    unswept = " ".join(UNSWEPT.values()).split()
    own = {name: given for names, given in OWN_ARGUMENTS.items() for name in names.split()}
    uses = {}
    for name in dir(Tensor):
        if name.startswith("_") or name in unswept:
            continue
        if callable(getattr(Tensor, name)):
            choices = [own[name]] if name in own else ARGUMENTS
            uses[name] = [partial(call_method, name, arguments) for arguments in choices]
        else:
            uses[name] = [partial(read_property, name)]
    for name in UNARY:
        uses[f"__{name}__"] = [partial(apply_operator, name, lambda other: ())]
    for name in BINARY:
        uses[f"__{name}__"] = [partial(apply_operator, name, lambda other: (other,))]
        if "matmul" not in name:
            uses[f"__{name}__ with a number"] = [partial(apply_operator, name, lambda other: (2,))]
    known = {name: [use] for name, use in OWN_USES.items() if hasattr(Tensor, name.split()[0])}
    return uses | known


USES = all_uses()
