"""Tiny checkpoints, loaded by Unsloth and by a copy of unpatched transformers that Unsloth cannot reach."""

import functools
import importlib.util
import json
import sys

import torch

from rope_patch._models import FAMILIES
from tests.integrations.unsloth.session import DEVICE, ON_GPU, unsloth

# Unsloth has to be imported first.
from rope_patch.testing import tiny_model, tiny_processor  # isort: skip

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
# Triton's interpreter has no bf16, and Unsloth 2025.8 no fp32.
DTYPE = torch.float16
TOLERANCE = 0.02


def save(folder, family="qwen3", limit=64, rope=None, **config):
    config = {
        "num_hidden_layers": 2 if ON_GPU or FAMILIES[family].multimodal_model else 1,
        "max_position_embeddings": limit,
        **config,
    }
    tiny_model(family, rope_parameters=dict(rope or {}), **config).save_pretrained(folder)
    tiny_processor(family).save_pretrained(folder)
    # As in a script that never built such a model: transformers would go on loading the class that it has looked up.
    row = FAMILIES[family]
    vars(sys.modules[row.module.rpartition(".")[0]]).pop(row.class_name(row.generation_model), None)
    return folder


def edit_config(folder, **changes):
    """Set keys of config.json; None removes one."""
    path = folder / "config.json"
    settings = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in settings.items() if changes.get(key, 0) is not None}))


def load(folder, max_seq_length=64, **options):
    options = {"dtype": DTYPE, "load_in_4bit": False, "use_gradient_checkpointing": False, **options}
    return unsloth.FastLanguageModel.from_pretrained(str(folder), max_seq_length=max_seq_length, **options)[0]


@functools.cache
def _unpatched_module(family):
    spec = importlib.util.find_spec(FAMILIES[family].module)
    spec = importlib.util.spec_from_file_location(f"{spec.name}_untouched", spec.origin)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def unpatched(folder, family="qwen3", dtype=torch.float32):
    row = FAMILIES[family]
    name = row.class_name(row.generation_model if row.multimodal_model else "{}ForCausalLM")
    return getattr(_unpatched_module(family), name).from_pretrained(folder, torch_dtype=dtype).to(DEVICE)


def tokens(length, batch=1):
    return torch.randint(256, (batch, length), generator=torch.Generator().manual_seed(length)).to(DEVICE)


def positions(start, stop, step=1):
    return torch.arange(start, stop, step, device=DEVICE)[None]


@torch.no_grad()
def logits(model, ids, **inputs):
    return model.eval()(input_ids=ids, **inputs).logits


def gradients(model, ids, **inputs):
    """The last logits of a training step, and the gradients of the first layer's q and k projections."""
    attention = model.model.layers[0].self_attn
    weights = [projection.weight.requires_grad_() for projection in (attention.q_proj, attention.k_proj)]
    model.train().zero_grad()
    output = model(input_ids=ids, use_cache=False, **inputs).logits
    torch.nn.functional.cross_entropy(output[0, :-1].float(), ids[0, 1:]).backward()
    return output[:, -256:].detach(), torch.cat([weight.grad.flatten() for weight in weights])


def error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def table_rows(model):
    return len(model.model.rotary_emb.multi_gpu_cos_cached[0])


def load_vision(folder, **options):
    options = {"dtype": torch.bfloat16 if ON_GPU else torch.float32, "load_in_4bit": False, **options}
    return unsloth.FastVisionModel.from_pretrained(str(folder), use_gradient_checkpointing=False, **options)
