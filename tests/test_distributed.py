"""Two gloo ranks on loopback give the single-process loss and gradients."""

import copy
import datetime

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from attn_rewrite.kernels.tiled import kernel as tiled
from attn_rewrite.rewriting import UnfusedWarning
from tests.support import Compiled, Fused, ages, break_kernels

N = 24


class Layer(nn.Module):
    def __init__(self, relative):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(512, 512) for _ in range(4))
        # A parameter between the two products, large enough to end one of DDP's buckets
        self.relative = nn.Embedding(2 * N, 6000) if relative else None

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, 128)).transpose(1, 2) for f in (self.q, self.k, self.v))
        scores = q @ k.mT / 3
        if self.relative:
            scores = scores + self.relative(ages(N) + N)[..., 0]
        weights = scores.masked_fill(ages(N) < 0, -1e9).softmax(-1)
        return x + self.out((weights @ v).transpose(1, 2).flatten(2))


def ddp(model, mesh, **options):
    return [Compiled(DistributedDataParallel(model, bucket_cap_mb=1), **options)]


def fsdp(model, mesh):
    compiled = [Compiled(layer.forward) for layer in model]
    for layer, forward in zip(model, compiled, strict=True):
        layer.forward = forward
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return [model, *compiled]


def fused_ddp(model, mesh):
    fused = Fused(model, at_any_size=True)
    return [DistributedDataParallel(model, bucket_cap_mb=1), fused]


def fused_fsdp(model, mesh):
    fused = Fused(model, at_any_size=True)
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return [model, fused]


def tensor_parallel(model, mesh, **options):
    for layer in model:
        plan = {name: ColwiseParallel() for name in "qkv"} | {"out": RowwiseParallel()}
        parallelize_module(layer, mesh, plan)
    return [Compiled(model, **options)]


def compare(wrap, mesh, relative=False, **options):
    """Returns the sites that the backend met."""
    torch.compiler.reset()
    torch.manual_seed(0)
    single, x = nn.Sequential(Layer(relative), Layer(relative)), torch.randn(4, N, 512)
    model = copy.deepcopy(single)
    want = single(x).square().mean()
    want.backward()

    run, *parts = wrap(model, mesh, **options)
    loss = run(x if wrap is tensor_parallel else x.chunk(2)[dist.get_rank()]).square().mean()
    loss.backward()
    total = loss.detach().clone()
    dist.all_reduce(total)
    torch.testing.assert_close(total / 2, want)
    for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
        grad = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
        torch.testing.assert_close(grad, theirs.grad)
    return [site for part in parts or [run] for site in part.sites]


def rank_main(rank, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))

    for relative in (False, True):
        assert [site.verified for site in compare(ddp, mesh, relative)] == [True, True]
    assert [site.verified for site in compare(fsdp, mesh)] in ([True], [True, True])
    for wrap in fused_ddp, fused_fsdp:
        assert {site.verified for site in compare(wrap, mesh)} == {True}
    # Only rank 0 verifies, so a collective in verification would hang or pair up wrongly.
    sites = compare(tensor_parallel, mesh, verify=rank == 0)
    assert [(site.rewritten, site.verified) for site in sites] == [(True, rank == 0 or None)] * 2

    if rank == 0:  # a rank whose kernel is wrong falls back alone
        break_kernels(pytest.MonkeyPatch(), forward=lambda p: [x * 2 for x in tiled.forward(p)])
        with pytest.warns(UnfusedWarning):
            assert [site.rewritten for site in compare(ddp, mesh)] == [False, False]
    else:
        assert [site.rewritten for site in compare(ddp, mesh)] == [True, True]
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_gloo_available(), reason="needs gloo")
@pytest.mark.slow
def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank_main, (tmp_path / "store",), nprocs=2)
