"""Random attention programs, as source code that a failing test can print."""

import math
import os
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

SEEDS = range(*map(int, os.environ.get("ATTN_REWRITE_SEEDS", "0:120").split(":")))

FILLS = ["-math.inf", "-1e4", "torch.finfo(s.dtype).min", "-100.0", "-2.0"]

# Each reads q, k as [B, H, rows, D] and sets s to [B, H, Q, K].
PRODUCTS = [
    "s = q @ k.mT",
    "s = torch.matmul(q * 0.5, k.transpose(-1, -2) / 1.5)",
    "s = (k @ q.transpose(2, 3)).transpose(-1, -2)",
    "s = torch.einsum('bhqd,bhkd->bhqk', q, k)",
    "s = torch.einsum('...id,...jd->...ij', q, k)",
    "s = torch.einsum('qbhd,bdhk->hqkb', q.permute(2, 0, 1, 3), k.permute(0, 3, 1, 2))"
    ".movedim(3, 0)",
    "s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(B, H, Q, K)",
    "s = torch.bmm(q.transpose(0, 1).flatten(0, 1), k.transpose(0, 1).flatten(0, 1).mT)"
    ".unflatten(0, (H, B)).transpose(0, 1)",
    "s = torch.baddbmm(q.new_empty(B * H, Q, K), q.flatten(0, 1), k.flatten(0, 1).mT,"
    " beta=0, alpha=0.7).view(B, H, Q, K)",
    "s = torch.baddbmm({qk}, q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5).reshape(B, H, Q, K)",
]
HIDDEN = [
    "torch.ones(Q, K, dtype=torch.bool).triu(K - Q + 1)",
    "torch.ones(Q, K).tril() == 0",
    "~torch.ones(Q, K).tril(3).triu(-4).bool()",
    "(i < j) | (i - j > 5)",
    "(i - j).abs() > 6",
    "(i < j) | ((i - j) & (i - j - 1) != 0)",
    "i // 8 != j // 8",
    "(j + i) % 3 == 1",
    "torch.eye(Q, K, dtype=torch.bool)",
    "{padding}[:, None, None, :]",
    "{padding}.view(B, 1, 1, K).expand_as(s)",
    "{padding}[torch.arange(B)[:, None, None, None], j] | (j > i + K - Q)",
    "torch.logical_or({padding}[:, None, None], i + 2 < j)",
    "{stored}[1 : Q + 1, :K]",
    "{stored}[:Q, :K].flip(0).repeat(B, 1, 1, 1)",
    "{stored}.T[-Q:, -K:] & (i != j)",
    "{documents}[:, None, :Q, None] != {documents}[:, None, None, :K]",
]
MASKINGS = [
    "s = s.masked_fill({hidden}, {fill})",
    "s = torch.where({hidden}, {fill}, s)",
    "s = s.where(~({hidden}), torch.tensor({fill}, dtype=s.dtype))",
    "s = s + torch.where({hidden}, {fill}, s.new_zeros(()))",
    "s = s + torch.zeros_like(s).masked_fill_({hidden}, {fill})",
    "s = s - ({hidden}).to(s.dtype) * 1e4",
    "m = 1 - ({hidden}).to(s.dtype); s = s * m + (1 - m) * -1e4",
    "s = s.clone(); s.masked_fill_({hidden}, {fill})",
    "s = s.clone(); s[({hidden}).expand_as(s)] = {fill}",
    "s = s.contiguous().clone(); s.view(B, H, 1, Q, K).masked_fill_((i > j + 9), {fill})",
]
BENDS = [
    "s = s / math.sqrt(q.shape[-1])",
    "s = -0.4 * s",
    "s = s * 1.0; s /= 3",
    "s = s * {head}",
    "s = s / ({scalar}.abs() + 1)",
    "s = s + {qk}",
    "s = {bhqk} + s",
    "s = s - {row}",
    "s = s + {column}",
    "s = torch.add(s, {column}, alpha=2)",
    "s = s - {head} * (i - j).abs().to(s.dtype) / 8",
    "s = s + {table}[(i - j).clamp(-4, 4) + 4].permute(2, 0, 1)",
    "s = s + {table}[(j - i) % 9 - 9, 0]",
    "s = s + F.embedding(((i - j).abs() + 1).float().log2().long(), {table}, 2).permute(2, 0, 1)",
    "s = s + {row9}.gather(-1, (i - j).clamp(0, 8).expand(B, H, Q, K))",
    "s = s + {table}.index_select(0, ((i + j) % 9).flatten()).view(Q, K, H).permute(2, 0, 1)",
    "s = torch.tanh(s / 3) * 3",
    "s = s.clamp(-1, 2)",
    "s = F.leaky_relu(s, 0.2)",
    "s = F.softplus(s) + F.gelu(s) * s.sigmoid()",
    "s = torch.maximum(s, {column})",
    "s = (s.reshape(B * H, Q, K) + {qk}).view(B, H, Q, K)",
    "s = (s.reshape(H, B, Q, K) * {head}[:, None]).reshape(B, H, Q, K)",
    "s = (s.permute(0, 2, 3, 1) + {table}[0]).permute(0, 3, 1, 2)",
    "s = s + {qk}.detach()",
    "s = s + ({row} @ {column})",
]
SOFTMAXES = [
    "p = s.softmax(-1)",
    "p = F.softmax(s, 3, dtype=torch.promote_types(s.dtype, torch.float32)).to(v.dtype)",
    "p = s.mT.softmax(-2).mT",
    "p = s.reshape(-1, K).softmax(1).view(B, H, Q, K)",
    "p = (s - s.amax(-1, keepdim=True).detach()).softmax(-1)",
    "e = (s - s.max(-1, keepdim=True).values).exp(); p = e / e.sum(-1, keepdim=True)",
    "e = torch.exp(s - s.max(3)[0].unsqueeze(3)); p = e / e.sum(-1)[..., None]",
    "p = s.to(torch.promote_types(s.dtype, torch.float32)).log_softmax(-1).exp().to(v.dtype)",
    "p = torch.cat([s, {head}.expand(B, H, Q, 1)], -1).softmax(-1)[..., :-1]",
    "p = torch.cat([{row}, s], 3).softmax(-1)[..., 1:]",
]
GATES = [
    "p = p * {head}",
    "p = p.masked_fill({hidden}, 0)",
    "p = p.nan_to_num()",
    "p = p * {qk} / 2",
    "p = F.dropout(p, 0.5, training=False)",
    "unused = p.mean(1)",
]
SUMS = [
    "out = p @ v",
    "out = (v.mT @ p.mT).mT",
    "out = torch.einsum('bhqk,bkhd->bqhd', p, v.transpose(1, 2))",
    "out = torch.einsum('hkbd,bhqk->dqbh', v.permute(1, 2, 0, 3), p)",
    "out = torch.bmm(p.reshape(B * H, Q, K), v.reshape(B * H, K, -1))",
    "out = p.type_as(v).matmul(v).transpose(1, 2).reshape(B, Q, -1)",
]
# Not attention, or not safely: (the step it follows, the code)
NEAR_MISSES = [
    ("scores", "s = s.cumsum(-1) / 4"),
    ("scores", "s = s - s.mean(-2, keepdim=True)"),
    ("scores", "s = s.flip(-1)"),
    ("scores", "s = s.roll(1, 1)"),
    ("scores", "s = s.reshape(B, H, K, Q).mT"),
    ("scores", "s = s.clone(); s[..., 0] = 0"),
    ("scores", "s = s.clone(); s[0].mul_(2)"),
    ("scores", "s = s.detach()"),
    ("scores", "extra = s"),
    ("weights", "p = p * p"),
    ("weights", "p = p + 0.01"),
    ("weights", "p = p.detach()"),
    ("weights", "p = s.softmax(-2)"),
    ("weights", "p = s.softmax(1)"),
    ("weights", "p = p.flip(-2)"),
    ("weights", "p = p[:1].expand(B, -1, -1, -1)"),
    ("weights", "p = p.reshape(H, B, Q, K).transpose(0, 1)"),
    ("weights", "extra = p.sum(-2)"),
    ("weights", "v = v.clone(); v[0] *= 2"),
    ("scores", "s = s - s.mT.mean(-1, keepdim=True).mT.cumsum(-1)"),
    ("weights", "p = p / p.sum(-2, keepdim=True).add(1)"),
]
# Research spellings, which a kernel or a region must take: (the step it follows, the code)
ROW_WISE = [
    ("scores", "s = s + 0.5 * (q.flip(-1) @ k.sin().mT)"),
    ("scores", "s = s - (q[..., None, :] * k.cos()[:, :, None]).sum(-1)"),
    ("scores", "s = s - (q[..., None, :] - k[:, :, None]).square().mean(-1)"),
    ("scores", "s = s + F.pad(q @ k.mT, (1, 0)).view(B, H, K + 1, Q)[:, :, 1:].view_as(s)"),
    ("scores", "s = s + F.pad(q @ k.mT, (0, 0, 1, 0))[:, :, :-1]"),
    ("scores", "s = s + torch.einsum('bhid,ijd->bhij', q, {vectors}[(i - j).clamp(-4, 4) + 4])"),
    ("scores", "s = s + (q @ {vectors}.T).gather(-1, ((i - j) % 9).expand(B, H, Q, K))"),
    ("scores", "s = s.contiguous().clone(); s[:, :, 1:, 1:] += {column}[..., 1:]"),
    ("scores", "s = s.contiguous().clone(); s.flatten(0, 1)[-1, :, 0].fill_(0.5)"),
    ("scores", "s = s - s.sigmoid().flip(-1).cumsum(-1).flip(-1) / K"),
    ("weights", "p = torch.einsum('bhij,hg->bgij', p, {mix})"),
    ("weights", "p = F.linear(p.permute(0, 2, 3, 1), {mix}).permute(0, 3, 1, 2)"),
    ("weights", "p = F.conv2d(p, {mix}[..., None, None])"),
    ("weights", "p = p * {column}.abs(); p = p / (p.sum(-1, keepdim=True) + 1e-2)"),
    ("weights", "p = s.sigmoid() + p"),
    ("weights", "p = (p * p).tril(1)"),
    ("weights", "p = torch.cat([p[..., 1::2], p[..., ::2]], -1)"),
    ("weights", "p = torch.cat(p.split([1, K - 1], -1)[::-1], -1)"),
    ("weights", "extra = p.sum((1, 2))"),
    ("weights", "extra = p.square().mean()"),
    ("weights", "extra = p.mT @ q"),
    ("weights", "extra = p[:, :, -1].clone()"),
    ("weights", "extra = s.logsumexp(-1)"),
    ("weights", "extra = p"),
    ("weights", "extra = p.mean(1)"),
]
# Around the site: (before it, after it). `state` is an argument that needs no gradient.
EFFECTS = [
    ("state[..., :1] = q.detach().mean()", ""),
    ("", "state.mul_(0.5)"),
    ("state.add_(1)", "state.copy_(state.flip(-1))"),
    ("k = k * 1", "k.register_hook(lambda g: g / 4) if k.requires_grad else None"),
    ("", "out = out.mul_(2)"),
    ("", ""),
]


@dataclass
class Program:
    source: str
    args: list
    fusable: bool  # as one site
    linear: bool  # whether nothing may stay quadratic

    @property
    def function(self):
        names = {"torch": torch, "F": F, "math": math}
        exec(compile(self.source, "program.py", "exec"), names)
        return names["attention"]


class _Arguments(dict):
    """Makes a new argument of the kind named by each `{field}` in a template."""

    def __init__(self, rng, dtype, b, h, q, k, d, steps):
        """A padded length is a whole number of `steps`ths of the keys."""
        self.steps = steps
        self.rng, self.dtype, self.tensors = rng, dtype, {}
        self.b, self.k, self.n = b, k, max(q, k) + 1
        self.shapes = {
            "qk": (q, k),
            "bhqk": (b, h, q, k),
            "head": (h, 1, 1),
            "scalar": (),
            "row": (b, h, q, 1),
            "row9": (b, h, q, 9),
            "column": (b, 1, 1, k),
            "table": (9, h),
            "vectors": (9, d),
            "mix": (h, h),
        }

    def add(self, x):
        name = f"x{len(self.tensors)}"
        self.tensors[name] = x
        return name

    def __missing__(self, kind):
        rng = self.rng
        if kind == "fill":
            return rng.choice(FILLS)
        if kind == "hidden":
            return rng.choice(HIDDEN).format_map(self)
        if kind == "padding":
            lengths = torch.tensor([rng.randint(0, self.steps) for _ in range(self.b)])
            lengths = lengths * self.k // self.steps
            hidden = torch.arange(self.k) >= lengths[:, None]
            return self.add(hidden.flip(1) if rng.random() < 0.5 else hidden)
        if kind == "stored":
            return self.add(torch.rand(self.n, self.n) < rng.choice([0.2, 0.9]))
        if kind == "documents":
            return self.add(torch.randint(3, (self.b, self.n)).sort().values)
        x = torch.randn(self.shapes[kind], dtype=self.dtype)
        return self.add(x.requires_grad_(rng.random() < 0.7))


DTYPES = (torch.float32,) * 5 + (torch.float64, torch.float16, torch.bfloat16)


def generate(seed, dtypes=DTYPES, length=None):
    """With a `length`, the queries and keys have it, and the source is the same at any length."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice(dtypes)
    b, h, d = rng.choice([1, 2, 3]), rng.choice([1, 2, 4]), rng.choice([1, 4, 8])
    k = rng.choice([2, 4, 19, 70, 150])
    q = rng.choice([k, k, 1, 4, 33])
    groups = rng.choice([g for g in (1, 1, 2, 4) if h % g == 0])
    arguments = _Arguments(rng, dtype, b, h, length or q, length or k, d, steps=k)
    q, k = length or q, length or k

    def tensor(heads, rows, width):
        shape, order = (b, heads, rows, width), rng.sample(range(4), 4)
        x = torch.randn([shape[dim] for dim in order], dtype=dtype)
        return x.permute([order.index(dim) for dim in range(4)]).requires_grad_(rng.random() < 0.9)

    inputs = [
        tensor(h, q, d),
        tensor(h // groups, k, d),
        tensor(h // groups, k, rng.choice([d, 5])),
    ]
    share = rng.choice(
        [
            f"x.repeat_interleave({groups}, 1)",
            f"x.repeat(1, {groups}, 1, 1)",
            f"x[:, :, None].expand(-1, -1, {groups}, -1, -1).flatten(1, 2)",
        ]
    )
    scores = [
        rng.choice(PRODUCTS),
        *rng.choices(BENDS, k=rng.randint(0, 3)),
        *rng.choices(MASKINGS, k=rng.randint(0, 2)),
    ]
    weights = [rng.choice(SOFTMAXES), *rng.choices(GATES, k=rng.choice([0, 0, 1, 2]))]
    if rng.random() < 0.1:
        weights.append("p = p - {scalar} * (q.flip(-1) @ k.mT).softmax(-1)")
    others = rng.choices([[], ROW_WISE, NEAR_MISSES], [5, 3, 2])[0]
    if others:
        where, step = rng.choice(others)
        scores.insert(1, step) if where == "scores" else weights.append(step)
    before, after = "", ""
    if rng.random() < 0.3:
        before, after = rng.choice(EFFECTS)
        state = torch.randn(rng.choice([(q, k), (b, 1, 1, k)]), dtype=dtype)
        before = f"state = {arguments.add(state)}; {before}"
        scores.append("s = s + state")
    steps = before, *scores, *weights, rng.choice(SUMS), after
    lines = [
        f"k, v = ({share} for x in (k, v))",
        "(B, H, Q, _), K, extra = q.shape, k.shape[2], None",
        "i, j = torch.arange(Q)[:, None], torch.arange(K)",
        *(line.format_map(arguments) for line in steps if line),
        "return out, extra",
    ]
    header = f"def attention({', '.join(['q', 'k', 'v', *arguments.tensors])}):"
    source, args = "\n    ".join([header, *lines]), [*inputs, *arguments.tensors.values()]
    return Program(source, args, not others, others is ROW_WISE and min(q, k) > 16)
