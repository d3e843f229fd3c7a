"""A LoRA training step under Unsloth, with and without the plugin.

    python -m benchmarks.unsloth_step .stacks/unsloth-2026.10:qwen3 .stacks/unsloth-2026.10:qwen3_vl

Each argument is a PYTHONPATH that holds Unsloth, a colon and a family. Unsloth compiles parts of a model, and switching
the plugin would compile them again, so each contender has a process of its own. They warm up together, then take turns.
"""

import argparse
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import rope_patch
from benchmarks.harness import Results, summarise

# Qwen3-0.6B's layers, half of them, with random weights.
TEXT = {
    "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 14, "num_attention_heads": 16,
    "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 32_000, "max_position_embeddings": 32_768,
    "initializer_range": 0.02,
}  # fmt: skip
TOWER = {"hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "depth": 6, "initializer_range": 0.02}
# Rows, tokens in a row, and the side in tokens of each row's image.
WORK = {"8 x 2048": (8, 2048, 24), "2 x 512": (2, 512, 16)}
# Equal processes differ in speed too, and the second one without the plugin shows by how much.
CONTENDERS = ("unsloth", "unsloth, second process", "rope_patch")
# A worker takes its other packages from its own stack, which each row names.
SHARED = ("torch", "triton")
QUIET = ("HF_HUB_OFFLINE", "UNSLOTH_DISABLE_STATISTICS", "UNSLOTH_DISABLE_AUTO_UPDATES")


def lora_model(family: str, folder: str) -> Any:
    import unsloth

    from rope_patch.testing import tiny_model, tiny_processor

    text, vision = dict(TEXT), family != "qwen3"
    if vision:
        text["rope_parameters"] = {"mrope_section": [24, 20, 20]}
    with torch.device("cuda"):
        model = tiny_model(family, **text)
        if vision:
            model.config.vision_config.update(TOWER)
            model = type(model)(model.config)
            # As in a script that has built no such model, transformers must look up Unsloth's class.
            vars(sys.modules[type(model).__module__.rpartition(".")[0]]).pop(type(model).__name__, None)
    model.bfloat16().save_pretrained(folder)
    tiny_processor(family).save_pretrained(folder)
    loader = unsloth.FastVisionModel if vision else unsloth.FastLanguageModel
    model, _ = loader.from_pretrained(folder, max_seq_length=2048, dtype=torch.bfloat16, load_in_4bit=False)
    return loader.get_peft_model(model, r=16, use_gradient_checkpointing="unsloth").train()


def training_step(model: Any, family: str, rows: int, length: int, side: int) -> Callable[[], None]:
    ids = torch.randint(256, (rows, length), device="cuda")
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if family != "qwen3":
        config, end = model.config, 5 + side * side
        ids[:, 4], ids[:, 5:end] = config.vision_start_token_id, config.image_token_id
        ids[:, end] = config.vision_end_token_id
        batch["mm_token_type_ids"] = (ids == config.image_token_id).int()
        batch["image_grid_thw"] = torch.tensor([[1, 2 * side, 2 * side]] * rows, device="cuda")
        batch["pixel_values"] = torch.randn(4 * rows * side * side, 1536, device="cuda", dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-5, fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def serve(family: str, plugin: bool) -> None:
    """Answer each line of input, which names a piece of work, with the milliseconds of one step."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if plugin:
        rope_patch.apply(strict=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["UNSLOTH_COMPILE_LOCATION"] = f"{folder}/unsloth_compiled_cache"
        model = lora_model(family, f"{folder}/model")
        steps = {name: training_step(model, family, *sizes) for name, sizes in WORK.items()}
        for step in [*steps.values()] * 2:
            step()
        torch.cuda.empty_cache()
        print("ready", file=answers)
        for line in sys.stdin:
            torch.cuda.synchronize()
            start = time.perf_counter()
            steps[line.strip()]()
            torch.cuda.synchronize()
            print((time.perf_counter() - start) * 1e3, file=answers)


def start(path: str, code: str) -> Any:
    environment = {**os.environ, **dict.fromkeys(QUIET, "1"), "UNSLOTH_AUTO_INSTALL": "0", "PYTHONPATH": path}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, text=True, **pipes)


def contender(case: str, plugin: bool) -> Any:
    path, _, family = case.rpartition(":")
    return start(path, f"from benchmarks.unsloth_step import serve; serve({family!r}, {plugin})")


def is_ready(worker: Any, deadline: float) -> bool:
    answered = select.select([worker.stdout], [], [], max(0.0, deadline - time.monotonic()))[0]
    return bool(answered and worker.stdout.readline())


def ask(worker: Any, work: str) -> str:
    print(work, file=worker.stdin, flush=True)
    return worker.stdout.readline()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--patience", type=float, default=600, help="seconds for the processes to warm up")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.patience
    groups = {case: {name: contender(case, name == "rope_patch") for name in CONTENDERS} for case in arguments.cases}
    for case, workers in list(groups.items()):
        if not all(is_ready(worker, deadline) for worker in workers.values()):
            print(f"{case}: failed, or did not warm up in time", flush=True)
            for worker in groups.pop(case).values():
                worker.kill()
    results = Results("unsloth_step", packages=SHARED)
    for case, workers in groups.items():
        path, _, family = case.rpartition(":")
        for work in WORK:
            rounds = [[float(ask(worker, work)) for worker in workers.values()] for _ in range(arguments.rounds + 1)][
                1:
            ]
            figures = dict(zip(workers, map(summarise, zip(*rounds, strict=True)), strict=True))
            results.add(f"{Path(path.split(os.pathsep)[0]).name}, {family}, {work}", figures)
    for workers in groups.values():
        for worker in workers.values():
            worker.communicate()


if __name__ == "__main__":
    main()
