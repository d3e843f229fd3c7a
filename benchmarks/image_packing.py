"""The passes of one epoch of SFTTrainer, on short samples with images of mixed sizes: padded and packed.

`--prepare ROWS` times the preparation of that many rows instead, and needs no GPU.
"""

import argparse
import functools
import io
import resource
import tempfile
import time
from collections.abc import Callable
from typing import Any

import datasets
import numpy as np
import peft
import trl
from PIL import Image

from benchmarks import models
from benchmarks.harness import Contender, Results, patched, wall_times
from rope_patch.testing import _processors as tokens
from rope_patch.testing import tiny_model, tiny_processor

# Pixels a side, and how often each occurs: many small pictures and a few pages.
SIDES, SHARES = (128, 256, 384, 512, 768, 1024), (0.2, 0.3, 0.2, 0.15, 0.1, 0.05)
ROWS, ROWS_A_BATCH = 96, 16


def dataset(rows: int) -> Any:
    """Questions of 20 to 60 tokens, and answers with a median of 40.

    The timed rows all have different images, so that none is shared. Further rows reuse them, for a quick `--prepare`.
    """

    @functools.cache
    def image(side: int, colour: int) -> dict[str, Any]:
        Image.new("RGB", (side, side * 3 // 4), f"#{colour:06x}").save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    random = np.random.default_rng(0)
    columns = {
        "image": [image(side, row % ROWS) for row, side in enumerate(random.choice(SIDES, rows, p=SHARES))],
        "prompt": [[{"role": "user", "content": "q" * size}] for size in random.integers(20, 60, rows)],
        "completion": [
            [{"role": "assistant", "content": "a" * int(size)}] for size in random.lognormal(3.7, 0.7, rows)
        ],
    }
    return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())


def trainer_for(model: Any, data: Any, **options: Any) -> Any:
    on_gpu = model.device.type == "cuda"
    settings = trl.SFTConfig(tempfile.mkdtemp(), bf16=on_gpu, use_cpu=not on_gpu, report_to=[], **options)
    return trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tiny_processor("qwen3_vl"))


def epoch(model: Any, data: Any, **options: Any) -> tuple[Callable[[], None], list[int]]:
    """The forward and backward passes of every sample, and each batch's tokens. Collating is left off the clock."""
    trainer = trainer_for(model, data, **options)
    trainer.current_gradient_accumulation_steps = 1
    batches = list(trainer.get_train_dataloader())

    def run() -> None:
        for batch in batches:
            trainer.training_step(model, dict(batch))
        model.zero_grad()

    return run, [batch["input_ids"].numel() for batch in batches]


def build() -> Any:
    from benchmarks import hub  # needs Liger, which --prepare does not

    config = models.qwen3_vl()
    config.update({"image_token_id": tokens.IMAGE, "video_token_id": tokens.VIDEO})
    config.update({"vision_start_token_id": tokens.VISION_START, "vision_end_token_id": tokens.VISION_END})
    model = hub.bind(models.build(config))
    # As in TRL's defaults, and with LoRA on the text model.
    model.activation_checkpointing_enable({"use_reentrant": False})
    lora = peft.LoraConfig(r=16, target_modules=r".*language_model.*_proj")
    return peft.get_peft_model(model, lora, autocast_adapter_dtype=False).train()


def main() -> None:
    model, data = build(), dataset(ROWS)
    padded, padded_sizes = epoch(model, data, per_device_train_batch_size=ROWS_A_BATCH, max_length=None)
    with patched():
        # A pack has at most the tokens of the largest padded batch, which sets the unpatched run's memory.
        packed, _ = epoch(model, data, per_device_train_batch_size=1, max_length=max(padded_sizes), packing=True)
    contenders = {"unpatched": Contender(padded), "rope_patch": Contender(packed, patched)}
    figures = wall_times(contenders, rounds=3)
    Results("image_packing").add(f"Qwen3-VL-2B, {ROWS} samples", figures)


def prepare(rows: int) -> None:
    model, data = tiny_model("qwen3_vl"), dataset(rows)
    start, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with patched():
        packs = len(trainer_for(model, data, packing=True, max_length=4096).train_dataset)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    print(f"{rows:,} rows in {packs:,} packs: {time.process_time() - start:.1f} CPU s, peak memory up {grown:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prepare", type=int, metavar="ROWS")
    given = parser.parse_args()
    prepare(given.prepare) if given.prepare else main()
