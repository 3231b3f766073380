"""Data-parallel training with fused attention.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py
"""

import os

import torch
import torch.distributed as dist
from standard_attention import StandardAttention
from torch.nn.parallel import DistributedDataParallel

import attn_rewrite


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    torch.manual_seed(dist.get_rank())

    model = DistributedDataParallel(StandardAttention(64, 4).to(device))
    options = {"compiler": "inductor" if on_gpus else "aot_eager"}
    forward = torch.compile(model, backend="attn_rewrite", options=options)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for step in range(5):
        x = torch.randn(2, 512, 64, device=device)
        loss = (forward(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    for site in attn_rewrite.compiled_report().sites:
        print(f"rank {dist.get_rank()}: {site.kernel} kernel, verified: {site.verified}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
