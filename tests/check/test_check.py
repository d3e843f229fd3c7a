"""`rope_patch.check` on one batch: what it finds, what it says, and that it leaves no trace."""

import json
import re

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import rope_patch
from rope_patch._reporting import optimisations
from rope_patch.testing._processors import IMAGE
from tests.check.batches import in_rows, packed, words
from tests.forward.vision.reference import Sample, collate, model_of, types_of
from tests.support.models import trust_observers
from tests.support.process import ROOT
from tests.support.stack import DEVICE


@pytest.mark.stacks
def test_a_leak_on_unpatched_code_is_measured_placed_and_explained():
    model, batch = model_of("qwen3"), packed(6, 5, 4)
    ids = batch["input_ids"]
    leaky = model(**batch).logits[0].log_softmax(-1)
    alone = torch.cat([model(sample).logits[0] for sample in ids.split([6, 5, 4], 1)]).log_softmax(-1)
    errors = (leaky - alone)[:-1].gather(1, ids[0, 1:, None])[:, 0].abs() * (batch["position_ids"][0, 1:] > 0)
    column = int(errors.argmax()) + 1

    rope_patch.apply(strict=True)
    result = rope_patch.check(model, batch)
    found = json.loads(json.dumps(result.to_dict()))
    assert (result.ok, result.stock_ok) == (found["ok"], found["stock_ok"]) == (True, False)
    assert found["patched"]["largest"] < 1e-4
    assert found["stock"]["largest"] == pytest.approx(errors.max().item(), abs=1e-4)
    assert (found["stock"]["worst"]["column"], found["stock"]["worst"]["token"]) == (column, ids[0, column].item())
    assert f"Without the plugin, 2 of 3 samples are off by up to {errors.max():.2g} nats" in words(result)
    assert "patches/packed-samples-see-each-other" in words(result)


def test_the_manuals_example_prints_its_verdict(capsys):
    code, shown = re.findall(r"```(?:python|text)\n(.*?)```", (ROOT / "docs/check.md").read_text(), re.DOTALL)
    exec(code, {})
    printed, shown = capsys.readouterr().out.splitlines(), shown.splitlines()
    # The patched row holds only rounding.
    assert printed[:4] + printed[5:] == shown[:4] + shown[5:]


def test_without_the_plugin_it_judges_unpatched_code():
    model = model_of("llama")
    assert rope_patch.check(model, in_rows(5, 3)).ok
    result = rope_patch.check(model, packed(5, 3))
    assert not result.ok and not result.stock_ok and "Call rope_patch.apply()" in words(result)
    assert not rope_patch.status().applied


@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(2, 12), min_size=2, max_size=4),
    layout=st.sampled_from(["left", "right", "packed"]),
    family=st.sampled_from(["llama", "qwen3_moe"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_a_clean_batch_passes(lengths, layout, family, dtype):
    rope_patch.apply(strict=True)
    batch = packed(*lengths) if layout == "packed" else in_rows(*lengths, side=layout)
    result = rope_patch.check(model_of(family).to(dtype), batch)
    assert result.ok and (result.stock.ok or layout == "packed"), result
    assert (result.samples, result.tokens) == (len(lengths), sum(lengths) - len(lengths))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fault_of_no_known_cause_is_found_on_a_model_with_no_rotary_positions(dtype):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, vocab_size=300, initializer_range=0.2)
    model = transformers.GPT2LMHeadModel(config).to(DEVICE, dtype)
    rope_patch.apply()
    assert rope_patch.check(model, in_rows(9, 5)).ok
    # Its learnt positions count the padding.
    result = rope_patch.check(model, in_rows(9, 5, side="left"))
    assert not result.ok and result.patched.samples_off == 1 and result.patched.worst.row == 1
    assert ("Rounding could hide a fault" in words(result)) == (dtype == torch.bfloat16)


def test_attention_that_sees_later_tokens_is_a_fault_though_a_sample_has_it_alone_too():
    model = model_of("llama")
    for layer in model.model.layers:
        layer.self_attn.is_causal = False
    result = rope_patch.check(model, in_rows(8, 8))
    assert not result.ok and result.patched.ok and "Tokens see later ones" in words(result)


def moe_with_a_near_tie(batch, tips):
    """A token's choice of expert is so close that rounding tips it, but not along the moves that measure the noise.

    Args:
        tips: Tells from the input ids whether a call rounds that way, as another kernel may.
    """
    model, seen, calls = model_of("qwen3_moe", num_experts_per_tok=1), [], []
    block = model.model.layers[-1].mlp
    model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs["input_ids"]), with_kwargs=True)
    with block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, 1].double())):
        assert rope_patch.check(model, {"input_ids": batch["input_ids"][:1]}).ok
    # It was scored as a batch, alone, and rounded both ways.
    alone, *moved = seen[1:4]
    basis = torch.linalg.qr(torch.stack([alone, *(shifted - alone for shifted in moved), torch.ones_like(alone)], 1))[0]
    across, gap = basis[:, -1], 3e-6
    row = across + gap * alone / alone.dot(alone)
    block.gate.weight.data = torch.stack([row, -row]).float()
    block.register_forward_pre_hook(lambda _, inputs: inputs[0] - 2 * gap * across.float() * tips(calls[-1]))
    return model


@pytest.mark.parametrize("tips", [lambda ids: len(ids) > 1, lambda ids: ids[0, -1] == ids[0, -2]], ids=["batch", "end"])
def test_a_choice_of_expert_that_rounding_tips_is_no_fault(tips, monkeypatch):
    batch = in_rows(8, 8)
    model = moe_with_a_near_tie(batch, tips)
    result = rope_patch.check(model, batch)
    assert result.ok and result.token_bound < 0.002, result

    def slightly_off(_, inputs, states):
        return states * 1.01 if len(states) > 1 else states

    with model.model.norm.register_forward_hook(slightly_off):
        assert rope_patch.check(model, batch).patched.samples_off == 2
    monkeypatch.setattr("rope_patch._check.rounding.FURTHER_DRAWS", 0)
    assert not rope_patch.check(model, batch).ok


def test_a_reward_model_is_judged_by_its_scores():
    model = transformers.AutoModelForSequenceClassification.from_config(model_of("llama", pad_token_id=256).config)
    assert rope_patch.check(model.to(DEVICE), in_rows(5, 3)).ok
    assert not rope_patch.check(model, packed(5, 3)).ok


@pytest.mark.stacks
def test_each_sample_gets_its_own_images_and_videos():
    samples = [
        Sample("qwen3_vl").text(2).image(2, 3).text(2).image(1, 2).text(3),
        Sample("qwen3_vl").text(6),
        Sample("qwen3_vl").text(1).video(2, 2, 2).image(3, 1).text(2),
    ]
    rope_patch.apply(strict=True)
    result = rope_patch.check(model_of("qwen3_vl"), collate(samples))
    assert result.ok and result.samples == 3, result


def test_placeholders_without_pixels_are_a_fault():
    sample = Sample("qwen3_vl").text(2).image(2, 2).text(3)
    result = rope_patch.check(model_of("qwen3_vl"), {"input_ids": collate([sample])["input_ids"]})
    assert not result.ok and "Row 0 has image placeholders, but the batch has no image data" in words(result)


def test_a_crash_of_unpatched_code_is_a_finding():
    samples = [Sample("qwen3_vl").image(2, 2).text(2).tokens(IMAGE).text(2)]
    rope_patch.apply(strict=True)
    result = rope_patch.check(model_of("qwen3_vl"), {**collate(samples), "mm_token_type_ids": types_of(samples)})
    assert result.ok and not result.stock_ok
    assert "Without the plugin, a batch fails" in words(result) and "patches/placeholder-in-completion" in words(result)


def test_a_length_past_the_limit_is_said():
    model = model_of("llama", max_position_embeddings=8)
    assert "past the 8 that" not in words(rope_patch.check(model, packed(8, 8)))
    assert "reaches position 12, past the 8 that" in words(rope_patch.check(model, in_rows(12, 3)))


def test_frequencies_unlike_the_configs_are_a_fault():
    model = model_of("llama")
    model.model.rotary_emb.inv_freq.mul_(0.5)
    result = rope_patch.check(model, in_rows(5, 3))
    assert not result.ok and "are not those of its config" in words(result)


def test_what_cannot_be_compared_is_refused():
    model, batch = model_of("llama"), in_rows(4, 4)
    for arguments, message in [
        (("llama", batch), "must be a loaded torch.nn.Module"),
        ((model, [batch]), "must be a dict with input_ids"),
        ((model.model, batch), "not a causal model of transformers with a head"),
        ((model, in_rows(1, 1)), "has a token to predict"),
        ((model, {**batch, "past_key_values": model(**batch).past_key_values}), "continues a cache"),
        ((model, {**batch, "attention_mask": torch.zeros(2, 1, 4, 4, device=DEVICE)}), "does more than keep causal"),
    ]:
        with pytest.raises(rope_patch.RopePatchError, match=message):
            rope_patch.check(*arguments)


def same_prefix():
    batch = in_rows(12, 9)
    batch["input_ids"][1, :6] = batch["input_ids"][0, :6]
    return batch


@pytest.mark.stacks
def test_only_the_patched_scores_come_from_each_token_once(monkeypatch):
    trust_observers(monkeypatch, __name__)
    model, shapes = model_of("llama"), []
    layer = model.model.layers[0].mlp
    layer.forward = lambda states: shapes.append(states.shape[:2]) or type(layer).forward(layer, states)
    rope_patch.apply(strict=True)
    with rope_patch.each_token_once():
        result = rope_patch.check(model, same_prefix())
    assert result.ok and result.stock_ok and "each token computed once" in words(result)
    assert shapes == [(1, 15), (2, 12), *[(1, 12), (1, 9)] * 3, (1, 12), (2, 12), (1, 15)]


def test_a_fault_that_only_sharing_has_is_found(monkeypatch):
    from rope_patch._forward.layout import TokenLayout

    gather = TokenLayout.gather_arguments
    monkeypatch.setattr(
        TokenLayout,
        "gather_arguments",
        lambda *given: gather(*given) | {"position_ids": torch.arange(15, device=DEVICE)[None]},
    )
    model = model_of("llama")
    rope_patch.apply(strict=True)
    assert rope_patch.check(model, same_prefix()).ok
    with rope_patch.each_token_once():
        result = rope_patch.check(model, same_prefix())
    assert not result.ok and result.stock_ok


def test_it_leaves_no_trace(caplog):
    lora = peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.5, init_lora_weights=False)
    model, batch = peft.get_peft_model(model_of("qwen3", attention_dropout=0.5), lora).train(), packed(6, 5)
    rope_patch.apply(model, strict=True)
    model(**in_rows(4, 3)).logits.sum().backward()

    def state():
        tensors = [*model.parameters(), *model.buffers(), *batch.values(), torch.get_rng_state()]
        tensors += [weight.grad for weight in model.parameters() if weight.grad is not None]
        modules = [
            (module.training, len(module._forward_hooks), len(module._forward_pre_hooks)) for module in model.modules()
        ]
        report = rope_patch.status()
        patches = [(patch.name, patch.target, patch.state) for patch in report.entries]
        return [tensor.tolist() for tensor in tensors], modules, patches, report.repairs, dict(optimisations.tokens)

    before = state()
    with rope_patch.each_token_once():
        result = rope_patch.check(model, batch)
    assert result.ok and not result.stock_ok
    assert state() == before and "rope_patch:" not in caplog.text
    model(**batch)
    assert rope_patch.status().repairs == {"packed samples": 1} and "Each now sees only itself" in caplog.text


def test_it_never_holds_all_the_logits(monkeypatch):
    model, sizes = model_of("llama"), []
    head = model.lm_head
    head.forward = lambda states: sizes.append(states.shape[:2].numel()) or type(head).forward(head, states)
    monkeypatch.setattr("rope_patch._check.scoring._LOGITS_AT_ONCE", 4 * head.out_features)
    assert rope_patch.check(model, in_rows(20, 17)).ok and max(sizes) == 4


def test_a_scatter_under_vmap_is_no_false_alarm():
    model = model_of("llama")
    scatter = torch.vmap(lambda row: row.masked_scatter(row.isfinite(), row))
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: scatter(output))
    result = rope_patch.check(model, in_rows(5, 3))
    assert result.ok, str(result)


def test_counts_are_asked_for_also_where_a_model_has_no_placeholder_token():
    batch = {**in_rows(5, 3), "pixel_values": torch.zeros(3, 3, 4, 4, device=DEVICE)}
    with pytest.raises(rope_patch.RopePatchError, match=r"Add num_images to the batch, .* for each sample\.$"):
        rope_patch.check(model_of("llama"), batch)
