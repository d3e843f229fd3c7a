"""PEFT, hooks, offload and hub kernels."""

import accelerate
import peft
import pytest
import torch

import rope_patch
from rope_patch.testing import tiny_model
from tests.support.kernels import count_launches
from tests.support.models import assert_same, entry, greedy, logits_and_gradients, padded_batch
from tests.support.stack import DEVICE, families

pytestmark = pytest.mark.stacks

ADAPTERS = {
    "dora": lambda: peft.LoraConfig(target_modules=["q_proj"], use_dora=True, init_lora_weights=False),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_peft_methods(adapter):
    model, batch = peft.get_peft_model(tiny_model("qwen3").to(DEVICE), ADAPTERS[adapter]()), padded_batch("qwen3")
    unpatched, tokens = logits_and_gradients(model, batch), greedy(model, batch)
    rope_patch.apply(strict=True)
    with count_launches() as launches:
        assert_same(logits_and_gradients(model, batch), unpatched)
    assert launches["norm_rope"] == 2
    assert greedy(model, batch) == tokens


def test_merging_an_adapter():
    model, batch = (
        peft.get_peft_model(tiny_model("qwen3").to(DEVICE), ADAPTERS["dora"]()),
        padded_batch("qwen3", "right"),
    )
    unpatched = model(**batch).logits
    rope_patch.apply(strict=True)
    real = batch["attention_mask"].bool()
    torch.testing.assert_close(model.merge_and_unload()(**batch).logits[real], unpatched[real], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "hook",
    [
        lambda norm: norm.register_forward_hook(lambda module, inputs, output: output * 2),
        lambda norm: norm.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1),
        lambda norm: norm.register_full_backward_hook(lambda module, into, out_of: (into[0] * 3,)),
        lambda norm: setattr(norm, "forward", torch.tanh),
        lambda norm: torch.nn.utils.parametrize.register_parametrization(norm, "weight", torch.nn.Tanh()),
    ],
    ids=["forward", "pre", "backward", "instance forward", "parametrized"],
)
def test_a_norm_that_somebody_has_hooked_is_still_called(hook):
    model, batch = tiny_model("qwen3").to(DEVICE), padded_batch("qwen3")
    hook(model.model.layers[0].self_attn.k_norm)
    unpatched = logits_and_gradients(model, batch)
    rope_patch.apply(strict=True)
    with count_launches() as launches:
        assert_same(logits_and_gradients(model, batch), unpatched)
    assert launches == {"rope": 2, "norm_rope": 1, "norm_rope_backward": 1}
    assert "not fused" in entry("qk_norm_rope", "qwen3").detail


def test_hooks_on_a_layer_see_the_real_layer_and_tables():
    model, seen = tiny_model("qwen3").to(DEVICE), []
    layer = model.model.layers[0].self_attn
    layer.register_forward_hook(lambda *call: seen.append((call[0], *call[2]["position_embeddings"])), with_kwargs=True)
    rope_patch.apply(strict=True)
    model(**padded_batch("qwen3"))
    assert [type(argument) for argument in seen[0]] == [type(layer), torch.Tensor, torch.Tensor]


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("family", families("qwen3", "qwen3_vl"))
def test_offloaded_weights(family, order):
    model, batch = tiny_model(family), padded_batch(family, images=False)
    unpatched = greedy(model.to(DEVICE), batch)
    if order == "before":
        rope_patch.apply(strict=True)
    accelerate.cpu_offload(model.cpu(), execution_device=torch.device(DEVICE))
    rope_patch.apply(strict=True)
    assert all(weight.is_meta for name, weight in model.named_parameters() if "q_norm" in name)
    with count_launches() as launches:
        assert greedy(model, batch) == unpatched
    assert launches == {"rope": 6}


def test_repairs_reach_a_model_that_accelerate_hooked_before_apply():
    """Its hooks keep the forward that they found, so a wrapper on the class would never be called."""
    model = accelerate.cpu_offload(tiny_model("qwen3"), execution_device=torch.device(DEVICE)).model
    accelerate.hooks.add_hook_to_module(model, accelerate.hooks.ModelHook(), append=True)
    unpatched_forward = model._old_forward
    ids, positions = torch.arange(8, device=DEVICE)[None], torch.arange(8, device=DEVICE)[None] % 4
    rope_patch.apply(strict=True)
    packed = model(ids, position_ids=positions, attention_mask=torch.ones_like(ids)).last_hidden_state
    torch.testing.assert_close(packed[:, 4:], model(ids[:, 4:]).last_hidden_state, atol=1e-4, rtol=1e-4)
    rope_patch.revert()
    assert model._old_forward == unpatched_forward


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_model_prepared_for_hub_kernels_rotates_once(order):
    kernels = pytest.importorskip("kernels", exc_type=ImportError)
    model, batch = tiny_model("qwen3").to(DEVICE), padded_batch("qwen3")
    unpatched = logits_and_gradients(model, batch)
    if order == "before":
        rope_patch.apply(strict=True)
    # An empty mapping, so that nothing is fetched: each layer gets its fallback bound as an instance forward.
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cuda")
    rope_patch.apply(strict=True)
    with count_launches() as launches:
        assert_same(logits_and_gradients(model, batch), unpatched)
    assert launches["norm_rope"] == 2


def test_an_attention_function_can_use_its_layer_as_unpatched(monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    model, sdpa, seen = tiny_model("qwen3").to(DEVICE), ALL_ATTENTION_FUNCTIONS["sdpa"], {}
    layers = [layer.self_attn for layer in model.model.layers]

    def attend(layer, *args, **kwargs):
        layer.calls += 1
        seen[layer] = (isinstance(layer, type(layers[0])), layer.calls)
        return sdpa(layer, *args, **kwargs)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", attend)
    for layer in layers:
        layer.calls = 0
    rope_patch.apply(strict=True)
    with count_launches() as launches:
        model(**padded_batch("qwen3"))
    assert launches["norm_rope"] == 2
    assert [(*seen[layer], layer.calls) for layer in layers] == [(True, 1, 1)] * 2


@pytest.mark.parametrize(("name", "fused"), [("LigerRMSNorm", 2), ("SomeOtherNorm", 0)])
def test_hub_kernels_on_the_norms_and_the_rotation(name, fused):
    """The real `kernelize`, with local layers in place of downloaded GPU kernels."""
    kernels = pytest.importorskip("kernels", exc_type=ImportError)
    from transformers.models.qwen3 import modeling_qwen3 as qwen3

    if not hasattr(qwen3.Qwen3RMSNorm, "kernel_layer_name"):
        pytest.skip("this transformers does not work with the installed release of kernels")

    def norm(self, hidden_states):
        widths.add(len(self.weight))
        return qwen3.Qwen3RMSNorm.forward(self, hidden_states)

    def rotation(self, q, k, cos, sin, unsqueeze_dim=1):
        raise AssertionError("the plugin's kernel has done this")

    class Repository:
        def __init__(self, forward):
            self.load = lambda: type(name, (torch.nn.Module,), {"forward": forward})

    model, batch, widths = tiny_model("qwen3").to(DEVICE), padded_batch("qwen3"), set()
    unpatched = logits_and_gradients(model, batch)
    rope_patch.apply(strict=True)
    norm.__qualname__ = f"{name}.forward"
    mapping = {"RMSNorm": {"xpu": Repository(norm)}, "rotary_pos_emb": {"xpu": Repository(rotation)}}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="xpu")
    try:
        with count_launches() as launches:
            assert_same(logits_and_gradients(model, batch), unpatched)
    finally:
        with kernels.use_kernel_mapping({}, inherit_mapping=False):  # all models share the rotation
            kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="xpu")
    assert launches["norm_rope"] == fused
    assert widths == ({64} if fused else {64, 32})
