"""The real trainers, accelerate and DeepSpeed engine on CPU ranks, with the settings of the example's config file.

A stand-in: accelerate starts DeepSpeed only on an accelerator, so it is told that its backend is gloo.
"""

import contextlib
import copy
import os
import runpy
import tempfile
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.commands import launch
from accelerate.state import AcceleratorState, DistributedType, GradientState, PartialState
from accelerate.utils.launch import prepare_deepspeed_cmd_env
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.utils import safe_get_full_fp32_param
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import rope_patch
from rope_patch.testing import tiny_image, tiny_model, tiny_processor
from tests.forward.samples import assert_same
from tests.support.process import ROOT

# With four ranks, Ulysses has to replicate the two key heads.
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
# As in the config file. Four ranks make two groups, each with batches of its own.
SP_SIZE = 2
EXAMPLE = ROOT / "examples" / "sequence_parallel"


@contextlib.contextmanager
def unregistering():
    """DeepSpeed registers Ulysses once for each process, and has no way to undo that."""
    try:
        yield
    finally:
        rope_patch.revert()
        for name in ("sdpa", "flash_attention_2"):
            ALL_ATTENTION_FUNCTIONS._local_mapping.pop(name, None)
        parallel_state_sp._release_sequence_parallel_groups()


@contextlib.contextmanager
def as_launched(*options):
    """Sets the environment that `accelerate launch` makes from the example's config file and these options."""
    arguments = launch.launch_command_parser().parse_args(
        ["--config_file", f"{EXAMPLE}.yaml", *options, f"{EXAMPLE}.py"]
    )
    with mock.patch.object(launch, "deepspeed_launcher") as launcher:
        launch.launch_command(arguments)
    environment = prepare_deepspeed_cmd_env(launcher.call_args.args[0])[1]
    on_gloo = mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU))
    with unregistering(), mock.patch.dict(os.environ, environment), on_gloo, tempfile.TemporaryDirectory() as folder:
        try:
            yield folder
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
            transformers.integrations.deepspeed.unset_hf_deepspeed_config()


def one_step(folder):
    """Plain SGD at a rate of 1, so that the update is the gradient. Each rank loads one batch of the step."""
    return {
        "output_dir": folder, "max_steps": 1, "gradient_accumulation_steps": SP_SIZE, "optim": "sgd",
        "learning_rate": 1.0, "max_grad_norm": 0.0, "bf16": False, "report_to": "none", "save_strategy": "no",
        "disable_tqdm": True, "logging_steps": 1,  # Only a logged loss is averaged over all ranks.
    }  # fmt: skip


def assert_trains_as_one_process(model, build_trainer):
    """The reference is the patched model on the same batches, whose packing other tests compare with single samples."""
    reference, trainer = copy.deepcopy(model), build_trainer(model)
    collate = trainer.data_collator
    with mock.patch.object(type(collate), "__call__", autospec=True, side_effect=type(collate).__call__) as calls:
        loss = trainer.train().training_loss
    assert "flat_positions" not in rope_patch.status().repairs, "the user passed no position ids"
    batches = [None] * dist.get_world_size()
    dist.all_gather_object(batches, dict(collate(calls.call_args_list[0].args[1])))
    assert all((batch["position_ids"] == 0).sum() > 1 for batch in batches if "position_ids" in batch)
    # In eval mode, Ulysses is off.
    expected = sum(reference.eval()(**batch, use_cache=False).loss for batch in batches) / len(batches)
    expected.backward()
    before = {name: weight for name, weight in reference.named_parameters() if weight.grad is not None}
    after = dict(trainer.model.named_parameters())
    updates = {name: weight.detach() - safe_get_full_fp32_param(after[name]) for name, weight in before.items()}
    gradients = {name: weight.grad for name, weight in before.items()}
    assert_same({"loss": torch.tensor(loss), **updates}, {"loss": expected.detach(), **gradients})


def trainer():
    """transformers' own Trainer and padding-free collator, with gradient checkpointing."""
    rows = [{"input_ids": list(range(index, index + 6))} for index in range(8)]
    groups = f"--parallelism_config_dp_replicate_size={dist.get_world_size() // SP_SIZE}"
    with as_launched("--mixed_precision=no", groups) as folder:
        rope_patch.apply(strict=True)
        settings = transformers.TrainingArguments(
            **one_step(folder), per_device_train_batch_size=2, gradient_checkpointing=True
        )
        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
        assert_trains_as_one_process(
            tiny_model("qwen3", **HEADS), lambda model: transformers.Trainer(model, settings, collator, rows)
        )


def sft_on_text():
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from trl import SFTConfig, SFTTrainer

    dataset = Dataset.from_dict({"text": ["abcdefghijkl"[: 3 + index % 7] for index in range(16)]})
    with as_launched("--mixed_precision=no") as folder:
        rope_patch.apply(strict=True)
        lengths = {"max_length": 32, "pad_to_multiple_of": 32, "per_device_train_batch_size": 1}
        settings = SFTConfig(**one_step(folder), packing=True, **lengths)
        lora = LoraConfig(target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False)
        torch.manual_seed(0)
        parts = {"train_dataset": dataset, "processing_class": tiny_processor("qwen3")}
        model = get_peft_model(tiny_model("qwen3", **HEADS), lora)
        assert_trains_as_one_process(model, partial(SFTTrainer, args=settings, **parts))
        assert rope_patch.status().repairs["ulysses_mask"] == SP_SIZE


def sft_on_images():
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    for family, packing, zero_stage in (("qwen2_5_vl", False, 2), ("qwen3_vl", True, 3)):
        model = tiny_model(family, hidden_size=128, **HEADS)
        images = [[tiny_image(family, 2, 1 + seed % 4, seed)] for seed in range(8)]
        dataset = Dataset.from_dict({"messages": [messages] * 8, "images": images})
        with as_launched("--mixed_precision=no", f"--zero_stage={zero_stage}") as folder:
            rope_patch.apply(strict=True)
            lengths = {"max_length": 96, "pad_to_multiple_of": 96, "per_device_train_batch_size": 1 if packing else 2}
            settings = SFTConfig(**one_step(folder), packing=packing, **lengths)
            parts = {"train_dataset": dataset, "processing_class": tiny_processor(family)}
            assert_trains_as_one_process(model, partial(SFTTrainer, args=settings, **parts))


def grpo():
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    with as_launched("--mixed_precision=no") as folder:
        rope_patch.apply(strict=True)
        parts = {"train_dataset": Dataset.from_dict({"prompt": ["a"] * 8}), "processing_class": tiny_processor("qwen3")}
        settings = GRPOConfig(**one_step(folder))
        with pytest.raises(rope_patch.RopePatchError, match=r"GRPOTrainer generates its rows.*Set sp_size to 1"):
            GRPOTrainer(
                tiny_model("qwen3", **HEADS), lambda completions, **_: [0.0] * len(completions), settings, **parts
            )


def example():
    """In bf16, which transformers allows only if it is told that there is a GPU for it."""
    with as_launched(), mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True):
        losses = runpy.run_path(f"{EXAMPLE}.py")["main"]()
        assert rope_patch.status().repairs["ulysses_mask"] == len(losses) > 4
    assert losses[-1] < 0.8 * losses[0]
