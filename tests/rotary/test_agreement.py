"""Frequencies that were never set are filled in. Those of a built model change only when the user asks."""

import contextlib

import pytest
import torch

import rope_patch
from rope_patch.testing import tiny_model
from tests.support.models import padded_batch
from tests.support.stack import DEVICE, families

IDS = torch.arange(5, 14)[None]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
NOTICE = "are not those that its config defines"


@contextlib.contextmanager
def memory_full_of_nan():
    """Or `to_empty` might hand back the very block that held the right values."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def emptied(good, on="meta"):
    with torch.device(on):
        model = type(good)(good.config)
    with memory_full_of_nan():
        model.to_empty(device=DEVICE).load_state_dict(good.state_dict())
    return model.eval()


def assigned(good):
    with torch.device("meta"):
        model = type(good)(good.config)
    model.load_state_dict(good.state_dict(), assign=True)
    return model.eval()


LOADERS = {
    "to_empty": emptied,
    "buffers-never-on-meta": lambda good: emptied(good, on="cpu"),
    "assign": assigned,
    "assign-then-move": lambda good: assigned(good).to(DEVICE),
}


@pytest.mark.stacks
@pytest.mark.parametrize("family", families("qwen3", "qwen3_vl"))
def test_a_model_that_is_filled_from_a_state_dict(family, caplog):
    good, batch = tiny_model(family, rope_parameters=dict(YARN)).to(DEVICE), padded_batch(family)
    expected = good(**batch).logits
    early = emptied(good)
    rope_patch.apply(strict=True)
    models = {"before-apply": early, **{name: load(good) for name, load in LOADERS.items()}}
    if family == "qwen3_vl":  # transformers 4 takes the tower's device from the buffer itself
        del models["assign"]
    for name, model in models.items():
        torch.testing.assert_close(model(**batch).logits, expected, rtol=0, atol=1e-4, msg=name)
    assert NOTICE not in caplog.text


def test_a_cast_leaves_a_model_on_the_meta_device():
    config = tiny_model("llama").config
    rope_patch.apply(strict=True)
    with torch.device("meta"):
        model = type(tiny_model("llama"))(config)
    assert all(buffer.is_meta for buffer in model.bfloat16().buffers())


@pytest.mark.parametrize("edit", [lambda values: values / 3, torch.zeros_like], ids=["stretched", "turned-off"])
def test_frequencies_set_by_hand_are_kept_and_named(edit, caplog):
    model = tiny_model("llama")
    model.model.rotary_emb.inv_freq = edit(model.model.rotary_emb.inv_freq)
    expected = model(IDS).logits
    rope_patch.apply(model, strict=True)
    assert torch.equal(model.to("cpu")(IDS).logits, expected)
    assert caplog.text.count(NOTICE) == 1


def edit_in_place(config):
    config.rope_scaling.update(factor=8.0)


@pytest.mark.stacks
@pytest.mark.parametrize(
    "edit", [{"rope_scaling": None}, {"rope_theta": 500.0}, edit_in_place], ids=["off", "theta", "in-place"]
)
def test_an_edit_after_loading_changes_nothing_and_says_how_to_apply_it(edit, caplog):
    rope_patch.apply(strict=True)
    model = tiny_model("qwen3", rope_parameters=dict(YARN))
    expected = model(IDS).logits
    assert NOTICE not in caplog.text
    edit(model.config) if callable(edit) else model.config.update(edit)
    assert torch.equal(model(IDS).logits, expected)
    assert "from_pretrained(..., config=model.config)" in caplog.text


def test_yarn_on_request_is_no_such_edit_and_is_not_advised_again(caplog):
    model, reference = (tiny_model("qwen3", max_position_embeddings=64) for _ in range(2))
    rope_patch.apply(model, max_seq_length=256, scaling="yarn")
    model(IDS)
    assert "rope_patch:" not in caplog.text
    reference(IDS)
    assert "YaRN was set on another model only" in caplog.text and 'scaling="yarn"' not in caplog.text
