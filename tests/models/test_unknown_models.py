"""Models that the model sweep never saw get the fallback, and are told what they lack."""

import sys

import peft
import pytest
import torch
import transformers

import rope_patch
from rope_patch._models import distributed
from tests.forward.samples import alone, assert_same, pack, random_samples, together, without
from tests.models.models import build
from tests.support import process
from tests.support.stack import DEVICE, STACK

pytestmark = pytest.mark.skipif(STACK != "newest", reason="built from the newest release's architectures")


class RemoteConfig(transformers.PreTrainedConfig if STACK == "newest" else object):
    model_type = "remote"


class RemoteRotaryEmbedding(torch.nn.Module):
    def forward(self, states, position_ids):
        return states * (position_ids[..., None] / 3).cos()


class RemoteForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    """Remote code: one class, with a recurrence that knows nothing of masks."""

    config_class = RemoteConfig

    def __init__(self):
        super().__init__(RemoteConfig())
        self.embed, self.head = torch.nn.Embedding(300, 8), torch.nn.Linear(8, 300)
        self.rotary, self.calls = RemoteRotaryEmbedding(), []

    def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None, logits_to_keep=0, **_):
        self.calls.append(tuple(input_ids.shape))
        positions = torch.arange(input_ids.shape[1], device=DEVICE)[None] if position_ids is None else position_ids
        logits = self.head(self.rotary(self.embed(input_ids), positions).cumsum(1))[:, -logits_to_keep:]
        loss = (
            None if labels is None else torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
        )
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


def test_remote_code_is_unpacked_and_named_once(caplog):
    model, samples = RemoteForCausalLM().to(DEVICE), random_samples(5, 1, 3)
    expected = alone(model, samples)
    losses = [
        model(sample[None], labels=sample[None]).loss * (len(sample) - 1) for sample in samples if len(sample) > 1
    ]
    report = rope_patch.apply(model, strict=True)
    for batch in (pack(samples), pack(samples[:2], samples[2:], left=1)):
        assert_same(together(model, batch), expected)
    row = pack(samples)
    torch.testing.assert_close(model(**row, labels=row["input_ids"]).loss, sum(losses) / 6)
    torch.testing.assert_close(model(**row, logits_to_keep=2).logits[0], expected["logits"][-2:])
    assert caplog.text.count("RemoteForCausalLM is not fully covered") == 1 and "register_family" in caplog.text
    first_lines = " ".join(str(report).split()[:70])
    assert "RemoteForCausalLM" in first_lines and "NOT COVERED its rotary frequencies" in first_lines
    assert "llama" not in str(report)


def test_a_covered_model_gets_no_notice_and_a_report_of_its_own(caplog):
    model = build("mixtral").to(DEVICE)
    report = rope_patch.apply(model, strict=True)
    model(random_samples(4)[0][None])
    assert not [record for record in caplog.records if record.name == "rope_patch"]
    assert "MixtralForCausalLM; packed samples are kept apart" in str(report).splitlines()[1]
    assert "mixtral: rope" in str(report) and "qwen" not in str(report)


def test_a_model_with_a_get_rope_index_that_is_not_known_is_named(caplog):
    model = build("lfm2").to(DEVICE)
    model.model.__class__ = type("WithImages", (type(model.model),), {"get_rope_index": None})
    rope_patch.apply(strict=True)
    model(random_samples(4)[0][None])
    assert "Lfm2ForCausalLM is not fully covered: the positions of its images" in caplog.text


def test_samples_of_very_different_lengths_cost_at_most_twice_their_tokens(monkeypatch):
    model, samples = RemoteForCausalLM().to(DEVICE), random_samples(900, *[3, 20] * 50)
    expected = alone(model, samples)
    rope_patch.apply(strict=True)
    model.calls.clear()
    assert_same(together(model, pack(samples)), expected)
    assert sum(rows * length for rows, length in model.calls) < 2 * sum(map(len, samples))
    # A stand-in for sharded weights, with which every rank must make exactly one call.
    monkeypatch.setattr(distributed, "ranks_run_in_step", lambda model: True)
    with pytest.raises(rope_patch.RopePatchError, match="would pad 2,050 tokens to 90,900"):
        model(**pack(samples))


def test_what_cannot_be_unpacked_is_said(caplog):
    model, batch = RemoteForCausalLM().to(DEVICE), pack(random_samples(5, 3))
    rope_patch.apply(strict=True)
    model(**batch, audio=torch.ones(1, 3))
    assert "cannot be unpacked with audio" in caplog.text and rope_patch.status().repairs == {}
    lfm2 = build("lfm2").to(DEVICE)
    with pytest.raises(rope_patch.RopePatchError, match="the cache is not empty"):
        lfm2(**without(batch, "attention_mask"), past_key_values=lfm2(batch["input_ids"]).past_key_values)


def test_positions_reach_a_backbone_that_takes_none_through_peft():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["in_proj"], init_lora_weights=False)
    model, samples = peft.get_peft_model(build("mamba"), config).to(DEVICE), random_samples(5, 3)
    expected = alone(model, samples)
    rope_patch.apply(strict=True)
    assert_same(together(model, pack(samples)), expected)


def test_an_unpacked_moe_has_the_balancing_loss_of_its_samples():
    model, samples = build("jamba").to(DEVICE), random_samples(5, 1, 3)
    expected = model(**pack(*[[sample] for sample in samples]), output_router_logits=True).aux_loss
    rope_patch.apply(strict=True)
    torch.testing.assert_close(model(**pack(samples), output_router_logits=True).aux_loss, expected)


def test_an_encoder_and_an_unnamed_family_are_left_alone():
    encoder = transformers.BertModel(transformers.BertConfig(hidden_size=12, num_hidden_layers=1)).eval().to(DEVICE)
    models, batch = (encoder, build("lfm2").to(DEVICE)), pack(random_samples(5, 3))
    expected = [model(**batch)[0] for model in models]
    rope_patch.apply(strict=True)
    assert torch.equal(encoder(**batch)[0], expected[0])
    rope_patch.apply(families=["gemma2"])
    assert torch.equal(models[1](**batch)[0], expected[1])


@pytest.mark.filterwarnings("ignore")
def test_compiled_whole_a_model_is_protected_or_says_that_it_is_not(caplog):
    samples = random_samples(5, 3)
    expected = alone(build("granite").to(DEVICE), samples)
    rope_patch.apply(strict=True)
    torch.compiler.reset()
    (model := build("granite").to(DEVICE)).compile(backend="eager", fullgraph=True)
    assert_same(together(model, pack(samples)), expected)
    assert "torch.compile" not in caplog.text
    torch.compile(build("lfm2").to(DEVICE), backend="eager", fullgraph=True)(**pack(samples), use_cache=False)
    assert "under torch.compile, packed samples are not kept apart in Lfm2Model" in caplog.text


def test_apply_imports_no_model_and_patches_none_that_is_not_used():
    assert "transformers.models.gemma2.modeling_gemma2" in sys.modules or build("gemma2")
    assert "gemma2" not in {entry.target for entry in rope_patch.apply().entries}
    process.script("""
        import sys, rope_patch, transformers.modeling_utils
        before = set(sys.modules)
        rope_patch.apply(strict=True)
        assert not [name for name in set(sys.modules) - before if name.startswith("transformers.models")]
    """)
