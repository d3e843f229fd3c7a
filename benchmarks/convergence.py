"""200 steps of SFTTrainer in bf16 from random weights: stock with eager attention, stock with sdpa, and patched.

The text is Python's own language reference, one byte to a token. All weights are trained, the q and k norms too.
"""

import argparse
import gc
import itertools
import tempfile
from contextlib import nullcontext
from pydoc_data.topics import topics
from typing import Any

import datasets
import torch
import transformers
import trl
from PIL import Image

from benchmarks import models
from benchmarks.harness import Results, patched
from rope_patch.testing import tiny_processor

STEPS, BATCH = 200, 8
SHAPES = {
    "llama": ("SmolLM2-135M", models.smollm2),
    "qwen3": ("Qwen3-0.6B, 8 layers", lambda: models.qwen3_small(8)),
    "qwen3_vl": ("Qwen3-VL-2B, 4 + 4 layers", lambda: models.qwen3_vl(4, 4)),
}
RUNS = {"stock, eager": ("eager", nullcontext), "stock, sdpa": ("sdpa", nullcontext), "rope_patch": ("sdpa", patched)}
COLOURS = ("red", "green", "blue", "yellow", "white")


def dataset(with_images: bool) -> Any:
    text, rows = " ".join(" ".join(topics.values()).split()), []
    for index, length in zip(range(STEPS * BATCH), itertools.cycle(range(160, 260, 7))):
        passage, colour = text[index * 200 :][:length], COLOURS[index % 5]
        if with_images:
            turns = [{"role": "user", "content": "Colour?"}, {"role": "assistant", "content": f"{colour}. {passage}"}]
            image = Image.new("RGB", (64 + 32 * (index % 4), 64 + 32 * (index % 3)), colour)
            rows.append({"messages": turns, "image": image})
        else:
            rows.append({"text": passage})
    return datasets.Dataset.from_list(rows)


class MemoryLog(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.held_gib: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.held_gib.append(torch.cuda.memory_allocated() / 2**30)


def train(family: str, attention: str, data: Any) -> dict[str, Any]:
    config, processor, memory = SHAPES[family][1](), tiny_processor(family), MemoryLog()
    if family == "qwen3_vl":
        for name in ("image", "video", "vision_start", "vision_end"):
            setattr(config, f"{name}_token_id", getattr(processor, f"{name}_token_id"))
    transformers.set_seed(0)
    model = models.build(config, torch.float32, attn_implementation=attention)
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder, max_steps=STEPS, per_device_train_batch_size=BATCH, learning_rate=1e-4, warmup_steps=20, bf16=True,
            gradient_checkpointing=False, logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True,
        )  # fmt: skip
        trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=processor, callbacks=[memory])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    # The most held between steps, over the first and the last quarter of the run.
    early, late = max(memory.held_gib[: STEPS // 4]), max(memory.held_gib[-STEPS // 4 :])
    return {"loss": losses, "early_gib": early, "late_gib": late}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    for family in parser.parse_args().only:
        data, runs = dataset(with_images=family == "qwen3_vl"), {}
        for name, (attention, setting) in RUNS.items():
            with setting():
                runs[name] = train(family, attention, data)
            gc.collect()
        Results(f"convergence_{family}", digits=6).add(SHAPES[family][0], runs)


if __name__ == "__main__":
    main()
