"""Real process groups on loopback: two gloo ranks on a CPU, and one NCCL rank for each GPU, up to two."""

import importlib.util

import pytest
import torch

from tests.support import process
from tests.support.stack import DEVICE

RANKS = min(torch.cuda.device_count(), 2) or 2


def run_on_ranks(folder, *cases):
    done = process.python(
        *("-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--rdzv-backend=c10d"),
        *(
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
            "-m",
            "tests.integrations.distributed.ranks",
            *cases,
        ),
        ROPE_PATCH_BACKEND="triton",
        SHARED_FOLDER=str(folder),
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    missing = [case for case in cases for rank in range(RANKS) if f"{case} passed on rank {rank}" not in done.stdout]
    assert not missing, done.stderr[-6000:]


@pytest.mark.stacks
def test_sharded_models_give_stocks_gradients(tmp_path):
    run_on_ranks(tmp_path, "ddp", "fsdp2", *["tensor_parallel", "context_parallel"] * (RANKS > 1))


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed") or DEVICE != "cpu", reason="needs DeepSpeed on a CPU")
def test_deepspeed_zero3_and_ulysses(tmp_path):
    run_on_ranks(tmp_path, "zero3", "ulysses", "zero3_on_one_rank")
