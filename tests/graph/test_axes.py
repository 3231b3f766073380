"""Each axis rule against the op itself: any box that it computes is that part of the whole."""

import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from attn_rewrite.graph import axes, nodes, pointwise
from attn_rewrite.kernels.chunked import narrowing
from attn_rewrite.kernels.chunked.narrowing import cut
from attn_rewrite.verify.replay import Replay, TooLargeError, Window

aten = torch.ops.aten
# Each is a call of one ATen op. x and y are [3, 5, 7], and `at` holds positions below 3.
CALLS = """
view(x, [15, 7]); view(x, [3, 7, 5]); _unsafe_view(x, [105]); reshape(x.mT, [3, 35])
view_as(x, y.mT); reshape_as(x.mT, y); flatten(x, 1); unflatten(x.flatten(), 0, [21, 5])
squeeze(x[:1]); unsqueeze(x, 2); contiguous(x.mT); clone(x); alias(x)
permute(x, [2, 0, 1]); numpy_T(x[0]); transpose(x, 0, -1); swapaxes(x, 0, 1); swapdims(x, 1, 2)
t(x[0]); mT(x); mH(x); adjoint(x); movedim(x, 0, 2); moveaxis(x, [0, 1], [2, 0])
expand(x[:, :1], [2, 3, 5, 7]); expand_as(x[0], y); broadcast_to(x[..., :1], [3, 5, 4])
zeros([4, 5]); ones([4, 5]); full([4, 5], 3); scalar_tensor(2.0).expand(3, 4); eye(5, 7)
zeros_like(x); ones_like(x); full_like(x, 2); new_zeros(x, [4, 5]); new_ones(x, [4, 5])
new_full(x, [4, 5], 2); zero(x); fill(x, 3); fill(x, y[0, 0, 0]); copy(x, y[0])
empty([4, 5]).fill_(1); empty_like(x).fill_(1); new_empty(x, [4, 5]).fill_(1)
to(x, torch.int32); _to_copy(x, dtype=torch.float32); type_as(x, at)
softmax(x, 1); special_softmax(x, -1); _safe_softmax(x, 0); log_softmax(x, -2)
special_log_softmax(x, 2); cumsum(x, 1); cumprod(x, 2); cummax(x, 1)[0]; cummin(x, 2)[1]
logcumsumexp(x, 1); flip(x, [0, 2]); roll(x, [2], [1]); roll(x, [2]); sort(x, 1)[0]; sort(x)[1]
argsort(x, 1); topk(x, 3)[0]; topk(x, 2, 1)[1]; split(x, 3, 2)[2]; chunk(x, 2, 1)[1]
split_with_sizes(x, [1, 4], 1)[0]; repeat_interleave(x, 2, 1); glu(x[..., 1:], 2)
scatter(x, 1, at[:, :1], 2.0); scatter_add(x, 2, at, y); gather(x, 1, at[:, :4])
take_along_dim(x, at[:, :1], 2); take_along_dim(x[:1], at, 1)
sum(x, [1]); sum(x, [0, 2], True); nansum(x, [0]); mean(x, [2]); any(x > 1, 1); all(x > -1, 2)
amax(x, [1], True); amin(x, [0]); max(x, 1)[0]; max(x, 1)[1]; min(x, 2, True)[0]
count_nonzero(at, [1]); logsumexp(x, [1]); prod(x, 2); var(x, [1]); std(x, [0], keepdim=True)
norm(x, 2, [1]); linalg_vector_norm(x, 1, [2]); linalg_norm(x, None, [1]); unbind(x, 1)[3]
argmax(x, 1); argmin(x, 2, True); kthvalue(x, 2, 1)[0]; median(x, 2)[0]
matmul(x, y.mT); matmul(x, y[0, 0]); matmul(x[0, 0], y.mT); matmul(x[:, None], y.mT)
linalg_matmul(x, y[0].T); bmm(x.mT, y); mm(x[0], y[1].T); mv(x[0], y[0, 0])
outer(x[0, 0], y[0, :, 0]); einsum("bik,bjk->jbi", [x, y]); einsum("...ik,jk", [x, y[0]])
einsum("bik,bjk,bj->bi", [x, y, y[..., 0]]); baddbmm(y[0, :, :5], x, y.mT, beta=2)
addmm(y[0, 0, :5], x[0], y[1].T); linear(x, y[0]); linear(x, y[0], y[1, :, 0]); cdist(x, y[:1])
conv1d(x, y[0, :4, :5, None], y[1, 0, :4]); conv2d(x[None], y[0, :2, :3, None, None])
layer_norm(x, [7], y[0, 0], y[1, 0]); layer_norm(x, [5, 7]); rms_norm(x, [7], y[0, 0])
tril(x, 1); triu(x, -2); slice(x, 2, 1, 7, 2); slice(x, 1, -3); narrow(x, 1, 1, 3); select(x, 1, -2)
cat([x, y[:, :2]], 1); concat([x, y], -1); concatenate([x[:1], y]); stack([x, y], 2)
pad(x, [1, 2, 0, 3], "constant", 2.0); constant_pad_nd(x, [-1, 2, 4, -2])
repeat(x, [2, 1, 1, 2]); repeat(x[:, :1], [1, 4, 1]); slice_scatter(x, y[:, :2], 1, 2, 4)
embedding(x[0], at); index(x, [None, at[0]]); index(x, [at[0], None, at[1, :1]])
index(x, [at[0, :, :1], at[1]]); index_select(x, 1, at[0, 0])
add(x, y[0, :, :1]); where(x > 0, y[:, :1], x[0]); masked_fill(x, at[0] > 1, 2.0); max(x, y[0])
detach(x); nan_to_num(x); elu(x); mul_(x.clone(), y[0]); lerp(x, y, x[0, 0])
"""
CALLS = [call for line in CALLS.strip().splitlines() for call in line.split("; ")]


def traced(call):
    """The graph of `call`, its inputs by node, and its result."""
    function = eval(f"lambda x, y, at: aten.{call}")
    torch.manual_seed(0)
    inputs = *torch.randn(2, 3, 5, 7, dtype=torch.float64).unbind(), torch.randint(3, (3, 5, 7))
    inputs = [x.clone() for x in inputs]
    graph = make_fx(function, pre_dispatch=True, tracing_mode="fake")(*inputs).graph
    return (
        graph,
        dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True)),
        function(*inputs),
    )


@pytest.mark.parametrize("call", CALLS)
def test_a_box_is_that_part_of_the_whole(call):
    graph, values, whole = traced(call)
    result, rng = graph.output_node().args[0], random.Random(0)
    assert all(axes.rule_of(x) for x in graph.nodes if x.op == "call_function")
    for _ in range(12):
        box = tuple(range(*sorted(rng.sample(range(n + 1), 2))) for n in whole.shape)
        torch.testing.assert_close(Replay(values, {}).part(result, box), cut(whole, box))


def test_every_rule_has_a_call():
    called = {call.partition("(")[0].strip("_") for call in CALLS}
    assert axes._BY_NAME.keys() - called == {"dropout"}  # test_regions.py compares its masks
    assert pointwise.RULES.keys() <= axes._POINTWISE


def test_every_kind_of_rule_has_a_call():
    graphs = (traced(call)[0] for call in CALLS)
    kinds = {rule.kind for graph in graphs for x in graph.nodes if (rule := axes.rule_of(x))}
    assert narrowing.RULES.keys() - kinds == {"dropout", "skew"}


def test_a_replay_writes_to_no_value_that_it_has_computed():
    graph, values, whole = traced("mul_(x.clone(), y)")
    result, replay = graph.output_node().args[0], Replay(values, {})
    torch.testing.assert_close(replay(result), whole)
    torch.testing.assert_close(replay(result.args[0]), next(iter(values.values())))


def test_rows_are_replayed_exactly_as_the_whole_is():
    graph, values, _ = traced("matmul(x.float(), y.float().mT).softmax(-1)")
    result = graph.output_node().args[0]
    rows, whole = (Replay(values, {}, exact=True)(result, x) for x in (Window(1, 1, 2), None))
    assert rows.dtype == torch.float64
    torch.testing.assert_close(rows, whole[:, 1:3], rtol=1e-12, atol=0)


def test_rows_of_folded_heads_are_replayed_apart():
    call = "view(x.reshape(15, 7).repeat(40, 1).sin(), [4, 150, 7])"
    graph, values, whole = traced(call)
    result = graph.output_node().args[0]
    repeated = next(x for x in graph.nodes if nodes.name(x) == "repeat")
    values[repeated] = Replay(values, {})(repeated)
    torch.testing.assert_close(
        Replay(values, {}, limit=60)(result, Window(1, 9, 2)), whole[:, 9:11]
    )
    with pytest.raises(TooLargeError, match="view"):
        Replay(values, {}, limit=60)(result, Window(1, 9, 9))
