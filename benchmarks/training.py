"""Real trainers on made-up data, and a clock on their forward and backward passes."""

import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import transformers
import trl
from PIL import Image

import rope_patch
from rope_patch.testing import tiny_processor

LONGEST = 374
_FOLDER = tempfile.TemporaryDirectory()
SETTINGS = {
    "output_dir": _FOLDER.name, "bf16": True, "learning_rate": 1e-6, "report_to": [], "save_strategy": "no",
    "disable_tqdm": True, "logging_strategy": "no",
}  # fmt: skip


def lengths(count: int) -> list[int]:
    """Log-normal, with a mean of 150 and a longest of 374."""
    drawn = np.random.default_rng(0).lognormal(0, 0.55, count)
    return (
        np.maximum(150 + (drawn - drawn.mean()) * (LONGEST - 150) / (drawn.max() - drawn.mean()), 8)
        .astype(int)
        .tolist()
    )


def with_tiny_processors_ids(config: Any) -> Any:
    for name in ("image", "video", "vision_start", "vision_end"):
        setattr(config, f"{name}_token_id", getattr(tiny_processor("qwen3_vl"), f"{name}_token_id"))
    return config


def gemma3_processor(config: Any) -> Any:
    """Gemma 3's real processor around the tiny tokenizer, whose image tokens the config is given."""
    tokenizer, side = tiny_processor("llama", "left"), config.vision_config.image_size
    tokens = {"boi_token": "<|vision_start|>", "image_token": "<|image_pad|>", "eoi_token": "<|vision_end|>"}
    tokenizer._set_model_specific_special_tokens(tokens)
    for name, token in tokens.items():
        setattr(config, f"{name}_index", tokenizer.convert_tokens_to_ids(token))
    template = tokenizer.chat_template.replace("".join(tokens.values()), tokens["boi_token"])
    images = transformers.Gemma3ImageProcessor(size={"height": side, "width": side})
    return transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=config.mm_tokens_per_image)


def _questions(count: int, side: int) -> list[dict[str, Any]]:
    """One byte is one token."""
    pictures = [Image.new("RGB", (side, side), (30 * index, 99, 200)) for index in range(count)]
    return [
        {"prompt": [{"role": "user", "content": f"{index} " + "x" * 68}], "image": picture}
        for index, picture in enumerate(pictures)
    ]


def grpo(model: Any, processor: Any, side: int, micro_batches: int, steps: int, **options: Any) -> Any:
    """Two prompts with eight completions each, which a stand-in writes."""

    def write(input_ids: torch.Tensor, **_: Any) -> torch.Tensor:
        return _with_completions(input_ids, lengths(len(input_ids)), processor.tokenizer)

    vars(model).pop("generate", None)
    settings = trl.GRPOConfig(
        **SETTINGS, max_steps=steps, num_generations=8, per_device_train_batch_size=16 // micro_batches,
        gradient_accumulation_steps=micro_batches, max_completion_length=LONGEST,
        generation_kwargs={"suppress_tokens": list(range(256, 263))}, **options,
    )  # fmt: skip
    trainer = trl.GRPOTrainer(
        model=model, reward_funcs=_reward, args=settings, processing_class=processor,
        train_dataset=datasets.Dataset.from_list(_questions(2, side) * steps),
    )  # fmt: skip
    model.generate = write
    return trainer


def text_grpo(model: Any, prompts: int, prompt_tokens: int, rows: int, steps: int) -> Any:
    """Eight completions of each prompt, in micro-batches of `rows`. A stand-in writes the same lengths in each step."""
    tokenizer = tiny_processor("llama")

    def write(input_ids: torch.Tensor, **_: Any) -> torch.Tensor:
        drawn = np.random.default_rng(0).lognormal(np.log(125), 0.7, len(input_ids)).clip(8, 1024)
        return _with_completions(input_ids, drawn.astype(int).tolist(), tokenizer)

    vars(model).pop("generate", None)
    settings = trl.GRPOConfig(
        **SETTINGS, max_steps=steps, num_generations=8, per_device_train_batch_size=rows,
        gradient_accumulation_steps=8 * prompts // rows, max_completion_length=1024,
    )  # fmt: skip
    questions = [{"prompt": chr(65 + index) * (prompt_tokens + index)} for index in range(prompts)]
    trainer = trl.GRPOTrainer(
        model, _reward, settings, datasets.Dataset.from_list(questions), processing_class=tokenizer
    )
    model.generate = write
    return trainer


def _with_completions(input_ids: torch.Tensor, lengths: list[int], tokenizer: Any) -> torch.Tensor:
    ends, columns = torch.tensor(lengths)[:, None], torch.arange(1, max(lengths) + 1)
    written = torch.randint(200, (len(ends), len(columns))).masked_fill(columns == ends, tokenizer.eos_token_id)
    return torch.cat([input_ids, written.masked_fill(columns > ends, tokenizer.pad_token_id).to(input_ids.device)], 1)


def _reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(len(ids) % 7) for ids in completion_ids]


def dpo(model: Any, processor: Any, side: int, steps: int) -> Any:
    answers = [[{"role": "assistant", "content": chr(65 + index) * length}] for index, length in enumerate(lengths(16))]
    rows = [
        {**row, "chosen": answers[index], "rejected": answers[8 + index]}
        for index, row in enumerate(_questions(8, side))
    ]
    settings = trl.DPOConfig(**SETTINGS, max_steps=steps, per_device_train_batch_size=8, max_length=None)
    return trl.DPOTrainer(
        model, args=settings, train_dataset=datasets.Dataset.from_list(rows), processing_class=processor
    )


def sft(model: Any, row_lengths: list[int], steps: int) -> Any:
    rows = datasets.Dataset.from_dict({"input_ids": [torch.randint(200, (length,)).tolist() for length in row_lengths]})
    settings = trl.SFTConfig(**SETTINGS, max_steps=steps, per_device_train_batch_size=len(rows), max_length=None)
    return trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tiny_processor("llama"))


def turns(model: Any, count: int, tokens: int, steps: int) -> Any:
    """One conversation under Qwen3's template, as one row for each turn. The last row has `tokens` tokens.

    Questions, reasoning and answers are equally long. Its rows are the whole dataset, so every contender gets the same
    micro-batch, whether the batch size counts rows or conversations.
    """
    tokenizer = tiny_processor("qwen3")
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()

    def conversation(length: int) -> list[dict[str, str]]:
        """One byte is one token."""
        messages = []
        for letter in map(chr, range(ord("a"), ord("a") + count)):
            answer = {"role": "assistant", "reasoning_content": "?" * length, "content": letter.upper() * length}
            messages += [{"role": "user", "content": letter * length}, answer]
        return messages

    markup = len(tokenizer.apply_chat_template(conversation(0), return_dict=True)["input_ids"])
    length, remainder = divmod(tokens - markup, 2 * count + 1)
    messages = conversation(length)
    messages[-1]["content"] += "." * remainder
    rows = rope_patch.expand_turns(datasets.Dataset.from_dict({"messages": [messages]}))
    settings = trl.SFTConfig(**SETTINGS, max_steps=steps, per_device_train_batch_size=count, max_length=None)
    return trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)


class Clock(transformers.TrainerCallback):
    """Times the passes of each optimiser step. GRPO's rollouts and their rewards are counted apart, as `generating`."""

    def __init__(self, trainer: Any) -> None:
        self.whole = self.generating = self._start = 0.0
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(self)

        def generate_and_score(*args: Any, **kwargs: Any) -> Any:
            start = _now()
            # The method is looked up on each call, since contenders come and go.
            result = type(trainer)._generate_and_score_completions(trainer, *args, **kwargs)
            self.generating += _now() - start
            return result

        if hasattr(trainer, "_generate_and_score_completions"):
            trainer._generate_and_score_completions = generate_and_score

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        torch.cuda.reset_peak_memory_stats()
        self.generating, self._start = 0.0, _now()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.whole = _now() - self._start

    def reading(self) -> tuple[float, float]:
        """The last step's milliseconds, and its peak GiB."""
        return self.whole - self.generating, torch.cuda.max_memory_allocated() / 2**30


def _now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter() * 1e3
