"""Whatever stays quadratic is reported and fails `strict`, and nothing else does."""

import itertools
import math

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

from attn_rewrite import UnfusedError
from attn_rewrite.internals import compilers, dynamo
from tests.graph.programs import SEEDS, generate
from tests.support import WAYS, Compiled, Fused, leaf, peak, plain, qkv

N = 512
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def passes_strict(work):
    try:
        work()
    except Exception as error:
        if not isinstance(dynamo.backend_error(error), UnfusedError):
            raise
        return False
    return True


def assert_reported(way, function, args, code):
    """The report has `code` at a line of the tests, and `strict` fails on every call."""
    lenient = way(function)
    lenient(*args)
    assert code in [site.code for site in lenient.sites], lenient.sites
    assert all("tests" in site.file for site in lenient.sites)
    torch.compiler.reset()
    strict = way(function, strict=True)
    assert not any(passes_strict(lambda: strict(*args)) for _ in range(4))


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        ctx.save_for_backward(weights := scores.softmax(-1))
        return weights

    @staticmethod
    def backward(ctx, grad):
        (weights,) = ctx.saved_tensors
        return weights * (grad - (grad * weights).sum(-1, keepdim=True))


def noisy(q, k, v):
    scores = q @ k.mT
    return (scores + torch.randn_like(scores)).sigmoid() @ v


def dual_softmax(q, k, v):
    scores = q @ k.mT
    return (scores.softmax(-1) * scores.softmax(-2)).amax(-1)


def contrastive(q, k, v):
    scores, labels = q[0, 0] @ k[0, 0].T, torch.arange(N)
    return F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)


def shifted_by_strides(q, k, v):
    by_offset = q @ torch.cat([k, v], 2).mT
    strides = *by_offset.stride()[:2], 2 * N - 1, 1
    return (q @ k.mT + by_offset.as_strided((2, 2, N, N), strides, N - 1)).softmax(-1) @ v


def random_mask(q, k, v):
    return (q @ k.mT).masked_fill(torch.rand(N, N) > 0.9, -1e9).softmax(-1) @ v


def mask_before_a_break(q, k, v):
    hidden = torch.rand(N, N)
    torch._dynamo.graph_break()
    hidden = hidden > 0.9
    torch._dynamo.graph_break()
    return (q @ k.mT).masked_fill(hidden, -1e9).softmax(-1) @ v


def with_tangents(q, k, v):
    with forward_ad.dual_level():
        out = plain(forward_ad.make_dual(q.detach(), k.detach()), k.detach(), v.detach())
        return forward_ad.unpack_dual(out).tangent


def mask_for_pytorch(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, torch.ones(N, N, dtype=torch.bool).tril())


def sigmoid_attention(q, k, v):
    return (q @ k.mT).sigmoid() @ v


def batch_norm(q, k, v):
    return F.batch_norm(q @ k.mT, None, None, training=True).softmax(-1) @ v


def tensordot(q, k, v):
    return torch.tensordot(q[0, 0], k[0, 0], ([1], [1])).softmax(-1) @ v


def cosine(q, k, v):
    return F.cosine_similarity(q[..., None, :], k[:, :, None], dim=-1).softmax(-1) @ v


def graph_attention(q, k, v):
    x = q[0, 0]
    both = torch.cat([x.repeat_interleave(N, 0), x.repeat(N, 1)], 1).view(N, N, -1)
    return torch.softmax(dim=1, input=(both @ k[0, 0, :16, :1]).squeeze(2)) @ v


def running_mean(q, k, v):
    return torch.ones(N, N).tril() @ v


def expanded_mask(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, (k[:, :1, None, :, 0] > -2).expand(-1, 1, N, N))


def cosine_loss(q, k, v):
    scores = F.cosine_similarity(q[0, 0, :, None], k[0, 0, None], dim=-1)
    return F.cross_entropy(scores, torch.arange(N))


def rectangle_before_a_break(q, k, v):
    bias = torch.rand(N - 100, 2 * N)
    torch._dynamo.graph_break()
    return (q[:, :, 100:] @ k.repeat(1, 1, 2, 1).mT + bias).softmax(-1) @ v.repeat(1, 1, 2, 1)


# The program, and its code under torch.compile and under fuse
QUADRATIC = {
    "noise": (noisy, "stays-quadratic", "weights-escape"),
    "batch norm": (batch_norm, "not-row-wise", "weights-escape"),
    "custom": (lambda q, k, v: Softmax.apply(q @ k.mT) @ v, "inside-transform", "weights-escape"),
    "vmap": (torch.vmap(plain), "inside-transform", "inside-transform"),
    "vmap, no softmax": (torch.vmap(sigmoid_attention), "inside-transform", "inside-transform"),
    "tangents": (with_tangents, "inside-transform", "inside-transform"),
    "dual softmax": (dual_softmax, "stays-quadratic", "stays-quadratic"),
    "contrastive": (contrastive, "weights-escape", "weights-escape"),
    "returned scores": (lambda q, k, v: q @ k.mT, "weights-escape", "weights-escape"),
    "shifted": (shifted_by_strides, "stays-quadratic", "stays-quadratic"),
    "random mask": (random_mask, "stays-quadratic", "stays-quadratic"),
    "mask before a break": (mask_before_a_break, "stays-quadratic", "stays-quadratic"),
    "mask for PyTorch": (mask_for_pytorch, "stays-quadratic", "stays-quadratic"),
    "tensordot": (tensordot, "not-row-wise", "not-row-wise"),
    "graph attention": (graph_attention, "not-row-wise", "not-row-wise"),
    "a triangle": (running_mean, "stays-quadratic", "stays-quadratic"),
    "expanded mask": (expanded_mask, "stays-quadratic", "stays-quadratic"),
    "cosine loss": (cosine_loss, "weights-escape", "not-row-wise"),
    "rectangle before a break": (rectangle_before_a_break, "stays-quadratic", "stays-quadratic"),
    "cosine": (cosine, "not-row-wise", "not-row-wise"),
}


@each_way
@pytest.mark.parametrize(("function", "compiled", "fused"), QUADRATIC.values(), ids=QUADRATIC)
def test_what_stays_quadratic_is_reported(way, function, compiled, fused):
    assert_reported(way, function, qkv(N, batch=(2, 2)), compiled if way is Compiled else fused)


@each_way
def test_a_dual_softmax_of_one_head_is_left_as_it_is(way):
    (site,) = way(dual_softmax).matches_eager(*qkv(N, batch=(1,))).sites[:1]
    assert (site.rewritten, site.code) == (False, "not-row-wise")


@each_way
@pytest.mark.parametrize("function", [plain, sigmoid_attention])
def test_attention_on_dtensors_is_reported(way, function):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        args = [distribute_tensor(x.detach(), mesh, [Shard(0)]) for x in qkv(N, batch=(2, 2))]
        assert_reported(way, function, args, "unsupported-tensor")
    finally:
        dist.destroy_process_group()


def test_dual_inputs_are_reported_by_a_module_that_has_learned_its_sizes():
    fused, (q, k, v) = Fused(plain), (x.detach() for x in qkv(N, 2 * N, batch=()))
    for _ in range(3):
        fused(q, k, v)
    with forward_ad.dual_level():
        fused(forward_ad.make_dual(q, q.clone()), k, v)
    assert [site.code for site in fused.sites] == [None, "inside-transform"]


class Checkpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, *args):
        ctx.function, ctx.args = function, args
        return function(*args)

    @staticmethod
    def backward(ctx, grad):
        args = [x.detach().requires_grad_() for x in ctx.args]
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.function(*args), args, grad)


def checkpointed(q, k, v):
    return Checkpoint.apply(plain, q, k, v)


def test_a_checkpoint_whose_backward_is_not_compiled_is_reported():
    assert_reported(Compiled, checkpointed, qkv(), "outside-graph")


def test_a_checkpoint_that_recomputes_in_a_kernel_passes():
    block, args = Compiled(plain, strict=True), qkv(N)
    Checkpoint.apply(block, *args).sum().backward()
    whole, fused = Compiled(checkpointed, strict=True), Fused(checkpointed, strict=True)
    with torch.no_grad():
        whole(*args)
    fused(*args).sum().backward()
    assert all(x.sites for x in (block, whole, fused))


class MakesItsMask(nn.Module):
    """One module makes the mask, and another reads it."""

    class Mask(nn.Module):
        def forward(self, x):
            return torch.block_diag(*[x.new_ones(N // 8, N // 8)] * 8) == 0

    class Attention(nn.Module):
        def forward(self, x, hidden):
            return (x @ x.mT).masked_fill(hidden, -1e9).softmax(-1) @ x

    def __init__(self):
        super().__init__()
        self.mask, self.attention = self.Mask(), self.Attention()

    def forward(self, x):
        return self.attention(x, self.mask(x))


@each_way
@pytest.mark.parametrize("trains", [False, True])
def test_a_mask_from_another_module_is_reported(way, trains):
    with torch.set_grad_enabled(trains):
        assert_reported(way, MakesItsMask(), [leaf(2, N, 8)], "stays-quadratic")


def given_mask(q, k, v, mask):
    return (q @ k.mT).masked_fill(mask[None] == 0, -1e9).softmax(-1) @ v


def after_a_table_of_positions(q, k, v, mask):
    table = (torch.arange(N)[:, None] * 0.5 * torch.linspace(0, 1, N)).sin()
    x = F.linear(q.repeat(1, 1, 1, N // 8) + table, k[0, 0].T / N)
    return plain(x, x, v)


def zeros_for_cross_attention(q, k, v, mask):
    bias = q.new_zeros(1, 2, N // 2, N) + mask[-1]
    return (q[:, :, : N // 2] @ k.mT + bias).softmax(-1) @ v


FUSED = {
    "zeros for cross-attention": zeros_for_cross_attention,
    "a NumPy scale": lambda q, k, v, _: (q @ k.mT * numpy.float32(0.25)).softmax(-1) @ v,
    "a copy of a given mask": given_mask,
    "after a table of positions": after_a_table_of_positions,
}


@each_way
@pytest.mark.parametrize("function", FUSED.values(), ids=FUSED)
def test_what_is_fused_passes(way, function):
    args = *qkv(N, batch=(1, 2)), torch.ones(N, N).tril()
    assert [site.verified for site in way(function, strict=True).matches_eager(*args).sites] == [
        True
    ]


def rotary_angles(x, w):
    frequencies, positions = w[:1, :256, None], torch.arange(1024.0)[None, None]
    return (frequencies @ positions).cos()


def rows_and_columns(x, w):
    return x[:, :128, None].tanh() + x[:, None, :128]


def chunks(x, w):
    return torch.ones(256, 256).tril() @ x.view(2, 2, 256, 8)


LINEAR = {
    "masks for objects": lambda x, w: x[:, :300] @ x.repeat(1, 2, 1).mT,
    "rows and columns": rows_and_columns,
    "chunks of fixed size": chunks,
    "classes under vmap": lambda x, w: torch.vmap(lambda y: F.linear(y, w.T).softmax(-1))(x),
    "a square layer": lambda x, w: F.linear(x[0], w.T[:N]).relu(),
    "logits": lambda x, w: (x @ w).softmax(-1),
    "logits by linear": lambda x, w: F.linear(x, w.T).log_softmax(-1),
    "logits under vmap": lambda x, w: torch.vmap(lambda y: (y @ w).relu())(x),
    "rotary angles": rotary_angles,
    "an image": lambda x, w: F.interpolate(x[None], (N, N)).softmax(1),
    "a given mask for PyTorch": lambda x, w: F.scaled_dot_product_attention(
        *[x[None]] * 3, w.T[:N, :1].expand(N, N)
    ),
}


@each_way
@pytest.mark.parametrize("function", LINEAR.values(), ids=LINEAR)
def test_what_is_linear_is_not_reported(way, function):
    args = torch.randn(2, N, 8), torch.randn(8, 700)
    assert way(function, strict=True).matches_eager(*args).sites == []


@each_way
def test_logits_with_as_many_classes_as_positions_are_not_reported(way):
    model = nn.Sequential(nn.Linear(8, N), nn.LogSoftmax(-1))
    assert way(model, strict=True).matches_eager(leaf(2, N, 8)).sites == []


@each_way
def test_a_given_mask_does_not_hide_one_that_is_made(way):
    def attention(q, k, v, given):
        bias = F.avg_pool2d(given * torch.rand(1, N, N), 1)
        return (q @ k.mT + bias).softmax(-1) @ v

    assert_reported(way, attention, [*qkv(N), torch.randn(1, N, N)], "stays-quadratic")


@each_way
def test_a_triangle_of_a_given_matrix_is_not_reported(way):
    assert way(lambda x: x.tril() @ x, strict=True).matches_eager(leaf(N, N)).sites == []


def test_the_triangles_of_one_tensor_are_reported_once():
    compiled = Compiled(lambda v: torch.ones(N, N).tril().triu(-9) @ v)
    assert [site.code for site in compiled.matches_eager(leaf(N, 8)).sites] == ["stays-quadratic"]


def test_a_view_whose_gradient_is_pairwise_counts_in_training():
    def attention(x, w):
        rows = x[:, :, None].expand(-1, -1, N, -1)
        return (torch.cat([rows, rows.transpose(1, 2)], -1).tanh() @ w).softmax(-1) @ x

    args = leaf(4, N, 2), leaf(4)
    assert_reported(Compiled, attention, args, "stays-quadratic")
    with torch.no_grad():
        assert [x.kernel for x in Compiled(attention, strict=True).matches_eager(*args).sites] == [
            "chunked"
        ]


def test_the_models_own_error_comes_before_strict():
    def fails(q, k, v):
        noisy(q, k, v)
        raise KeyError

    with pytest.raises(KeyError):
        Fused(fails, strict=True)(*qkv(N))


def test_a_router_after_a_table_of_positions_is_no_attention():
    def model(x, w, experts):
        table = (torch.arange(N)[:, None] * 0.5 * torch.linspace(0, 1, N)).sin()
        return F.linear(x + table, w).softmax(-1) @ experts

    args = leaf(2, N, N), nn.Parameter(torch.randn(N, N) / N), leaf(N, 8)
    assert Fused(model, strict=True).matches_eager(*args).sites == []


class Holds(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@each_way
@pytest.mark.parametrize("function", [mask_for_pytorch, contrastive, running_mean, tensordot])
def test_an_excluded_module_passes(way, function):
    way(Holds(Holds(function)), strict=True, exclude=["function"]).matches_eager(*qkv(N))


def test_scores_that_an_excluded_module_reads_are_its_own():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.loss = Holds(lambda scores: F.cross_entropy(scores, torch.arange(N)))

        def forward(self, x):
            return self.loss(x @ x.T)

    Fused(Model(), strict=True, exclude=["loss"]).matches_eager(leaf(N, 8))


@pytest.mark.parametrize(
    ("function", "is_off"), [(contrastive, False), (mask_for_pytorch, False), (batch_norm, True)]
)
def test_inductor_loses_its_patterns_only_to_a_declined_softmax(function, is_off, monkeypatch):
    configs = []
    monkeypatch.setattr(
        compilers, "inductor", lambda graph, inputs, config: configs.append(config) or graph
    )
    compiled = Compiled(lambda *args: (function(*args), plain(*args)), compiler="inductor")
    compiled(*qkv(N))
    assert sorted(site.rewritten for site in compiled.sites) == [False, True]
    assert [config.get("pattern_matcher") is False for config in configs] == [is_off]


def test_a_graph_that_is_compiled_on_short_inputs_serves_long_ones():
    compiled = Compiled(sigmoid_attention, strict=True)
    for n in (12, 14):
        compiled.matches_eager(*qkv(n, 2 * n + 1))
    assert [site.kernel for site in compiled.sites] == ["chunked"]


def test_scores_of_one_head_may_be_normalised_as_features_are():
    def attention(q, k, v):
        return F.layer_norm(q @ k.T, [N]).softmax(-1) @ v

    compiled = Compiled(attention, strict=True).matches_eager(*qkv(N, batch=()))
    assert [site.kernel for site in compiled.sites] == ["chunked"]


@each_way
@pytest.mark.parametrize("name", ["norm", "std", "median", "argmax"])
def test_a_statistic_of_a_whole_matrix_is_right_without_verification(way, name):
    way(lambda z: getattr(z @ z.T, name)(), verify=False).matches_eager(leaf(2048, 8))


def assert_linear_if_strict_passes(way, make_step, length):
    """`make_step(n)` gives a function and its arguments. Returns whether `strict` passed."""
    peaks = []
    for n in (length, 2 * length):
        torch.compiler.reset()
        function, args = make_step(n)
        call = way(function, strict=True)

        def step(call=call, args=args):
            results = [x for x in call(*args) if torch.is_tensor(x) and x.requires_grad]
            if results:
                sum(x.sum() for x in results).backward()

        if not passes_strict(step):
            return False
        peaks.append(peak(step))
    assert peaks[1] < 3 * peaks[0]
    return True


def without_pairwise_arguments_or_results(seed):
    """The first seed from `seed` whose program neither takes nor returns a pairwise tensor."""
    for candidate in itertools.count(10**7 + 100 * seed):
        program = generate(candidate, (torch.float32,), length=256)
        if "log2" in program.source:
            continue  # its table is too short for longer inputs
        outputs = [x for x in program.function(*program.args) if x is not None]
        if all(math.prod(sorted(x.shape)[-2:]) < 256 * 128 for x in (*program.args, *outputs)):
            return candidate


@each_way
@pytest.mark.parametrize("seed", SEEDS[::8])
def test_a_generated_program_that_passes_is_linear(way, seed):
    seed = without_pairwise_arguments_or_results(seed)

    def make_step(n):
        program = generate(seed, (torch.float32,), length=n)
        return program.function, program.args

    program = generate(seed, (torch.float32,), length=N)
    print(program.source)
    has_passed = assert_linear_if_strict_passes(way, make_step, N)
    assert has_passed or not (program.fusable and way is Compiled)


@each_way
@pytest.mark.parametrize("kind", ["bert", "bloom", "gemma2", "gpt_oss", "llama", "mistral", "t5"])
def test_a_model_passes_and_is_linear(way, kind):
    from tests.test_models import Hidden, padded

    assert assert_linear_if_strict_passes(way, lambda n: (Hidden(kind), padded(n)), N)


def test_returned_scores_are_reported_at_any_length():
    for n in (N, N + 40, N + 90):  # the shapes of later lengths come from formulas
        fused = Fused(lambda q: q @ q.mT)
        fused(leaf(2, n, 8))
        assert [site.original_bytes for site in fused.sites] == [2 * n * n * 4]
