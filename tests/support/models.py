"""Running a tiny model, so that unpatched and patched can be compared."""

import contextlib
import re

import torch

import rope_patch
from rope_patch._integrations import all_patches
from rope_patch._models import FAMILIES, code_origin
from rope_patch.testing import tiny_image, tiny_processor
from tests.support.stack import DEVICE

KERNEL_PATCHES = {"rope", "qk_norm_rope", "vision_rope"}


def apply_only(names, **options):
    others = {patch.name for patch in all_patches(FAMILIES.values())} - set(names)
    return rope_patch.apply(skip=others, **options)


def entry(name, target):
    (found,) = (patch for patch in rope_patch.status().entries if (patch.name, patch.target) == (name, target))
    return found


def padded_batch(family, side="left", images=True):
    """Two rows of different lengths, with an image each if the family takes them."""
    processor = tiny_processor(family, side)
    if not FAMILIES[family].multimodal_model:
        return processor(["abc", "defgh"], padding=True, return_tensors="pt").to(DEVICE)
    if not images:
        return processor.tokenizer(["abc", "defgh"], padding=True, return_tensors="pt").to(DEVICE)
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    pictures = [tiny_image(family, 1, 2), tiny_image(family, 1, 1, seed=1)]
    return processor(text=[f"a{image}bc", f"{image}d"], images=pictures, padding=True, return_tensors="pt").to(DEVICE)


def logits_and_gradients(model, batch, run=None):
    model.zero_grad(set_to_none=True)
    logits = (model if run is None else run)(**batch, use_cache=False).logits[:, -batch["input_ids"].shape[1] :]
    real = logits[batch["attention_mask"].bool()].float()
    real.log_softmax(-1)[:, 7].mean().backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert gradients
    return {"logits": real.detach(), **gradients}


def assert_same(found, expected, tolerance=2e-4):
    assert found.keys() == expected.keys()
    for name in expected:
        difference = (found[name].float() - expected[name].float()).norm()
        assert difference <= tolerance * expected[name].float().norm() + 1e-6, name


def greedy(model, batch, **options):
    with torch.no_grad():
        return model.generate(**batch, max_new_tokens=3, min_new_tokens=3, do_sample=False, **options).tolist()


def said_of(optimisation):
    (found,) = (item for item in rope_patch.status().optimisations if item.name == optimisation)
    return found.detail


@contextlib.contextmanager
def inputs_of(layer):
    """The shape of each input to a linear or convolution layer. A hook on it would turn the optimisations off."""
    shapes, functional = [], torch.nn.functional
    originals = {name: getattr(functional, name) for name in ("linear", "conv2d", "conv3d")}

    def watching(original):
        def function(states, weight, *args, **kwargs):
            if weight.data_ptr() == layer.weight.data_ptr():
                shapes.append(tuple(states.shape))
            return original(states, weight, *args, **kwargs)

        return function

    vars(functional).update({name: watching(original) for name, original in originals.items()})
    try:
        yield shapes
    finally:
        vars(functional).update(originals)


def trust_observers(monkeypatch, module_name):
    """Put a test module's functions on the allowlist. They may only record what passes through them."""
    known = re.compile(f"{code_origin._KNOWN_FUNCTIONS.pattern}|{re.escape(module_name)}$")
    monkeypatch.setattr(code_origin, "_KNOWN_FUNCTIONS", known)
    monkeypatch.setattr(code_origin, "_classes", {})


def savings():
    return {optimisation.name: optimisation.saved for optimisation in rope_patch.status().optimisations}


def share_of_real_tokens_shared():
    """Leaves out the padding, since TRL pads each row to a multiple of 128 on some GPUs."""
    saved = savings()
    return saved["shared_prefixes"] / (1 - saved["dropped_padding"])
