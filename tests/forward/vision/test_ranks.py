"""Two gloo processes on loopback, with different numbers of images or none, against one process."""

import os
import socket
import subprocess
import sys

import pytest
import torch

import rope_patch
from tests.support.catalogue import ROOT

ranks = pytest.importorskip("tests.forward.vision.ranks")


@pytest.fixture(scope="module")
def gradients_by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    world = {
        **os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "",
    }  # fmt: skip
    command = [sys.executable, "-m", ranks.__name__, str(folder)]
    processes = [subprocess.Popen(command, cwd=ROOT, env={**world, "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"rank{rank}.pt") for rank in "01"]


@pytest.mark.parametrize("case", ranks.CASES, ids="-".join)
def test_gradients_equal_those_of_one_process(gradients_by_rank, case, tmp_path):
    rope_patch.apply(strict=True)
    expected = ranks.gradients_of_one_step(*case, str(tmp_path))
    assert all(gradient.any() for name, gradient in expected.items() if ".qkv." in name or ".q_norm." in name)
    for engine in ("ddp", "fsdp2"):
        # With or without the plugin, TRL's fused head leaves this gradient unreduced in SFT under FSDP2.
        names = expected.keys() - ({"lm_head.weight"} if engine == "fsdp2" and case[0] in ("sft", "packed") else set())
        for gradients in gradients_by_rank:
            for name in names:
                assert torch.allclose(gradients[engine, case][name], expected[name], atol=1e-5, rtol=1e-3), (
                    engine,
                    name,
                )
