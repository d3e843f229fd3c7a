"""GRPO's log-probs for one sample on GPT-2, with and without left padding."""

import datasets
import torch
import transformers
import trl

from rope_patch.testing import tiny_processor

config = transformers.GPT2Config(vocab_size=266, n_embd=32, n_layer=1, n_head=2, initializer_range=0.2)
model = transformers.GPT2LMHeadModel(config).eval()
args = trl.GRPOConfig("out", use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False)
dataset = datasets.Dataset.from_list([{"prompt": "a"}])
trainer = trl.GRPOTrainer(model, lambda **_: [0.0], args, dataset, processing_class=tiny_processor("llama", "left"))


def log_probs(padding):
    ids = torch.tensor([[0] * padding + [5, 6, 7, 8]])
    return trainer._get_per_token_logps_and_entropies(model, ids, (ids != 0).long(), 2)[0]


error = (log_probs(5) - log_probs(0)).abs().max()
assert error < 1e-4, f"the padding changed the log-probs by {error:.2f}"
