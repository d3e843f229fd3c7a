"""Weight updates: the passes of an optimiser step in TRL's real trainers, with their defaults and LoRA."""

import argparse
import contextlib
import gc
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from liger_kernel import transformers as liger

from benchmarks import hub, models, training
from benchmarks.harness import Results, patched, summarise
from rope_patch.testing import tiny_processor

# 16 rows of up to 2,048 tokens, of which 64% is padding.
UNEVEN = [2048, 1650, 1300, 1100, 900, 800, 700, 600, 520, 460, 400, 350, 300, 260, 220, 188]
PAIR: dict[str, Callable[[], Any]] = {"unpatched": contextlib.nullcontext, "rope_patch": patched}
_PEERS = ("unpatched", "liger")


class InTurns(training.Clock):
    """The contenders take turns at the steps of one run. The first round is a warm-up: cuDNN plans each length."""

    def __init__(self, trainer: Any, contenders: Mapping[str, Callable[[], Any]]) -> None:
        super().__init__(trainer)
        self.contenders, self.stack = contenders, contextlib.ExitStack()
        self.readings: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
        self.turns, self.name = itertools.cycle(_turns(contenders)), ""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        # A contender comes in before the trainer fetches its step's batches.
        name, self.is_measured = next(self.turns)
        if name != self.name:
            self.stack.close()
            self.stack.enter_context(self.contenders[name]())
        self.name = name
        gc.collect()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self.is_measured:
            self.readings[self.name].append(self.reading())
        self.on_train_begin()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.stack.close()


def _turns(contenders: Iterable[str]) -> list[tuple[str, bool]]:
    """Each step's contender, and whether it is measured. The plugin inspects the model's code once after `apply`."""
    return [(name, measured) for name in contenders for measured in (False, True) if measured or name not in _PEERS]


def race(build: Callable[..., Any], contenders: Mapping[str, Callable[[], Any]], rounds: int) -> Any:
    trainer = build(steps=(rounds + 1) * len(_turns(contenders)))
    clock = InTurns(trainer, contenders)
    trainer.train()
    # The trainer has wrapped the model's forward, and the next one would wrap that.
    for module in (trainer.model, trainer.model.get_base_model()):
        vars(module).pop("forward", None)
    return {name: summarise(*zip(*readings[1:], strict=True)) for name, readings in clock.readings.items()}


@contextlib.contextmanager
def with_liger(model: Any) -> Iterator[None]:
    """Liger has no undo, so what it may change is put back by hand."""
    family = model.config.model_type
    owners = [sys.modules[type(model).__module__], *model.modules()]
    before = [dict(vars(owner)) for owner in owners]
    options = {"rope": True, "rms_norm": True, "swiglu": True, "fused_linear_cross_entropy": False}
    getattr(liger, f"apply_liger_kernel_to_{family}")(model=model, **options)
    try:
        yield
    finally:
        for owner, attributes in zip(owners, before, strict=True):
            for name in vars(owner).keys() - attributes.keys():
                del vars(owner)[name]
            vars(owner).update(attributes)


def lora(config: Any, beside_liger: bool = False) -> tuple[Any, dict[str, Callable[[], Any]]]:
    gc.collect()
    torch.cuda.empty_cache()
    model = models.with_lora(hub.bind(models.build(config)), exclude_modules=".*(visual|vision_tower).*")
    peer = {"liger": partial(with_liger, model.get_base_model())}
    return model, (PAIR | peer if beside_liger else PAIR)


def images(results: Results, rounds: int, parts: list[str]) -> None:
    (model, contenders), processor = (
        lora(training.with_tiny_processors_ids(models.qwen3_vl_large()), beside_liger=True),
        tiny_processor("qwen3_vl"),
    )
    for side in (1024, 512) if "grpo" in parts else ():
        for count, cut in ((1, "one micro-batch"), (2, "two micro-batches")):
            build = partial(training.grpo, model, processor, side, count)
            results.add(
                f"GRPO, Qwen3-VL-8B, {side:,} px, {cut}", race(build, contenders if count == 1 else PAIR, rounds)
            )
    if "dpo" in parts:
        results.add(
            "DPO, Qwen3-VL-8B, 1,024 px, 8 pairs", race(partial(training.dpo, model, processor, 1024), PAIR, rounds)
        )


def gemma(results: Results, rounds: int) -> None:
    processor = training.gemma3_processor(config := models.gemma3())
    (model, contenders), side = lora(config), config.vision_config.image_size
    build = partial(training.grpo, model, processor, side, 1)
    results.add(f"GRPO, Gemma-3-4B, {side} px, one micro-batch", race(build, contenders, rounds))


def text(results: Results, rounds: int) -> None:
    model, contenders = lora(models.llama_large(12), beside_liger=True)
    results.add("SFT, 64% padding", race(partial(training.sft, model, UNEVEN), contenders, rounds))
    results.add("SFT, nothing to save", race(partial(training.sft, model, [2048] * 4), PAIR, rounds + 2))


def text_groups(results: Results, rounds: int) -> None:
    """With PEFT's default of fp32 adapters, and without hub kernels."""
    short = {"6 prompts of 30 tokens in 6 micro-batches": (6, 30, 8)}
    long = {"2 prompts of 1,000 tokens in 8 micro-batches": (2, 1000, 2)}
    for name, config, shapes in (
        ("Qwen3-1.7B", models.qwen3_medium(), long | short),
        ("Qwen3.5-0.8B, 12 layers", models.qwen3_5(12), short),
    ):
        gc.collect()
        model = models.with_lora(models.build(config), fp32_adapters=True)
        for work, shape in shapes.items():
            larger = {"larger budget": partial(patched, merge_budget=2)} if work in long else {}
            figures = race(partial(training.text_grpo, model, *shape), PAIR | larger, rounds)
            with_larger_budget = figures.pop("larger budget", None)
            results.add(f"GRPO, {name}, {work}", figures)
            if with_larger_budget:
                results.add("The same with `merge_budget=2`", figures | {"rope_patch": with_larger_budget})


def turns(results: Results, rounds: int) -> None:
    model, contenders = lora(models.qwen3_large(36))
    build = partial(training.turns, model, 8, 4096)
    results.add("SFT on 8-turn conversations of 4,096 tokens, 8B shape", race(build, contenders, rounds))


def memory(results: Results, rounds: int) -> None:
    model, contenders = lora(training.with_tiny_processors_ids(models.qwen3_vl()))
    build = partial(training.grpo, model, tiny_processor("qwen3_vl"), 512, 1, activation_checkpointing=False)
    results.add("GRPO, Qwen3-VL-2B, 512 px, no checkpointing", race(build, contenders, rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    everything = ["grpo", "dpo", "gemma", "sft", "groups", "turns", "memory"]
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    results = Results("trainers", in_part=options.only != everything)
    if {"grpo", "dpo"}.intersection(options.only):
        images(results, options.rounds, options.only)
    if "gemma" in options.only:
        gemma(results, options.rounds)
    if "sft" in options.only:
        text(results, options.rounds)
    if "groups" in options.only:
        text_groups(results, options.rounds)
    if "turns" in options.only:
        turns(results, options.rounds)
    if "memory" in options.only:
        memory(results, options.rounds)


if __name__ == "__main__":
    main()
