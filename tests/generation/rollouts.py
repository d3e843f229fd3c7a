"""Prompts and models for the tests of shared prefill and graph decoding, and the comparison with unpatched."""

import contextlib
import inspect

import peft
import pytest
import torch
from torch.overrides import TorchFunctionMode

import rope_patch
from rope_patch._models import FAMILIES, releases
from rope_patch.testing._processors import PAD
from tests.forward.vision.reference import Sample, cache_of, collate, model_of, padded, types_of

needs_recent_loop = pytest.mark.skipif(not releases.has_recent_sampling_loop(), reason="needs transformers 5.17")

NEW_TOKENS = 18
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 7}
MODELS = {
    "llama": ("llama", {"num_attention_heads": 4, "num_key_value_heads": 2}),
    "eager": ("llama", {"attention": "eager"}),
    "qwen3": ("qwen3", {}),
    "sliding": ("mistral", {"sliding_window": 26}),
    "sliding and full": ("qwen3", _MIXED),
    "qwen2_5_vl": ("qwen2_5_vl", {}),
    "qwen3_vl": ("qwen3_vl", {}),
    "qwen3_5": ("qwen3_5", {}),
}


def build(name):
    family, options = MODELS[name]
    return model_of(family, **options)


def with_lora(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    return peft.get_peft_model(model, config).eval()


def text_batch(rows):
    return {"input_ids": padded(rows, "left", PAD), "attention_mask": padded([[1] * len(row) for row in rows], "left")}


def batch_for(model, order=(0, 1, 0, 2, 1), endings=None):
    """Three prompts of different lengths, with images if the model takes them, in the given order."""
    family = model.config.model_type
    has_tower = family in FAMILIES and FAMILIES[family].media is not None
    samples = []
    for row, prompt in enumerate(order):
        sample = Sample(family).text(3 + prompt)
        if has_tower and prompt < 2:
            sample.image(2, 2 + prompt)
        samples.append(sample.text(9 - 3 * prompt).tokens(*(endings[row] if endings else ())))
    if not has_tower:
        return text_batch([sample.ids for sample in samples])
    takes_types = (
        "mm_token_type_ids" in inspect.signature(getattr(model, "get_base_model", lambda: model)().forward).parameters
    )
    return {**collate(samples), **({"mm_token_type_ids": types_of(samples)} if takes_types else {})}


def generate(model, batch, **options):
    torch.manual_seed(1)
    defaults = {"do_sample": True, "max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": PAD}
    return model.generate(**batch, **{"output_logits": True, "return_dict_in_generate": True, **defaults, **options})


def assert_same(found, expected):
    assert found.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(torch.stack(found.logits), torch.stack(expected.logits), atol=5e-4, rtol=0)


def assert_as_unpatched(model, batch, **options):
    """Returns both outputs, the patched one first, and leaves the patches on."""
    rope_patch.revert()
    expected = generate(model, batch, **options)
    rope_patch.apply(strict=True)
    found = generate(model, batch, **options)
    assert_same(found, expected)
    return found, expected


def assert_same_cache(found, expected, mask):
    for layer, wanted in zip(cache_of(found).layers, cache_of(expected).layers, strict=True):
        assert type(layer) is type(wanted)
        if not hasattr(wanted, "keys"):
            torch.testing.assert_close(layer.recurrent_states, wanted.recurrent_states, atol=1e-3, rtol=0)
            continue
        assert layer.get_seq_length() == wanted.get_seq_length()
        is_real = torch.nn.functional.pad(mask, (0, wanted.get_seq_length() - mask.shape[1]), value=1)
        is_real = is_real[:, None, -wanted.keys.shape[2] :, None]
        for states, wanted_states in ((layer.keys, wanted.keys), (layer.values, wanted.values)):
            torch.testing.assert_close(states * is_real, wanted_states * is_real, atol=1e-3, rtol=0)


@contextlib.contextmanager
def inputs_of(linear):
    """The shapes that one linear layer is given. A hook would count as unknown code."""
    shapes = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear and args[1] is linear.weight:
                shapes.append(tuple(args[0].shape[:-1]))
            return function(*args, **(kwargs or {}))

    with Watching():
        yield shapes


def prefill_shapes(model, batch, **options):
    with inputs_of(model.get_decoder().layers[0].mlp.up_proj) as shapes:
        generate(model, batch, **{"max_new_tokens": 1, **options})
    return shapes


def report():
    return " ".join(str(rope_patch.status()).split())
