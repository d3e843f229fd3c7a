"""Rollouts in a fresh process, in which `apply` comes before any import, and under DDP."""

import pytest

from tests.generation.rollouts import needs_recent_loop
from tests.support.process import python

pytestmark = [pytest.mark.slow, needs_recent_loop]

SCRIPT = """
import sys

import rope_patch

rope_patch.apply(strict=True)
import transformers.modeling_utils

import pytest
import torch

from tests.generation import graph_stand_in, test_trainers
from tests.support.process import end_rank

graph_stand_in.install(pytest.MonkeyPatch())


def train():
    trainer = test_trainers.trainer_for("GRPO", sys.argv[1], "qwen3_vl", [rope_patch.RopePatchCallback()], lora=True)
    assert max(test_trainers.logged_gaps(trainer)) < 1e-4
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return trainer.model.state_dict(), {item.name for item in rope_patch.status().optimisations if item.on}


weights, optimisations = train()
assert optimisations >= {"shared_prefill", "graph_decoding"}, rope_patch.status()
rope_patch.apply(strict=True, skip=["shared_prefill", "graph_decoding"])
expected, optimisations = train()
assert optimisations.isdisjoint({"shared_prefill", "graph_decoding"})
torch.testing.assert_close(weights, expected, atol=1e-6, rtol=0)
end_rank()
"""


def test_two_ranks_train_as_they_do_with_eager_rollouts(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
    loopback = ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    python(*launcher, *loopback, script, tmp_path, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
