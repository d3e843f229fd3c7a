"""Evidence for `rope_patch.check`: clean batches pass and injected faults fail. Prints a table's row for each model."""

import argparse
import contextlib
import itertools
import logging
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image, ImageDraw
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

import rope_patch
from benchmarks import models
from rope_patch._check.result import Errors, Result
from rope_patch.testing import tiny_image, tiny_model, tiny_processor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Real English that needs no download.
WORDS = " ".join(topics[name] for name in sorted(topics)).split()
FOR_EACH_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids")
FAULTY_EVERY = 10
Sample = dict[str, torch.Tensor]
Subject = tuple[Any, Callable[[random.Random], Sample]]


def text(rng: random.Random, most_words: int) -> str:
    start = rng.randrange(len(WORDS) - most_words)
    return " ".join(WORDS[start : start + rng.randint(most_words // 5, most_words)])


def smollm2(dtype: torch.dtype) -> Subject:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE)
    return model, lambda rng: tokenizer(text(rng, 30), return_tensors="pt")


def smolvlm(dtype: torch.dtype) -> Subject:
    """With images of 128 pixels and 4 tokens, which a CPU can afford."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = transformers.AutoProcessor.from_pretrained(name)
    processor.image_seq_len = 4
    sizes = {"do_image_splitting": False, "size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 128}}

    def sample(rng: random.Random) -> Sample:
        ground, colour = rng.sample(["red", "green", "blue", "yellow", "black", "white"], 2)
        image = Image.new("RGB", (128, 128), ground)
        ImageDraw.Draw(image).ellipse([rng.randrange(40), rng.randrange(40), 100, 100], colour)
        words = f"User:<image>Describe it.\nAssistant: A {colour} circle on a {ground} background. {text(rng, 15)}"
        return processor(text=words, images=[image], return_tensors="pt", **sizes)

    return transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(DEVICE), sample


def qwen3_vl(dtype: torch.dtype) -> Subject:
    """Qwen3-VL-2B's shape with random weights; on a CPU, a tiny one."""
    config, tiny, processor = models.qwen3_vl(), tiny_model("qwen3_vl"), tiny_processor("qwen3_vl")
    for key in ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"):
        setattr(config, key, getattr(tiny.config, key))

    def sample(rng: random.Random) -> Sample:
        image = tiny_image("qwen3_vl", rng.randint(4, 16), rng.randint(4, 16), rng.randrange(1000))
        words = f"{text(rng, 5)}<|vision_start|><|image_pad|><|vision_end|>{text(rng, 40)}"
        return processor(text=words, images=image, return_tensors="pt")

    return models.build(config, dtype) if DEVICE == "cuda" else tiny_model("qwen3_vl").to(dtype), sample


def moe(dtype: torch.dtype) -> Subject:
    """Eight layers of Qwen3-30B-A3B's shape with random weights; on a CPU, narrow ones with 4 of 32 experts."""
    if DEVICE == "cuda":
        model = models.build(transformers.Qwen3MoeConfig(num_hidden_layers=8, head_dim=128), dtype)
    else:
        experts = {"num_experts": 32, "num_experts_per_tok": 4, "norm_topk_prob": True}
        model = tiny_model("qwen3_moe", num_hidden_layers=8, initializer_range=0.1, **experts).to(dtype)
    tokenizer = tiny_processor("qwen3_moe")
    return model, lambda rng: tokenizer(text(rng, 40), return_tensors="pt")


def padded(samples: list[Sample], side: str) -> dict[str, Any]:
    def join(key: str, parts: list[torch.Tensor]) -> torch.Tensor:
        if key not in FOR_EACH_TOKEN:
            return torch.cat(parts)
        return pad_sequence([part[0] for part in parts], batch_first=True, padding_side=side)

    return {key: join(key, [sample[key] for sample in samples]).to(DEVICE) for key in samples[0]}


def packed(samples: list[Sample]) -> dict[str, Any]:
    """In one row, with the mask of ones under which transformers lets them see each other."""
    row = {key: torch.cat([sample[key] for sample in samples], int(key in FOR_EACH_TOKEN)) for key in samples[0]}
    row["position_ids"] = torch.cat([torch.arange(sample["input_ids"].shape[1]) for sample in samples])[None]
    return {key: value.to(DEVICE) for key, value in row.items()}


@contextlib.contextmanager
def skipping(name: str) -> Iterator[None]:
    rope_patch.apply(skip=[name])
    yield
    rope_patch.apply(skip=[])


def in_batches(model: Any, key: str, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A fault of no known cause: an argument is changed inside the model, unless the sample is alone."""

    def hook(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | ({key: change(kwargs[key])} if len(kwargs["input_ids"]) > 1 else {})

    return model.register_forward_pre_hook(hook, with_kwargs=True)


def faults(model: Any, samples: list[Sample]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    left, right = padded(samples, "left"), padded(samples, "right")
    yield "leak", skipping("packing"), packed(samples)
    if not left["attention_mask"].all():
        yield "padding read", in_batches(model, "attention_mask", torch.ones_like), left
    counting = {**right, "position_ids": right["attention_mask"].cumsum(1) - 1}
    if "image_grid_thw" in right:
        yield "flat positions", skipping("multimodal_positions"), counting
    else:
        yield "slip", in_batches(model, "position_ids", lambda ids: ids + (ids > 3)), counting
    if "pixel_values" in right:
        yield "swapped images", in_batches(model, "pixel_values", lambda pixels: pixels.flip(0)), right


def clean(model: Any, samples: list[Sample], number: int) -> tuple[Result, list[Errors]]:
    """The result, and the runs in it that must pass: transformers is right on all but the packed rows."""
    layout = number % 4
    if layout == 2:
        result = rope_patch.check(model, packed(samples))
        return result, [result.patched]
    # With a copy of the first row, which the plugin then computes once.
    with rope_patch.each_token_once() if layout == 3 else contextlib.nullcontext():
        rows = [samples[0], *samples] if layout == 3 else samples
        result = rope_patch.check(model, padded(rows, "left" if layout == 1 else "right"))
    return result, [result.patched, result.stock]


class Trial(NamedTuple):
    result: Result
    runs: list[Errors]
    false_alarm: bool
    found: dict[str, bool]


def trials(name: str, dtype: torch.dtype, seed: int) -> Iterator[Trial]:
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, sample = SUBJECTS[name](dtype)
    for number in itertools.count():
        samples, found = [sample(rng), sample(rng)], {}
        result, runs = clean(model, samples, number)
        if alarm := bool(result.faults) or not all(run.ok for run in runs):
            print(f"False alarm in batch {number} of seed {seed}:\n{result}", file=sys.stderr, flush=True)
        for fault, injected, batch in faults(model, samples) if number % FAULTY_EVERY == 0 else ():
            with injected:
                found[fault] = rope_patch.check(model, batch).patched.samples_off > 0
        yield Trial(result, runs, alarm, found)


def row(name: str, done: list[Trial]) -> str:
    results, runs = [case.result for case in done], [run for case in done for run in case.runs]
    found = defaultdict(list)
    for case in done:
        for fault, seen in case.found.items():
            found[fault].append(seen)
    cells = [
        name,
        results[0].dtype,
        f"{sum(case.false_alarm for case in done)} of {len(done)}",
        f"{max(run.largest for run in runs):.2g}",
        f"{max(run.share_of_bound for run in runs):.0%}",
        *(f"{median(getattr(result, key) for result in results):.2g}" for key in ("token_bound", "mean_bound")),
        ", ".join(f"{fault} {sum(seen)} of {len(seen)}" for fault, seen in found.items()),
    ]
    return f"| {' | '.join(cells)} |"


SUBJECTS = {subject.__name__: subject for subject in (smollm2, smolvlm, qwen3_vl, moe)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=SUBJECTS)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--batches", type=int, default=200, help="how many clean ones for each seed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each draws batches, and random weights")
    options = parser.parse_args()
    logging.getLogger("rope_patch").setLevel(logging.ERROR)
    rope_patch.apply()
    for name in options.models:
        for dtype in options.dtypes:
            drawn = (trials(name, getattr(torch, dtype), seed) for seed in options.seeds)
            done = (trial for trials in drawn for trial in itertools.islice(trials, options.batches))
            print(row(name, list(tqdm(done, name, options.batches * len(options.seeds)))), flush=True)
