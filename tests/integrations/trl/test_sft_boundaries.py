"""TRL's real SFTTrainer, packed against one sample at a time unpatched."""

import pytest
import torch

import rope_patch
from rope_patch.testing import tiny_model, tiny_processor
from tests.forward.samples import assert_same, random_samples
from tests.support.stack import DEVICE, families, let_old_trl_import

pytestmark = pytest.mark.stacks
datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")

WAYS = {
    "packing": {"packing": True, "max_length": 12},
    "padding_free": {"padding_free": True, "max_length": None},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", families("llama", "qwen3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"))
def test_one_step_equals_the_samples_alone(family, way, tmp_path):
    let_old_trl_import()
    samples, reference = random_samples(7, 1, 4, 9, 2), tiny_model(family).to(DEVICE)
    losses = [
        torch.nn.functional.cross_entropy(reference(sample[None]).logits[0, :-1], sample[1:], reduction="none")
        for sample in samples
    ]
    loss = torch.cat(losses).mean()
    loss.backward()
    expected = {name: weight.grad for name, weight in reference.named_parameters() if weight.grad is not None}

    rope_patch.apply(strict=True)
    model = tiny_model(family)
    settings = trl.SFTConfig(
        tmp_path, max_steps=1, per_device_train_batch_size=5, optim="sgd", learning_rate=1.0, max_grad_norm=0,
        use_cpu=DEVICE == "cpu", bf16=False, pad_to_multiple_of=8, save_strategy="no", report_to=[], disable_tqdm=True,
        **WAYS[way],
    )  # fmt: skip
    data = datasets.Dataset.from_dict({"input_ids": [sample.tolist() for sample in samples]})
    trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tiny_processor("llama"))

    assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-4)
    with torch.no_grad():
        assert_same({name: reference.get_parameter(name) - model.get_parameter(name) for name in expected}, expected)
