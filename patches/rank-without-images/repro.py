"""DDP on a vision model, with micro-batches that happen to hold no image. One rank is enough to show it."""

import os

import torch

from rope_patch.testing import tiny_model

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
try:
    model = torch.nn.parallel.DistributedDataParallel(tiny_model("qwen3_vl").train())
    ids = torch.arange(8)[None]
    for _ in range(2):
        model(input_ids=ids, labels=ids).loss.backward()
    assert not any(weight.grad.any() for weight in model.module.model.visual.parameters())
finally:
    torch.distributed.destroy_process_group()
