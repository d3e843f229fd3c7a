"""In Unsloth's own layers, a sample scores what it does alone, whatever padding or samples come before it."""

import contextlib

import pytest
import torch

import rope_patch
from tests.integrations.unsloth.models import TOLERANCE, YARN, error, load, logits, save, tokens, unpatched
from tests.integrations.unsloth.session import DEVICE
from tests.support.stack import STACK

PACKED, ONES = [0, 1, 0, 1, 2, 3], [1] * 6
# The rows of the mask and of the positions. The sample that is looked at is the first row's last four real tokens.
BATCHES = {
    "left-padded": ([[0, 0, 1, 1, 1, 1], ONES], None),
    "padding-between": ([[1, 1, 0, 0, 1, 1]], [[0, 1, 1, 1, 2, 3]]),
    "flattened": (None, [PACKED]),
    "flattened-with-a-mask": ([ONES], [PACKED]),
    "numbered-mask": ([[1, 1, 2, 2, 2, 2]], None),
    "two-packed-rows": (None, [PACKED, PACKED]),
}


def batch_of(mask, positions):
    inputs = {"attention_mask": mask, "position_ids": positions}
    inputs = {name: torch.tensor(rows, device=DEVICE) for name, rows in inputs.items() if rows}
    return {"input_ids": tokens(6, len(mask or positions)), **inputs}


def states_and_gradient(model, columns, **inputs):
    weight = model.model.layers[0].self_attn.k_proj.weight.requires_grad_()
    states = model.model(**inputs, return_dict=True).last_hidden_state[0, columns].float()
    if model.training:
        states[:, 0].sum().backward()
    gradient, weight.grad = weight.grad, None
    return [states] if gradient is None else [states, gradient]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("rows"))


@pytest.mark.parametrize("name", BATCHES)
def test_a_sample_scores_as_it_does_alone(folder, name):
    rope_patch.apply(strict=True)
    model, reference, inputs = load(folder), unpatched(folder), batch_of(*BATCHES[name])
    columns = [0, 1, 4, 5] if name == "padding-between" else [2, 3, 4, 5]
    for training in (True, False):
        found = states_and_gradient(model.train(training), columns, **inputs)
        alone = states_and_gradient(reference.train(training), slice(None), input_ids=inputs["input_ids"][:1, columns])
        assert max(error(*pair) for pair in zip(found, alone, strict=True)) < TOLERANCE


def test_right_padding_is_left_to_unsloth(folder):
    rope_patch.apply(strict=True)
    model, positions = load(folder).train(), [[0, 1, 2, 3, 0, 0]]
    for inputs in (batch_of([[1, 1, 1, 1, 0, 0]], positions), batch_of(None, positions)):
        model.model(**inputs)
    assert rope_patch.status().repairs == {}


def test_a_batch_that_cannot_be_rearranged_is_named(folder, caplog):
    rope_patch.apply(strict=True)
    model = load(folder).train()
    model.model.max_seq_length = 3
    with contextlib.suppress(RuntimeError):  # Unsloth cuts the ids short, and some releases then fail on a shape
        model.model(**batch_of(*BATCHES["left-padded"]))
    assert "this batch's results are wrong" in caplog.text and rope_patch.status().repairs == {}


def test_a_padded_prompt_continues_rightly_or_is_named(folder, caplog):
    rope_patch.apply(strict=True)
    inputs = batch_of([[0, 0, 1, 1, 1, 1]], None)
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    found = load(folder).generate(**inputs, **options, do_sample=False).logits[-1]
    alone = unpatched(folder).generate(inputs["input_ids"][:, 2:], **options, do_sample=False).logits[-1]
    assert (error(found, alone) < TOLERANCE) == ("continues wrongly" not in caplog.text)


@pytest.mark.skipif(STACK != "unsloth-2025.8", reason="the one release that adds Mistral's mask to the causal one")
def test_mistrals_lost_mask_is_named(tmp_path, caplog):
    rope_patch.apply(strict=True)
    load(save(tmp_path, "mistral")).eval()(**batch_of(*BATCHES["left-padded"]))
    assert "ignores the mask of Mistral" in caplog.text


def test_an_edit_to_the_config_is_named_and_then_applied(folder, tmp_path, caplog):
    rope_patch.apply(strict=True)
    model, ids = load(folder), tokens(6)
    model.config.rope_scaling = dict(YARN)
    assert error(logits(model, ids), logits(unpatched(folder), ids)) < TOLERANCE
    assert "rope_patch.apply(model) to give it the new ones" in caplog.text
    rope_patch.apply(model)
    assert error(logits(model, ids), logits(unpatched(save(tmp_path, rope=YARN)), ids)) < TOLERANCE
