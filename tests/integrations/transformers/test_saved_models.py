"""A model that has run with the plugin is an ordinary model."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rope_patch
from rope_patch.testing import tiny_model, tiny_processor
from tests.support import process
from tests.support.models import greedy, padded_batch
from tests.support.stack import DEVICE, families, let_old_trl_import

pytestmark = pytest.mark.stacks


@pytest.fixture(autouse=True)
def default_backend(monkeypatch, on_the_kernels):
    # Triton's interpreter is slow, and is not safe to share between threads.
    monkeypatch.delenv("ROPE_PATCH_BACKEND")


def used(family):
    model = tiny_model(family).to(DEVICE)
    return model, greedy(model, padded_batch(family))


def attributes(model):
    return {name: {*vars(module), *module._buffers} for name, module in model.named_modules()}


@pytest.mark.parametrize("family", families("llama", "qwen3", "qwen3_vl", "qwen2_5_vl", "qwen3_5"))
def test_copies_and_saved_files_are_unchanged(family, tmp_path):
    unpatched, _ = used(family)
    unpatched.save_pretrained(tmp_path / "unpatched")
    try:
        pickle.dumps(unpatched)
        can_pickle = True
    except (AttributeError, pickle.PicklingError):
        can_pickle = False

    rope_patch.apply(strict=True)
    model, tokens = used(family)
    model.save_pretrained(tmp_path / "patched")
    assert attributes(model) == attributes(unpatched)
    for path in (tmp_path / "unpatched").iterdir():
        assert path.read_bytes() == (tmp_path / "patched" / path.name).read_bytes()
    copies = [copy.deepcopy(model)]
    if can_pickle:
        assert b"rope_patch" not in pickle.dumps(model)
        copies.append(pickle.loads(pickle.dumps(model)))
    assert all(greedy(clone, padded_batch(family)) == tokens for clone in copies)
    rope_patch.revert()
    if can_pickle:
        assert all(b"rope_patch" not in pickle.dumps(clone) for clone in (model, *copies))


def test_training_resumes_and_its_checkpoint_loads_without_the_plugin(tmp_path):
    let_old_trl_import()
    import datasets
    import trl

    def train(folder, **options):
        settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
        trainer = trl.SFTTrainer(
            tiny_model("qwen3"),
            trl.SFTConfig(folder, **settings, bf16=False, use_cpu=DEVICE == "cpu", report_to=[], max_length=64),
            train_dataset=datasets.Dataset.from_dict({"text": [f"sample {n}" * (n % 3 + 1) for n in range(8)]}),
            processing_class=tiny_processor("qwen3"),
            callbacks=[rope_patch.RopePatchCallback()],
        )
        trainer.train(**options)
        return trainer.model.eval().cpu()

    whole = train(tmp_path / "whole")
    resumed = train(tmp_path / "resumed", resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=1e-4, rtol=1e-4)
    torch.save(whole(torch.arange(9)[None]).logits, tmp_path / "logits.pt")
    process.script(
        """
        import sys
        sys.modules["rope_patch"] = None
        import torch, transformers
        torch.load("whole/checkpoint-4/training_args.bin", weights_only=False)
        model = transformers.AutoModelForCausalLM.from_pretrained("whole/checkpoint-4")
        torch.testing.assert_close(model(torch.arange(9)[None]).logits, torch.load("logits.pt"))
        """,
        cwd=tmp_path,
    )


@pytest.mark.parametrize("family", families("qwen3", "qwen3_vl"))
def test_two_threads_generate_on_one_model(family):
    model = tiny_model(family).to(DEVICE)
    batches = [padded_batch(family), padded_batch(family, images=False)] * 6
    rope_patch.apply(strict=True)
    alone = [greedy(model, batch) for batch in batches[:2]]
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda batch: greedy(model, batch), batches)) == alone * 6
