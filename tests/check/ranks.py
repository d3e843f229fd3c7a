"""Run by torchrun: the ranks have unequal batches, and must neither hang nor disagree."""

import contextlib
import io
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import rope_patch
from rope_patch._check import gradients
from rope_patch._cli import main
from rope_patch._integrations.trl import known_trainers
from rope_patch.testing import tiny_model
from tests.check.batches import in_rows, packed, words
from tests.check.test_trainer_step import AGREES, Centred, assert_caught, grpo
from tests.support.process import end_rank

FOLDER = sys.argv[1]
SCRIPT = """
import torch
from rope_patch.testing import tiny_model
from tests.check.batches import in_rows, packed

model = torch.nn.parallel.DistributedDataParallel(tiny_model("llama"))
optimizer = torch.optim.SGD(model.parameters())
while True:
    model(**(packed(6, 5) if torch.distributed.get_rank() else in_rows(3, 4, 5))).logits.sum().backward()
    optimizer.step()
"""


def sharded_gradients(check):
    model, mesh = tiny_model("qwen3_moe").train(), dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    batch = in_rows(3, 4, 5) if dist.get_rank() else packed(6, 5)
    if check:
        with rope_patch.each_token_once():
            result = rope_patch.check(model, {**batch, "labels": batch["input_ids"]})
        assert result.ok and not result.stock_ok and result.samples == 2
    model(**batch).logits.sum().backward()
    return torch.cat([weight.grad.full_tensor().flatten() for weight in model.parameters()])


def train_grpo(check, expected=""):
    trainer = grpo(FOLDER, max_steps=2)
    trainer.add_callback(rope_patch.RopePatchCallback(check=check))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        trainer.train()
    assert dist.get_rank() or expected in words(printed.getvalue()), printed.getvalue()
    return trainer.model.lm_head.weight


def out_of_memory(*_):
    raise torch.cuda.OutOfMemoryError


def compare_the_trainers_step():
    unchecked = train_grpo(check=False)
    assert torch.equal(train_grpo(True, AGREES), unchecked)
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank():
            patch.setattr(gradients, "differentiate", out_of_memory)
        assert torch.equal(train_grpo(True, "It failed on some ranks"), unchecked)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(known_trainers, "why_rows_must_stay", lambda trainer: None)
        assert_caught(grpo(FOLDER, Centred))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    script = Path(FOLDER, f"train_{dist.get_rank()}.py")
    script.write_text(SCRIPT)
    # Only rank 1's batch is wrong.
    assert main(["check", "--skip", "packing", str(script)]) == 1
    assert main(["check", str(script)]) == 0
    assert torch.equal(sharded_gradients(check=True), sharded_gradients(check=False))
    compare_the_trainers_step()
    print("passed", flush=True)
    end_rank()
