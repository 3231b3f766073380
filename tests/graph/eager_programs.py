"""Random modules that do what only eager code can: loops, hooks, checkpoints, in-place reshapes.

Each is source code that a failing test can print. Its `Model` takes q, k and v of one shape.
"""

import math
import random
from dataclasses import dataclass
from textwrap import dedent, indent

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

# Parts of attention on q, k and v of [B, H, N, D], where `future` is a causal mask.
PRODUCTS = [
    "s = q @ k.mT / 3",
    "s = torch.einsum('bhqd,bhkd->bhqk', q * 0.5, k)",
    "s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(B, H, N, N)",
]
MASKINGS = ["", "s = s.masked_fill(future, -math.inf)", "s = s - future.to(s.dtype) * 1e4"]
FUTURES = [
    "future = torch.ones(N, N, dtype=torch.bool).triu(1)",
    "future = torch.arange(N)[:, None] < torch.arange(N)",
]

# Each sets `out`, and some `extra`.
LOOPS = {
    "linear attention": """
        state, outputs = {state}, []
        for t in range(4 * {rounds}):
            {state_update}
            outputs.append(q[:, :, t, None] @ state)
        out, extra = torch.cat(outputs, 2), state""",
    "recurrence on the scores": """
        {product}
        for _ in range({rounds}):
            s = {score_update}
        out = s.softmax(-1) @ v""",
    "Sinkhorn on the scalings": """
        {product}
        kernel, rows = (s / 4).exp(), torch.ones_like(q[..., :1])
        for _ in range({rounds}):
            columns = 1 / (kernel.mT @ rows)
            rows = 1 / (kernel @ columns)
        out = rows * (kernel @ (columns * v))""",
    "Sinkhorn on the scores": """
        {product}
        for _ in range({rounds}):
            s = s - s.logsumexp(-1, keepdim=True)
            s = s - s.logsumexp(-2, keepdim=True)
        out = s.exp() @ v""",
    "mask filled in a loop": """
        mask = {blank}
        for t in range(0, N, {step}):
            {mask_write}
        {product}
        out, extra = (s + mask).softmax(-1) @ v, {mask_or_none}""",
    "image filled in a loop": """
        image = torch.zeros(B, H, N, N, dtype=q.dtype)
        for row in range(0, N - D, D):
            for column in range(0, N - D, {step}):
                image[..., row : row + D, column : column + D] {assigns} q[:, :, row : row + D]
        out, extra = image @ v, image.flip(-1)""",
    "residual scores": """
        out, previous = v, 0
        for _ in range({rounds}):
            {product}
            previous = s = s + previous
            {masking}
            out = s.softmax(-1) @ out
            q = q + out""",
    "weights accumulated over steps": """
        out, extra = v, torch.zeros(B, H, N, N, dtype=q.dtype)
        for _ in range({rounds}):
            {product}
            {masking}
            p = s.softmax(-1)
            out = p @ out
            {accumulate}
            q = q + out""",
    "weights accumulated over calls": """
        {product}
        p = s.softmax(-1)
        out = p @ v
        self.seen['total'] = 0.9 * self.seen.get('total', 0) + p.detach().mean(1)""",
    "mask rewritten between layers": """
        out, mask = v, {blank}
        for t in range({rounds}):
            {product}
            out = (s + mask).softmax(-1) @ out
            {mask_write}
        extra = {mask_or_none}""",
}

# Each makes the gradient of `{x}` seen, or changes it.
TENSOR_HOOKS = [
    "{x}.register_hook(self.keeper('hook of {x}'))",
    "{x}.register_hook(lambda grad: grad.clamp(min=0))",
    "{x}.register_hook(lambda grad: 2 * grad).remove()",
    "{x}.retain_grad(); self.retained.append({x})",
    "{x}.grad_fn.register_prehook(self.keeper('prehook of the node of {x}'))",
]
# Not for the output, whose node is the kernel's and has other inputs than eager's.
NODE_HOOK = "{x}.grad_fn.register_hook(self.keeper('hook of the node of {x}'))"
MODULE_HOOKS = [
    "self.{layer}.register_backward_hook(self.keeper('backward hook'))",
    "self.{layer}.register_full_backward_hook(self.keeper('full backward hook'))",
    "self.{layer}.register_full_backward_pre_hook(self.keeper('backward pre-hook'))",
    "self.{layer}.register_forward_hook(self.keeper('forward hook'))",
]
# Each sets `view`, and goes on through it or, in the last, past it.
VIEWS = [
    "view = p.view(B * H, N, N); p = view.view(B, H, N, N)",
    "view = p.mT; p = view.mT",
    "view = p[None]; p = view[0]",
    "view = p[:, :1]",
]

# None changes a value that the other pass of a checkpoint would not, so eager's passes agree.
INTERFERENCES = [
    "if s.requires_grad: s.register_hook(lambda grad: None)",
    "if s.requires_grad: s.retain_grad()",
    "if torch.is_grad_enabled(): s.data.clamp_(max=1e4)",
    "s.data.masked_fill_(future, -1e4)",
]
CHECKPOINTS = [
    "checkpoint({function}, {arguments}, use_reentrant=True)",
    "checkpoint({function}, {arguments}, use_reentrant=False)",
    "OwnCheckpoint.apply({function}, {arguments})",
]
BIASES = [
    "bias = q.new_zeros(())",
    "bias = torch.full((N, N), -1e4, dtype=q.dtype).triu(1)",
    "bias = (torch.arange(N)[:, None] - torch.arange(N)).abs() * -0.25",
    "bias = self.table[(torch.arange(N)[:, None] - torch.arange(N)).clamp(-4, 4) + 4]",
    "bias = q[..., :1] * k[..., :1].mT",
]

# Programs without attention. Each of these sets x to [N, N], where `a` and `b` are [N, D].
SQUARES = [
    "x = torch.zeros(N, N) + a[:, 0]",
    "x = torch.ones(N, N).triu(1)",
    "x = torch.full((N, N), 0.5)",
    "x = torch.empty(N, N).normal_()",
    "x = nn.init.constant_(torch.empty(N, N), 0.5)",
    "x = nn.init.xavier_uniform_(torch.empty(N, N))",
    "x = torch.zeros(1, 1, N, N).squeeze_(0).squeeze_(0)",
    "x = torch.ones(N, N, out=torch.empty(0))",
    "x = torch.ones(N, N).requires_grad_(); self.retained.append(x); x = x * 2",
    "x = a[:, :1] + b[:, 0]",
    "x = a[:, :1] * b[None, :, 1]",
    "x = (torch.arange(N)[:, None] > torch.arange(N)).float()",
]
SQUARE_STEPS = [
    "x = x.clone().unsqueeze_(0)[0]",
    "x = x + 1; x.t_()",
    "x = x * 2; x.transpose_(0, 1)",
    "x = x.detach().clone().resize_(N * N).view(N, N)",
    "x = x + 0; x.detach_()",
    "x = x + 0; x.data = b[:, :1].detach() - b[:, 1].detach()",
    "x = x + 0; x.data.clamp_(-0.5, 0.5)",
    "x = x + 0; x.diagonal().zero_()",
    "x = x + 0; x[: N // 2, :D] += a[: N // 2]",
    "x = x + 0; x.detach().numpy()[0] = 3",
    "x = torch.add(x.detach(), 1, out=torch.zeros(N + 1, N + 1).resize_(0))",
    "x = F.dropout(x, 0.25)",
    "x = F.dropout(F.gelu(x), 0.5, inplace=True)",
    "x = x * torch.rand_like(x)",
    "self.lazy = self.lazy or nn.LazyLinear(N); x = F.dropout(self.lazy(x).relu(), 0.1)",
    "self.made = self.made or nn.Linear(N, N); x = self.made(x)",
    "x = F.avg_pool2d(x[None], 3, 1, 1)[0]",
    "x = F.layer_norm(x, (N,))",
    "self.seen['kept'] = x.detach()",
]
SQUARE_ENDS = ["out = x * b[:, 0]", "out, extra = x + a[:, :1], x", "out = x[:, :D] * b"]

# What a `{field}` in a template may stand for
FIELDS = {
    "product": PRODUCTS,
    "masking": MASKINGS,
    "rounds": ["2", "3", "5"],
    "step": ["3", "8"],
    "assigns": ["=", "+="],
    "layer": ["softmax", "dropout"],
    "state": ["torch.zeros(B, H, D, D, dtype=q.dtype)", "k[:, :, :D].mT @ v[:, :, :D]"],
    "state_update": [
        "state = 0.9 * state + k[:, :, t, :, None] * v[:, :, t, None]",
        "state = state + torch.einsum('bhd,bhe->bhde', k[:, :, t], v[:, :, t])",
        "state = state + k[:, :, t, :, None] @ (v[:, :, t, None] - k[:, :, t, None] @ state / D)",
    ],
    "score_update": ["s.tanh() + 0.5 * s", "s + s.softmax(-1)", "(s + s.mT) / 2 + q @ v.mT / 8"],
    "blank": [
        "torch.zeros(N, N, dtype=q.dtype)",
        "torch.full((N, N), -3.0, dtype=q.dtype).triu(1)",
    ],
    "mask_write": [
        "mask[t : t + 3, t + 1 :] = -1e4",
        "mask[:, t] -= 2",
        "mask[t].fill_(0.5)",
        "mask.data.diagonal(t + 1).fill_(-1e4)",
        "mask.numpy()[t:, 1] = -1e4",
        "mask.masked_fill_(future.roll(t, 0), -2)",
        "mask = mask.mT - future.to(q.dtype)",
    ],
    "mask_or_none": ["mask", "None"],
    "accumulate": [
        "extra = extra + p",
        "extra += p.detach()",
        "extra = torch.maximum(extra, p.detach().mean(1, keepdim=True))",
        "extra = p @ (extra + torch.eye(N))",
    ],
}


class OwnCheckpoint(torch.autograd.Function):
    """A checkpoint as repositories write their own, which PyTorch knows nothing of."""

    @staticmethod
    def forward(ctx, function, *args):
        ctx.function, ctx.random_state = function, torch.get_rng_state()
        ctx.save_for_backward(*args)
        return function(*args)

    @staticmethod
    def backward(ctx, grad):
        args = [x.detach().requires_grad_(x.requires_grad) for x in ctx.saved_tensors]
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.set_rng_state(ctx.random_state)
            out = ctx.function(*args)
        out.backward(grad)
        return None, *(x.grad for x in args)


class Observed(nn.Module):
    """The base of every `Model`. A test compares what it keeps with eager's."""

    def __init__(self):
        super().__init__()
        self.seen, self.retained = {}, []  # values, and tensors whose `.grad` is of interest

    def keeper(self, name):
        """A hook of any kind, which keeps its arguments under `name`."""

        def keep(*args):
            self.seen[name] = [x for x in args if not isinstance(x, nn.Module)]

        return keep


@dataclass
class EagerProgram:
    source: str
    shape: tuple[int, ...]  # of q, k and v
    dtype: torch.dtype
    train: bool = True
    fusable: bool = False  # whether its first call must rewrite a site

    def model(self, **settings):
        names = {"torch": torch, "nn": nn, "F": F, "math": math, "checkpoint": checkpoint}
        names |= {"Observed": Observed, "OwnCheckpoint": OwnCheckpoint, **settings}
        exec(compile(self.source, "program.py", "exec"), names)
        torch.manual_seed(0)
        return names["Model"]().to(self.dtype)


class _Choices(dict):
    """Fills each `{field}` in a template at random."""

    def __init__(self, rng):
        self.rng = rng

    def __missing__(self, field):
        return self.rng.choice(FIELDS[field])


def _method(signature, lines):
    return indent(f"def {signature}:\n" + indent("\n".join(filter(None, lines)), "    "), "    ")


def _module(name, setup, forward, arguments="q, k, v"):
    """The source of a module's class."""
    return "\n".join(
        [
            f"class {name}(Observed):",
            _method("__init__(self)", ["super().__init__()", *setup]),
            _method(f"forward(self, {arguments})", ["B, H, N, D = q.shape", *forward]),
        ]
    )


def _small_shape(rng):
    """Long enough for its width to be fused at any size."""
    return rng.choice([1, 2]), rng.choice([1, 2]), rng.choice([24, 37]), rng.choice([4, 8])


def with_a_loop(seed):
    rng = random.Random(f"loop {seed}")
    kind = [*LOOPS][seed % len(LOOPS)]
    body = dedent(LOOPS[kind]).strip().format_map(_Choices(rng))
    source = _module("Model", [], ["extra = None", rng.choice(FUTURES), body, "return out, extra"])
    fusable = kind == "weights accumulated over calls"
    return EagerProgram(source, _small_shape(rng), torch.float64, rng.random() < 0.7, fusable)


def with_hooks(seed):
    """Attention with one or two hooks: on a layer, or on scores, weights, a view or the output."""
    rng = random.Random(f"hooks {seed}")
    setup = ["self.softmax, self.dropout = nn.Softmax(-1), nn.Dropout(0.0)"]
    before, after = [], []  # the second product
    targets = rng.sample(["layer", "s", "p", "view", "out"], rng.choice([1, 1, 2]))
    for target in targets:
        if target == "layer":
            setup.append(rng.choice(MODULE_HOOKS))
        elif target == "out":
            after.append(rng.choice(TENSOR_HOOKS).format(x=target))
        else:
            hook = rng.choice([*TENSOR_HOOKS, NODE_HOOK]).format(x=target)
            rng.choice([before, after]).append(hook)
    forward = [
        *(rng.choice(FUTURES), "{product}", "{masking}", "p = self.dropout(self.softmax(s))"),
        rng.choice(VIEWS) if "view" in targets else "",
        *(*before, "out = p @ v", *after),
        rng.choice(["return out", "return out, p"]),
    ]
    source = _module("Model", setup, forward).format_map(_Choices(rng))
    return EagerProgram(source, _small_shape(rng), torch.float64, fusable=targets == ["out"])


def with_checkpoints(seed):
    """Layers of attention with dropout, linear in v. `model(CHECKPOINTED=False)` stores all."""
    rng = random.Random(f"checkpoints {seed}")
    interference = rng.choice(INTERFERENCES) if rng.random() < 0.5 else ""
    attend = [
        *(rng.choice(FUTURES), "{product}", "s = s + bias", interference, "{masking}"),
        rng.choice(["p = F.dropout(s.softmax(-1), 0.3)", "p = self.dropout(s.softmax(-1))"]),
        rng.choice(["return p @ v", "return F.dropout(p @ v, 0.2)"]),
    ]
    dropout, arguments = "self.dropout = nn.Dropout(0.3)", "q, k, v, bias"
    inner = rng.choice(["self.layer", "self.layer.forward", "self.attend"])

    def checkpointed(function):
        call = rng.choice(CHECKPOINTS).format(function=function, arguments=arguments)
        return f"{call} if CHECKPOINTED else {function}({arguments})"

    setup = [dropout, "self.layer = Layer()", "self.table = nn.Parameter(torch.randn(9))"]
    forward = [
        rng.choice(BIASES),
        f"for _ in range({rng.choice([1, 2])}):",
        f"    v = {checkpointed(rng.choice([inner, inner, 'self.nested']))}",
        "return v",
    ]
    parts = [
        _module("Layer", [dropout], attend, arguments),
        _module("Model", setup, forward),
        _method(f"attend(self, {arguments})", ["B, H, N, D = q.shape", *attend]),
        _method(f"nested(self, {arguments})", [f"return {checkpointed(inner)}"]),
    ]
    source = "\n".join(parts).format_map(_Choices(rng))
    dtype = rng.choice([torch.float32, torch.float64, torch.float64])
    return EagerProgram(source, _small_shape(rng), dtype, fusable=not interference)


def without_attention(seed):
    """Square tensors that are large enough for `fuse` to notice as it is shipped."""
    rng = random.Random(f"no attention {seed}")
    steps = rng.sample(SQUARE_STEPS, rng.randint(1, 3))
    setup = ["self.made = self.lazy = None"]
    forward = ["a, b, extra = q[0, 0], k[0, 0], None", SQUARES[seed % len(SQUARES)], *steps]
    source = _module("Model", setup, [*forward, rng.choice(SQUARE_ENDS), "return out, extra"])
    return EagerProgram(source, (1, 1, 512, 8), torch.float32, rng.random() < 0.7)
