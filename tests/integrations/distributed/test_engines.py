"""Real process groups on loopback: two gloo ranks on a CPU, and one NCCL rank for each GPU, up to two."""

import importlib.util

import pytest
import torch

from tests.integrations.distributed.launch import run_on_ranks
from tests.support.stack import DEVICE

RANKS = min(torch.cuda.device_count(), 2) or 2


def run(folder, *cases):
    run_on_ranks("ranks", RANKS, cases, ROPE_PATCH_BACKEND="triton", SHARED_FOLDER=str(folder))


@pytest.mark.stacks
def test_sharded_models_give_the_unpatched_gradients(tmp_path):
    run(tmp_path, "ddp", "fsdp2", *["tensor_parallel", "context_parallel"] * (RANKS > 1))


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed") or DEVICE != "cpu", reason="needs DeepSpeed on a CPU")
def test_deepspeed_zero3(tmp_path):
    run(tmp_path, "zero3", "zero3_on_one_rank")
