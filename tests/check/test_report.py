"""The report's first lines, and the notices."""

import re

import pytest
import torch
import transformers

import rope_patch
from rope_patch._integrations import all_patches
from rope_patch._models import FAMILIES
from rope_patch._reporting.repairs import REPAIRS
from rope_patch.testing import tiny_image, tiny_processor
from tests.check.batches import in_rows, packed, words
from tests.forward.vision.reference import model_of
from tests.support.process import ROOT


def test_the_first_lines_say_what_is_covered_and_what_was_repaired(caplog):
    assert "none has run yet" in str(rope_patch.apply()).splitlines()[1]
    model = model_of("qwen3")
    model(**in_rows(5, 3))
    assert words(str(rope_patch.status()).splitlines()[3]) == "repaired no batch so far"
    model(**packed(5, 3))
    report = rope_patch.status()
    assert list(map(words, str(report).splitlines()[1:4])) == [
        "model Qwen3ForCausalLM; packed samples are kept apart in their row",
        "covered packed samples, rotary frequencies and long context",
        "repaired packed samples x1",
    ]
    assert "megatron" not in str(report) and "megatron" in report.details()
    assert 'Each now sees only itself. skip=["packing"] turns this repair off.' in caplog.text


def test_every_kind_of_repair_has_its_patches_and_its_page():
    source = "".join(path.read_text() for path in (ROOT / "rope_patch").rglob("*.py"))
    kinds = set(re.findall(r'\.repair(?:ed|ing)\(\s*"([^"]+)"', source))
    assert len(kinds) > 15 and kinds <= REPAIRS.keys()
    names = {patch.name for patch in all_patches(FAMILIES.values())}
    for repair in REPAIRS.values():
        assert names.issuperset(repair.patches)
        assert all((ROOT / "patches" / page).is_dir() for page in repair.pages.split())


@pytest.mark.stacks
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "llama"])
@pytest.mark.parametrize("told", [False, True], ids=["positions", "lengths too"])
def test_padding_free_text_counts_as_a_repair_just_where_unpatched_code_is_wrong(family, told):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=told)
    model, batch = model_of(family), collate([{"input_ids": [5, 9, 2, 7]}, {"input_ids": [3, 8, 4]}])
    batch = {key: value.to(model.device) if torch.is_tensor(value) else value for key, value in batch.items()}
    unpatched = model(**batch, use_cache=False).logits
    rope_patch.apply(strict=True)
    changed = not torch.allclose(model(**batch, use_cache=False).logits, unpatched, atol=1e-4)
    assert bool(rope_patch.status().repairs) == changed


def test_repairs_in_dataloader_workers_are_counted():
    rope_patch.apply(strict=True)
    processor, image = tiny_processor("qwen3_vl"), tiny_image("qwen3_vl", 1, 1)

    def collate(_):
        texts = ["<|vision_start|><|image_pad|><|vision_end|>", "text"]
        return len(processor(text=texts, images=[[image], None], padding=True))

    list(torch.utils.data.DataLoader(range(3), collate_fn=collate, num_workers=2, multiprocessing_context="fork"))
    assert rope_patch.status().repairs == {"text_only_rows": 3}


def test_a_library_that_is_imported_is_not_waited_for():
    from trl import SFTTrainer  # noqa: F401

    assert "trl" not in words(rope_patch.apply().details()).replace(",", " ").partition("import of:")[2].split()


def test_a_release_that_is_too_old_is_called_so(monkeypatch):
    # A stand-in for a release from before these arguments.
    monkeypatch.setattr(transformers.Trainer, "compute_loss", lambda self, model, inputs: None)
    assert "no longer" in words(rope_patch.apply())
    rope_patch.revert()
    monkeypatch.setattr("transformers.__version__", "4.45.0")
    report = words(rope_patch.apply())
    assert "transformers 4.45.0 is too old" in report and "no longer" not in report


@pytest.mark.stacks
@pytest.mark.parametrize("family", ["qwen3", "qwen2_5_vl"])
def test_yarn_is_not_advised_once_it_is_set(family, caplog):
    model = model_of(family, max_position_embeddings=16)
    rope_patch.apply(model, max_seq_length=64, scaling="yarn")
    assert rope_patch.check(model, in_rows(40, 3)).ok
    model(**in_rows(40, 3))
    assert "yarn" not in caplog.text
