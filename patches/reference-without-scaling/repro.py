"""GRPO on a model that was loaded with YaRN, from a checkpoint without it."""

import tempfile

from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from rope_patch.testing import tiny_model, tiny_processor

folder = tempfile.mkdtemp()
tiny_model("qwen3", max_position_embeddings=64).save_pretrained(folder)
yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
config = tiny_model("qwen3", max_position_embeddings=256, rope_parameters=yarn).config
args = GRPOConfig(
    folder, beta=0.1, per_device_train_batch_size=2, num_generations=2, max_completion_length=4, max_steps=1,
    use_cpu=True, bf16=False, report_to=[], save_strategy="no", logging_steps=1,
)  # fmt: skip
trainer = GRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained(folder, config=config),
    processing_class=tiny_processor("qwen3", padding_side="left"),
    args=args,
    train_dataset=Dataset.from_dict({"prompt": ["Once upon a time there was"]}),
    reward_funcs=lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
)
trainer.train()
kl = trainer.state.log_history[0]["kl"]
assert kl < 1e-6, f"KL before any update is {kl:.2f}"
