"""The passes of one optimiser step of Unsloth's vision GRPO, at Qwen3-VL-8B's shape, with and without the plugin.

    python -m benchmarks.unsloth_grpo .stacks/unsloth-2026.10

As in `unsloth_step`, each contender has a process of its own, and they take turns.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import rope_patch
from benchmarks import unsloth_step
from benchmarks.harness import Results


def save(folder: str) -> None:
    from benchmarks import models, training
    from rope_patch.testing import tiny_processor

    models.build(training.with_tiny_processors_ids(models.qwen3_vl_large())).save_pretrained(folder)
    tiny_processor("qwen3_vl").save_pretrained(folder)


def serve(folder: str, plugin: bool) -> None:
    """Answer each line of input with one step's figures. The first line says that the checkpoint is saved."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.environ["UNSLOTH_COMPILE_LOCATION"] = f"{folder}/{plugin}/unsloth_compiled_cache"
    if plugin:
        rope_patch.apply(strict=True)
    import unsloth

    from benchmarks import training

    class OnRequest(training.Clock):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            print(json.dumps(self.reading()), file=answers)
            torch.cuda.empty_cache()
            control.should_training_stop = not sys.stdin.readline()

    sys.stdin.readline()
    model, processor = unsloth.FastVisionModel.from_pretrained(folder, dtype=torch.bfloat16, load_in_4bit=False)
    model = unsloth.FastVisionModel.get_peft_model(model, r=16, finetune_vision_layers=False)
    trainer = training.grpo(model, processor, 1024, micro_batches=1, steps=20)
    OnRequest(trainer)
    trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help="a PYTHONPATH that holds Unsloth")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workers = {
            name: unsloth_step.start(
                options.path, f"from benchmarks.unsloth_grpo import serve; serve({folder!r}, {plugin})"
            )
            for name, plugin in (("unsloth", False), ("rope_patch", True))
        }
        unsloth_step.start(options.path, f"from benchmarks.unsloth_grpo import save; save({folder!r})").wait()
        for worker in workers.values():
            print("saved", file=worker.stdin, flush=True)
        if not all(unsloth_step.is_ready(worker, time.monotonic() + 900) for worker in workers.values()):
            raise SystemExit("a contender failed, or did not warm up in time")
        print("warm", flush=True)
        # One more round warms up, since the second step may compile again.
        rounds = [
            {name: json.loads(unsloth_step.ask(worker, "step")) for name, worker in workers.items()}
            for _ in range(options.rounds + 1)
        ][1:]
        figures = {
            name: {key: statistics.median(each[name][key] for each in rounds) for key in ("ms", "peak_gib")}
            for name in workers
        }
        Results("unsloth_grpo", packages=unsloth_step.SHARED).add(
            f"{Path(options.path.split(os.pathsep)[0]).name}, 1,024 px, one micro-batch", figures
        )
        for worker in workers.values():
            worker.communicate()


if __name__ == "__main__":
    main()
