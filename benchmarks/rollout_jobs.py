"""What each process of `rollouts` measures. A job returns its figures by table and row."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import peft
import torch
import transformers
import trl
from PIL import Image

import rope_patch
from benchmarks import models, training
from benchmarks.harness import summarise, wall_ms
from rope_patch.testing import tiny_image, tiny_model, tiny_processor

DEVICE = "cuda"
# The tokens of text in each step's two prompts. TRL pads them to a multiple of 128. The first step is the warm-up, and
# the others have new lengths.
PROMPT_LENGTHS = [(60, 80), (200, 220), (280, 340), (400, 450)]
NEW_TOKENS, SIDE = 128, 1024


@dataclass
class Run:
    contender: str
    folder: Path
    wait_for_turn: Callable[[], None]


def _vision_config() -> Any:
    return training.with_tiny_processors_ids(models.qwen3_vl_large())


def _with_lora(config: Any) -> Any:
    """PEFT's default, which keeps the adapters in fp32."""
    model = models.build(config)
    model.generation_config.use_cache = True
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", exclude_modules=".*(visual|vision_tower).*")
    with torch.device(DEVICE):
        return peft.get_peft_model(model, adapters)


def _whole_steps(run: Run, title: str, model: Any, processor: Any, repeats: bool = False) -> dict[str, Any]:
    """Two prompts with eight completions each, in two micro-batches, with TRL's defaults otherwise.

    With `repeats`, the measured steps run again at the same lengths, for a second row.
    """
    rows: list[dict[str, Any]] = []
    steps, new = PROMPT_LENGTHS + PROMPT_LENGTHS[1:] * repeats, len(PROMPT_LENGTHS)
    has_images = hasattr(processor, "image_processor")
    # Unpatched TRL fails on images in prompts of unequal length if the processor pads on the right.
    for length in (max(pair) if has_images else length for pair in steps for length in pair):
        # One byte is one token, and the chat template adds about 20.
        rows.append({"prompt": [{"role": "user", "content": f"{len(rows)}".ljust(length - 20, "x")}]})
        if has_images:
            rows[-1]["image"] = Image.new("RGB", (SIDE, SIDE), (20 * len(rows), 99, 200))
    times, peaks = [], []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            torch.cuda.reset_peak_memory_stats()
            self.start = time.perf_counter()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            torch.cuda.synchronize()
            times.append((time.perf_counter() - self.start) * 1e3)
            peaks.append(torch.cuda.max_memory_allocated() / 2**30)
            if len(times) == 1:
                run.wait_for_turn()

    settings = trl.GRPOConfig(
        **training.SETTINGS, max_steps=len(steps), num_generations=8, per_device_train_batch_size=8,
        gradient_accumulation_steps=2, max_completion_length=NEW_TOKENS, shuffle_dataset=False,
        generation_kwargs={"suppress_tokens": list(range(256, 263))},
    )  # fmt: skip
    trl.GRPOTrainer(
        model=model, reward_funcs=_share_of_low_ids, args=settings, processing_class=processor,
        train_dataset=datasets.Dataset.from_list(rows), callbacks=[Clock()],
    ).train()  # fmt: skip
    print(title, run.contender, "steps in ms:", [round(step) for step in times])
    figures = {title: summarise(times[1:new], peaks[1:new])}
    if repeats:
        figures[f"{title}, at lengths seen before"] = summarise(times[new:], peaks[new:])
    return figures


def _share_of_low_ids(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [statistics.mean(token % 256 < 32 for token in ids) for ids in completion_ids]


def vision_steps(run: Run) -> dict[str, Any]:
    model = _with_lora(_vision_config())
    steps = _whole_steps(run, "Qwen3-VL-8B, 1,024 px", model, tiny_processor("qwen3_vl", "left"))
    return {"steps": steps, "decode": _decode(model.eval())}


def text_steps(run: Run) -> dict[str, Any]:
    return {"steps": _whole_steps(run, "Qwen3-1.7B", _with_lora(models.qwen3_medium()), tiny_processor("qwen3"))}


def hybrid_steps(run: Run) -> dict[str, Any]:
    model = _with_lora(models.qwen3_5(12))
    return {"steps": _whole_steps(run, "Qwen3.5-0.8B, 12 layers", model, tiny_processor("qwen3"), repeats=True)}


def gemma_steps(run: Run) -> dict[str, Any]:
    processor = training.gemma3_processor(config := models.gemma3())
    return {"steps": _whole_steps(run, "Gemma-3-4B, 896 px", _with_lora(config), processor)}


def image_prompts(prompts: int, copies: int, extra: int = 0) -> dict[str, Any]:
    """Of 1,105 tokens each, and `extra` more."""
    text = "x" * (40 + extra) + "<|vision_start|><|image_pad|><|vision_end|>" + "y" * 39
    images = [Image.new("RGB", (SIDE, SIDE), (9, 40 * index, 9)) for index in range(prompts) for _ in range(copies)]
    return dict(
        tiny_processor("qwen3_vl", "left")(text=[text] * len(images), images=images, return_tensors="pt").to(DEVICE)
    )


def token_times(model: Any, batch: dict[str, Any], tokens: int) -> list[float]:
    """Milliseconds to each token, the first of which is the prefill's. The limit is far off, as it often is."""
    times = [time.perf_counter()]

    def stop(input_ids: torch.Tensor, scores: Any) -> torch.Tensor:
        torch.cuda.synchronize()
        times.append(time.perf_counter())
        return torch.full((len(input_ids),), len(times) > tokens, device=input_ids.device)

    model.generate(**batch, max_new_tokens=32768, do_sample=True, top_k=0, pad_token_id=0, stopping_criteria=[stop])
    return (np.diff(times) * 1e3).tolist()


def _decode(model: Any) -> dict[str, Any]:
    vars(model).pop("forward", None)  # the trainer's autocast
    # These are shorter than the trainer's prompts, so their lengths are new to cuDNN.
    batches, alone = [image_prompts(2, 8, extra) for extra in (0, -17, -34)], image_prompts(1, 1)
    torch.cuda.reset_peak_memory_stats()
    first, again = ([token_times(model, batch, 16) for batch in batches] for _ in range(2))
    peak = torch.cuda.max_memory_allocated() / 2**30
    short = [wall_ms(lambda: model.generate(**alone, max_new_tokens=5, pad_token_id=0)) for _ in range(8)]
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.bfloat16()
    with_bf16_adapters = [token_times(model, batch, 12) for batch in batches]

    def per_token(calls: list[list[float]]) -> dict[str, float]:
        return summarise([statistics.median(times[1:]) for times in calls])

    return {
        "Prefill": summarise([times[0] for times in again]),
        "A token, at new lengths": per_token(first),
        "A token, at lengths seen before": per_token(again),
        "The same with the adapters in bf16": per_token(with_bf16_adapters),
        "A whole call of 16 tokens, at lengths seen before": summarise(list(map(sum, again)), [peak]),
        "One prompt, 5 new tokens": summarise(short[1:]),
    }


def save_checkpoints(folder: str, parts: list[str]) -> None:
    """Unsloth loads only from files."""
    for part, config, family in (("peers", models.qwen3_medium(), "qwen3"), ("unsloth", _vision_config(), "qwen3_vl")):
        if part in parts:
            models.build(config).save_pretrained(f"{folder}/partial")
            tiny_processor(family).save_pretrained(f"{folder}/partial")
            os.rename(f"{folder}/partial", f"{folder}/{family}")


def _checkpoint(run: Run, family: str) -> str:
    while not (run.folder / family).exists():
        time.sleep(0.2)
    return str(run.folder / family)


def unsloth_steps(run: Run) -> dict[str, Any]:
    from unsloth import FastVisionModel

    path = _checkpoint(run, "qwen3_vl")
    model, processor = FastVisionModel.from_pretrained(path, dtype=torch.bfloat16, load_in_4bit=True)
    model = FastVisionModel.get_peft_model(model, r=16, finetune_vision_layers=False)
    return {"unsloth": _whole_steps(run, "Qwen3-VL-8B in 4-bit, 1,024 px", model, processor)}


def text_calls(run: Run) -> dict[str, Any]:
    """Calls of 64 new tokens for 2 prompts with 8 copies each, at a new prompt length each time."""
    options: dict[str, Any] = {"max_new_tokens": 64, "do_sample": True, "top_k": 0, "pad_token_id": 0}
    if run.contender == "unsloth":
        from unsloth import FastLanguageModel

        os.environ["UNSLOTH_DECODE_CUDA_GRAPHS"] = "1"
        model, _ = FastLanguageModel.from_pretrained(
            _checkpoint(run, "qwen3"), dtype=torch.bfloat16, load_in_4bit=False
        )
        model = FastLanguageModel.get_peft_model(model, r=16)
    else:
        model = _with_lora(models.qwen3_medium()).eval()
    if run.contender == "generate_batch":
        model.bfloat16()
    if run.contender == "compiled static cache":
        options["cache_implementation"] = "static"

    def call(length: int) -> float:
        ids = torch.randint(200, (2, length), device=DEVICE).repeat_interleave(8, 0)
        if run.contender != "generate_batch":
            return wall_ms(lambda: model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options))
        config = transformers.GenerationConfig(**options, eos_token_id=-1)
        batching = transformers.ContinuousBatchingConfig(use_cuda_graph=True, max_memory_percent=0.1)
        return wall_ms(
            lambda: model.generate_batch(ids.tolist(), config, continuous_batching_config=batching, progress_bar=False)
        )

    # The first two lengths each take minutes of one core to compile, so that is timed while the others warm up.
    first = call(200) + call(235) if "cache_implementation" in options else None
    run.wait_for_turn()
    first, times = first or call(200), [call(length) for length in (270, 340, 410)]
    print(run.contender, "calls in ms:", [round(value) for value in times])
    return {"peers": {"Warm-up": first, "A later call": summarise(times)}}


def reward_curves(run: Run) -> dict[str, Any]:
    """A two-layer Qwen3-VL learns to write low token ids. Nothing here is timed."""
    rows = [
        {"prompt": [{"role": "user", "content": "x" * (3 + index)}], "image": tiny_image("qwen3_vl", 2, 3, index)}
        for index in range(8)
    ]
    curves = {}
    for seed in range(3):
        settings = trl.GRPOConfig(
            **{**training.SETTINGS, "learning_rate": 3e-3, "logging_strategy": "steps"}, logging_steps=1, seed=seed,
            max_steps=40, num_generations=8, per_device_train_batch_size=32, max_completion_length=24,
            generation_kwargs={"suppress_tokens": list(range(256, 263))},
        )  # fmt: skip
        trainer = trl.GRPOTrainer(
            model=tiny_model("qwen3_vl", seed=seed, initializer_range=0.05), reward_funcs=_share_of_low_ids,
            args=settings, processing_class=tiny_processor("qwen3_vl", "left"),
            train_dataset=datasets.Dataset.from_list(rows),
            callbacks=[rope_patch.RopePatchCallback()] if run.contender == "rope_patch" else [],
        )  # fmt: skip
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        logs = [log for log in trainer.state.log_history if "reward" in log]
        curves[f"Seed {seed}"] = {"reward": [log["reward"] for log in logs]}
        if run.contender == "rope_patch":
            curves[f"Seed {seed}"]["largest_gap"] = max(log["rope_patch/logprob_gap"] for log in logs)
    run.wait_for_turn()
    return {"rewards": curves}
