"""A training step of a model under torch.compile, with and without the plugin."""

import importlib.util
import sys
from functools import partial
from typing import Any

import torch
from transformers.models.qwen3 import modeling_qwen3

from benchmarks import models
from benchmarks.harness import Contender, Results, patched, wall_times


def untouched_copy(module: Any) -> Any:
    """Switching the plugin between rounds would compile again, so the unpatched model gets a module of its own."""
    spec: Any = importlib.util.spec_from_file_location(f"{module.__name__}_unpatched", module.__file__)
    copy = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    return copy


def step(model: Any, **inputs: torch.Tensor) -> None:
    model(**inputs, logits_to_keep=1).logits.float().mean().backward()


def main() -> None:
    results, ids = Results("compiled"), torch.randint(1000, (4, 2048), device="cuda")
    with patched():
        compiled = {}
        for name, module in (("unpatched", untouched_copy(modeling_qwen3)), ("rope_patch", modeling_qwen3)):
            with torch.device("cuda"):
                model = module.Qwen3ForCausalLM(models.qwen3_small(2)).bfloat16()
            compiled[name] = torch.compile(model, fullgraph=True)
        packed = {"position_ids": torch.arange(512, device="cuda").repeat(4, 4)}
        for work, inputs in (("4 x 2,048", {}), ("4 x 2,048, packed", packed)):
            steps = {name: Contender(partial(step, model, input_ids=ids, **inputs)) for name, model in compiled.items()}
            results.add(f"Qwen3-0.6B, 2 layers, compiled step, {work}", wall_times(steps, rounds=15, calls=5))


if __name__ == "__main__":
    main()
