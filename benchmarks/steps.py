"""Whole LoRA steps and generation on random weights of real shapes, in bf16."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from liger_kernel.transformers.rms_norm import LigerRMSNorm
from liger_kernel.transformers.rope import liger_rotary_pos_emb
from transformers.models.qwen3 import modeling_qwen3

from benchmarks import models
from benchmarks.harness import Contender, Results, patched, wall_times

SHAPES = {"Qwen3-0.6B": models.qwen3_small(), "Qwen3-8B, 12 layers": models.qwen3_large(12)}


@contextlib.contextmanager
def liger_on_q_and_k(model: Any) -> Iterator[None]:
    """Liger's kernels for the same work as ours: the two norms and the rotation."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(modeling_qwen3, "apply_rotary_pos_emb", liger_rotary_pos_emb))
        for name, norm in model.named_modules():
            if name.endswith(("q_norm", "k_norm")):
                theirs = LigerRMSNorm(len(norm.weight))
                theirs.weight = norm.weight
                stack.enter_context(mock.patch.object(norm, "forward", theirs.forward))
        yield


def train_step(model: Any, ids: torch.Tensor) -> None:
    model(input_ids=ids, labels=ids).loss.backward()


def main() -> None:
    results, ids = Results("steps"), torch.randint(1000, (4, 2048), device="cuda")
    for title, shape in SHAPES.items():
        model = models.with_lora(models.build(shape))
        settings = {"stock": contextlib.nullcontext, "rope_patch": patched, "liger": partial(liger_on_q_and_k, model)}
        runs = {f"{title}, LoRA step, 4 x 2,048": partial(train_step, model, ids)}
        if title == "Qwen3-0.6B":
            options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "use_cache": True}
            runs[f"{title}, generate 16 tokens"] = partial(model.generate, input_ids=ids[:, :64], **options)
        for work, run in runs.items():
            results.add(work, wall_times({name: Contender(run, setting) for name, setting in settings.items()}, 7))
        del model, settings, runs, run


if __name__ == "__main__":
    main()
