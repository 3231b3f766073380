"""Weights that leave the graph cost nothing until they are read, and are then eager's."""

import copy
import gc
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from attn_rewrite.deferred.tensor import Deferred
from tests.support import WAYS, Compiled, allocations, largest_allocation, leaf, qkv

N = 256
pytestmark = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def attend(q, k, v, mask=0, p=0.0):
    weights = F.dropout((q @ k.mT / 3 + mask).softmax(-1), p)
    return weights @ v, weights


def inputs(grad=False):
    return [x.detach().requires_grad_(grad) for x in qkv(N)]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return grad * (2 + ctx.saved_tensors[0])


def test_unread_weights_are_never_stored(way):
    fast, args = way(attend, strict=True), inputs(True)
    _, weights = fast(*args)
    assert isinstance(weights, Deferred)
    assert [site.verified for site in fast.sites] == [True]
    assert largest_allocation(lambda: fast(*args, p=0.0)[0].sum().backward()) < weights.nbytes / 4


def write_through_a_view(w):
    w[0].mul_(2)
    w.detach()[1, 0] = 3
    return w


READS = {
    "index": lambda w: w[0, 1, :5],
    "numpy": lambda w: torch.from_numpy(w.numpy()),
    "array": lambda w: torch.from_numpy(w.__array__()),
    "list": lambda w: torch.tensor(w[0].tolist()),
    "dlpack": torch.from_dlpack,
    "copy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "data": lambda w: w.data + 0,
    "cat": lambda w: torch.cat([w, w]),
    "half": lambda w: w.to(torch.float64).float(),
    "out": lambda w: torch.add(w, 1, out=w),
    "write": write_through_a_view,
    "write through numpy": lambda w: (w.numpy().fill(2), w + 1)[1],
    "text": lambda w: torch.tensor(len(repr(w)) + len(f"{w}")),
    "parameter": lambda w: nn.Parameter(w.detach()) * 1,
    "compiled": lambda w: torch.compile(lambda x: x.sin() + 1, backend="aot_eager")(w),
}


def test_every_kind_of_read(way):
    fast, args = way(attend, strict=True), inputs()  # or `fuse` would learn not to defer them
    for name, read in READS.items():
        weights = fast(*args)[1]
        assert isinstance(weights, Deferred)
        assert_close(read(weights), read(attend(*args)[1]), msg=f"{name}: {{}}".format)


def test_once_read_they_are_a_plain_tensor(way):
    weights = way(attend)(*inputs())[1]
    weights.attribute = 1
    assert weights.unsqueeze_(0).shape == (1, 2, 3, N, N)
    assert (type(weights), vars(weights)) == (torch.Tensor, {"attribute": 1})


@pytest.mark.parametrize("grad", [False, True])
def test_they_can_be_the_data_of_another_tensor(way, grad):
    args, buffer = inputs(grad), torch.zeros(1)
    buffer.data = way(attend)(*args)[1]
    assert_close(buffer, attend(*args)[1].detach())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_they_can_go_into_one_whole_graph(way, backend):
    penalty = torch.compile(lambda w: w.square().sum(), backend=backend, fullgraph=True)
    fast = way(attend, strict=True)
    with torch._dynamo.config.patch(recompile_limit=2):
        for _ in range(4):
            args = inputs(True)
            losses = penalty(fast(*args)[1]), attend(*args)[1].square().sum()
            assert_close(*losses)
            assert_close(*(torch.autograd.grad(x, args[0]) for x in losses))


class Straight(torch.autograd.Function):
    """It never reads the tensor that gets its gradient."""

    @staticmethod
    def forward(ctx, soft, hard):
        return hard * 1

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def test_a_custom_function_that_does_not_read_them_still_trains_them(way):
    args, hard = inputs(True), torch.randn(2, 3, N, N)
    losses = (Straight.apply(f(*args)[1], hard).square().sum() for f in (way(attend), attend))
    assert_close(*(torch.autograd.grad(x, args[:2]) for x in losses), rtol=1e-3, atol=1e-4)


def held_bytes(work):
    """What stays allocated while the result of `work` is kept."""
    kept = []
    return sum(allocations(lambda: (kept.append(work()), gc.collect())))


def test_detached_weights_let_their_graph_go(way):
    below = nn.Sequential(nn.Linear(8, 2048), nn.GELU(), nn.Linear(2048, 8))
    fast, (q, k, v) = way(lambda q, k, v: attend(below(q), k, v), strict=True), inputs()
    weights = fast(q, k, v)[1].detach()
    assert held_bytes(lambda: fast(q, k, v)[1].detach()) < weights.nbytes / 8
    assert_close(weights, attend(below(q), k, v)[1])


def test_weights_that_are_smaller_than_their_inputs_are_computed(way):
    def averaged(q, k, v):
        out, weights = attend(q, k, v)
        return out, weights.mean(1)

    fast, args = way(averaged), torch.randn(3, 1, 12, N, 64).unbind()
    fast.matches_eager(*args)
    assert fast.sites[0].verified
    assert held_bytes(lambda: fast(*args)[1]) < 1.1 * 4 * N * N


def test_weights_do_not_keep_a_bias_that_is_larger_than_they_are(way):
    def averaged(q, k, v, bias):
        out, weights = attend(q, k, v, bias)
        return weights.mean(1), out

    fast, args = way(averaged), inputs()
    bias = torch.randn(2, 3, N, N)
    fast.matches_eager(*args, bias)
    assert held_bytes(lambda: fast(*args, bias)[0]) < bias.nbytes / 2


def test_a_hook_from_fsdp_does_not_compute_them(way):
    seen, args = [], inputs(True)

    def hook(grad):
        seen.append(grad)

    hook.__module__ = "torch.distributed.fsdp._fully_shard._fsdp_state"
    out, weights = way(attend)(*args)
    assert (
        largest_allocation(
            lambda: (weights.register_hook(hook), out.sum().backward(retain_graph=True))
        )
        < weights.nbytes / 4
    )
    weights.square().sum().backward()
    assert seen[-1].shape == weights.shape


def test_they_outlive_their_inputs(way):
    args, mask = inputs(), torch.randn(N, N)
    want, got = attend(*args, mask)[1], way(attend)(*args, mask)[1]
    for x in (*args, mask):
        x.numpy()[:] = 0
    assert_close(got, want)


def test_they_have_the_outputs_dropout(way):
    q, k, v = inputs()
    out, weights = way(attend)(q, k, v, p=0.3)
    assert 0.25 < (weights == 0).float().mean() < 0.35
    assert_close(weights @ v, out)


USES = {
    "square": torch.square,
    "custom function": lambda w: Doubled.apply(w).square(),
    "in place": lambda w: w.clone().mul_(w)[0].add_(1).square(),
    "read first without gradients": lambda w: (w.detach().numpy(), w.square())[1],
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_they_carry_gradients(way, use):
    args = inputs(True)
    losses = (out.sum() + use(w).sum() for out, w in (way(attend)(*args), attend(*args)))
    assert_close(*(torch.autograd.grad(x, args) for x in losses), rtol=1e-3, atol=1e-4)


def test_multihead_attention_keeps_its_weights_through_an_optimizer_step(way):
    class Keeps(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(16, 4)

        def forward(self, x):
            out, self.weights = self.attention(x, x, x)
            return out

    model, x = Keeps(), leaf(N, 2, 16)
    twin = copy.deepcopy(model)
    fast = way(model, strict=True, **({"compiler": "inductor"} if way is Compiled else {}))
    fast(x).sum().backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    twin(x)
    assert isinstance(model.weights, Deferred)
    assert_close(model.weights, twin.weights)


def test_a_graph_break_after_the_second_product(way):
    def layers(q, k, v):
        out, first = attend(q, k, v)
        torch._dynamo.graph_break()
        out, second = attend(out * 2, k, v)
        return out, first, second.mean(1) + first[:, 0]

    fast = way(layers).matches_eager(*inputs(True))
    assert fast.sites[0].verified


@torch.jit.ignore
def has_an_address(x: torch.Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return x.data_ptr() != 0


def scripted(x):
    assert has_an_address(x)  # which TorchScript's fused kernels take
    return (x.square() * 2 + 1).sum()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_given_tensors_with_memory(way, device):
    args, function = [x.to(device) for x in inputs(True)], torch.jit.script(scripted)
    for _ in range(4):  # it fuses its kernels on the third call
        got, want = (function(f(*args)[1]) for f in (way(attend, strict=True), attend))
        assert_close(*(torch.autograd.grad(x, args[0]) for x in (got, want)))


def test_torchscript_is_patched_only_while_weights_wait(way):
    gc.collect()
    original = vars(torch._C.ScriptFunction)["__call__"]
    weights = way(attend)(*inputs())[1]
    assert vars(torch._C.ScriptFunction)["__call__"] is not original
    del weights
    assert vars(torch._C.ScriptFunction)["__call__"] is original


def test_weights_returned_with_a_view_of_them_still_share_memory(way):
    def with_a_view(q, k, v):
        p = (q @ k.mT / 3).softmax(-1)
        return p @ v, p, p[0]

    _, p, first = way(with_a_view)(*(x.detach() for x in qkv(N)))
    first.zero_()
    assert not p[0].any() and p[1].all()


def test_weights_keep_eagers_strides_once_they_are_read(way):
    def attention(q, k, v, hidden):
        scores = (k @ q.mT).mT.clone()
        scores[hidden.expand_as(scores)] = -1e4
        weights = scores.sigmoid() * scores.softmax(-1)
        return weights @ v, weights

    compiled = way(attention).matches_eager(*qkv(N), torch.rand(N, N) < 0.2)
    assert compiled.sites[0].rewritten
