"""DeepSpeed's Ulysses on gloo ranks, against the unpatched model on each sample alone in one process."""

import importlib.util

import pytest

from tests.integrations.distributed.launch import run_on_ranks
from tests.support.stack import DEVICE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")]
on_a_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="compares fp32 results on CPU ranks")

ON_ANY_RANKS = ("packed_text", "sliding_windows", "images_and_videos", "scaling", "memory", "refusals")


def run(ranks, *cases):
    # This only keeps DeepSpeed from looking for a CUDA compiler. Its exchange takes tensors on any device.
    run_on_ranks("ulysses_ranks", ranks, cases, DS_ACCELERATOR="cpu")


@on_a_cpu
def test_two_ranks():
    models = ("padding", "other_vision_models", "evaluation", "compiled", "undo", "varlen_in_bf16")
    trainers = ("trainer", "sft_on_text", "sft_on_images", "grpo", "example")
    run(2, *ON_ANY_RANKS, *models, "without_position_ids", "skipped", *trainers)


@on_a_cpu
def test_four_ranks():
    run(4, *ON_ANY_RANKS, "trainer")


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_use_the_varlen_kernel():
    run(2, "varlen_in_bf16")
