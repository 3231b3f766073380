"""Models without softmax attention, with random weights. `fuse` should cost them nothing."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import attn_rewrite
from bench.work import Work

VOCABULARY = 1000


def _convolutions(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()),
        *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()),
    )


class UNet(nn.Module):
    """One level, which holds the `depth` levels below it, each at half the resolution."""

    def __init__(self, depth: int, inputs: int = 3, width: int = 32) -> None:
        super().__init__()
        self.down = _convolutions(inputs, width)
        self.below = UNet(depth - 1, width, 2 * width) if depth else None
        self.up = _convolutions(3 * width, width) if depth else None

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        if self.below is None:
            return x
        coarse = F.interpolate(self.below(F.avg_pool2d(x, 2)), scale_factor=2)
        return self.up(torch.cat([x, coarse], 1))


class LinearAttentionBlock(nn.Module):
    """Causal linear attention: pairs within a chunk, and a decaying state for earlier chunks."""

    HEADS, HEAD_WIDTH, CHUNK = 8, 128, 64
    WIDTH = HEADS * HEAD_WIDTH

    def __init__(self) -> None:
        super().__init__()
        width = self.WIDTH
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(2, (3, self.HEADS, -1)).permute(2, 0, 3, 1, 4)
        shape = len(x), self.HEADS, self.HEAD_WIDTH, self.HEAD_WIDTH
        state, outputs = torch.zeros(shape, dtype=x.dtype, device=x.device), []
        for q, k, v in qkv.split(self.CHUNK, 3):  # each [batch, heads, chunk, head width]
            outputs.append((q @ k.mT).tril() @ v + q @ state)
            state = 0.9 * state + k.mT @ v
        x = x + self.output(torch.cat(outputs, 2).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GatedMlpBlock(nn.Module):
    """A block of gMLP, in which a learned [length, length] matrix mixes the tokens."""

    WIDTH = 512

    def __init__(self, length: int) -> None:
        super().__init__()
        width, hidden = self.WIDTH, 3 * self.WIDTH
        self.expand = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * hidden), nn.GELU())
        self.norm, self.mix = nn.LayerNorm(hidden), nn.Linear(length, length)
        self.output = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        content, gate = self.expand(x).chunk(2, -1)
        return x + self.output(content * self.mix(self.norm(gate).mT).mT)


def _resnet(depth: int, side: int) -> nn.Module:
    import transformers

    resnet18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    return transformers.ResNetModel(transformers.ResNetConfig(**{18: resnet18, 50: {}}[depth]))


def _unet(depth: int, side: int) -> nn.Module:
    return UNet(depth)


def _linear_attention(depth: int, length: int) -> nn.Module:
    blocks = (LinearAttentionBlock() for _ in range(depth))
    return nn.Sequential(nn.Embedding(VOCABULARY, LinearAttentionBlock.WIDTH), *blocks)


def _gmlp(depth: int, length: int) -> nn.Module:
    blocks = (GatedMlpBlock(length) for _ in range(depth))
    return nn.Sequential(nn.Embedding(VOCABULARY, GatedMlpBlock.WIDTH), *blocks)


def _mamba(depth: int, length: int) -> nn.Module:
    """At Mamba-130M's width. Without its optional kernels, the library scans in PyTorch."""
    import transformers

    settings = {"vocab_size": VOCABULARY, "num_hidden_layers": depth, "use_cache": False}
    return transformers.MambaModel(transformers.MambaConfig(**settings))


OF_IMAGES = {"resnet": _resnet, "unet": _unet}
OF_TOKENS = {"linear attention": _linear_attention, "gmlp": _gmlp, "mamba": _mamba}


def _hidden(model: nn.Module, x: Tensor) -> Tensor:
    out = model(x)
    return out if isinstance(out, Tensor) else out.last_hidden_state


def work(name: str, batch: int, length: int, depth: int, dtype: torch.dtype, device: str) -> Work:
    """The named model, and a fused twin with the same weights. An image's side is `length`."""
    model = (OF_IMAGES | OF_TOKENS)[name](depth, length).to(device, dtype).eval()
    fused = attn_rewrite.fuse(copy.deepcopy(model))
    fused.load_state_dict(model.state_dict(keep_vars=True), assign=True)
    if name in OF_IMAGES:
        x = torch.randn(batch, 3, length, length, dtype=dtype, device=device)
    else:
        x = torch.randint(VOCABULARY, (batch, length), device=device)
    parameters = tuple(model.parameters())
    return Work(partial(_hidden, model), (x,), parameters=parameters, fused=partial(_hidden, fused))
