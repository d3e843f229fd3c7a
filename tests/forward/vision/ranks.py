"""Run by test_ranks.py, once in each of two processes: one step of each trainer, with the gradients saved."""

import sys
from pathlib import Path

import accelerate
import peft
import torch
import transformers
import trl
from torch.distributed.tensor import DTensor

import rope_patch
from rope_patch._reporting import optimisations
from rope_patch.testing import tiny_model
from rope_patch.testing._processors import EOS, IMAGE
from tests.forward.vision.training import QUIET, Data, complete_with, sum_of_ids
from tests.support.models import said_of
from tests.support.process import end_rank

# Rows go to the ranks in turn: the first has two images and then one; the second has none, and then two.
SHAPES = [[(2, 3), (1, 2)], [], [(2, 2)], [(3, 1), (1, 3)], [], [], [], [(2, 2)]]
CASES = [
    ("sft", "qwen3_vl"),
    ("packed", "qwen3_vl"),
    ("grpo", "qwen3_vl"),
    ("lora", "qwen2_5_vl"),
    ("merged", "qwen3_vl"),
]


class KeepGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
        self.gradients = {
            name.replace("_checkpoint_wrapped_module.", ""): (
                grad.full_tensor() if isinstance(grad, DTensor) else grad
            ).clone()
            for name, grad in gradients.items()
        }


def gradients_of_one_step(kind, family, folder, engine=None):
    data, model, keeper = Data(family, SHAPES, nothing=[]), tiny_model(family), KeepGradients()
    rows = (1 if engine else 2) * (2 if kind in ("grpo", "merged", "head") else 1)
    options = {
        **QUIET, "use_cpu": True, "max_steps": 1, "max_grad_norm": 0.0, "ddp_find_unused_parameters": False,
        "per_device_train_batch_size": rows, "gradient_accumulation_steps": 4, "shuffle_dataset": False,
    }  # fmt: skip
    common = {"model": model, "processing_class": data.processor, "callbacks": [keeper]}
    if kind == "lora":
        # With frozen embeddings, only the tower makes the first layer's input need a gradient.
        torch.manual_seed(0)
        common["peft_config"] = peft.LoraConfig(target_modules=["q_proj", "qkv"], init_lora_weights=False)
        options["gradient_checkpointing"] = False
    if kind == "merged":
        model.lm_head.requires_grad_(False)
    if kind == "packed" and engine:  # one process runs the same samples unpacked
        options.update(packing=True, max_length=64)
    if kind not in ("grpo", "merged", "head"):
        args = trl.SFTConfig(folder, train_sampling_strategy="sequential", **options)
        trainer = trl.SFTTrainer(args=args, train_dataset=data.dataset("completion"), **common)
    else:
        # One generation for each micro-batch, so that a rank also generates with no image. It is the slowest part.
        options["steps_per_generation"] = 1 if kind == "grpo" else 4
        args = trl.GRPOConfig(folder, num_generations=2, max_completion_length=2, **options)
        complete_with(model, lambda prompt, row: [data.index_of(prompt), IMAGE, 9 + row % 2, EOS])
        trainer = trl.GRPOTrainer(args=args, train_dataset=data.dataset(), reward_funcs=sum_of_ids, **common)
    if engine == "fsdp2":
        turn_on_fsdp2(trainer)
    before = optimisations.tokens.copy()
    # The ranks could merge different numbers of micro-batches, and must agree.
    rope_patch.apply(merge_budget=2 + 2 * trainer.args.process_index if engine else 0)
    trainer.train()
    assert (kind, engine) != ("head", "fsdp2") or "Freeze lm_head" in said_of("merged_micro_batches")
    assert not (engine and kind == "merged") or "saved 50%" in said_of("merged_micro_batches")
    assert kind != "grpo" or optimisations.share_saved(before) > 0.2
    assert isinstance(next(model.parameters()), DTensor) == (engine == "fsdp2")
    return keeper.gradients


def turn_on_fsdp2(trainer):
    """accelerate offers FSDP on GPUs only. From here on its own FSDP2 code runs, over gloo."""
    state = trainer.accelerator.state
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    state.distributed_type = accelerate.DistributedType.FSDP
    trainer.is_fsdp_enabled = True


if __name__ == "__main__":
    folder = sys.argv[1]
    rope_patch.apply(strict=True)
    results = {
        (engine, case): gradients_of_one_step(*case, folder, engine) for engine in ("ddp", "fsdp2") for case in CASES
    }
    gradients_of_one_step("head", "qwen3_vl", folder, "fsdp2")
    torch.save(results, Path(folder, f"rank{torch.distributed.get_rank()}.pt"))
    end_rank()
