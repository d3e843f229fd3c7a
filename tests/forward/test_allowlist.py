"""Code that the plugin does not know gets the unpatched gradients, and code that it knows keeps its savings."""

import copy
import functools
import inspect
import random
import sys
import types

import pytest
import torch
import transformers
from torch import nn

import rope_patch
from rope_patch._forward import support
from rope_patch._reporting import optimisations
from tests.forward.samples import assert_same, model_for, scores
from tests.forward.test_token_savings import group, tokens_run
from tests.support.models import said_of


def labelled():
    batch = group(left=0)
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def loss_and_gradients(model, batch):
    torch.manual_seed(0)
    return scores(model, model(**batch, use_cache=False).loss[None])


def tokens_saved_without_changing_the_gradients(model, batch):
    rope_patch.revert()
    expected = loss_and_gradients(model, batch)
    rope_patch.apply()
    before = optimisations.tokens.copy()
    assert_same(tokens_run(lambda: loss_and_gradients(model, batch))[0], expected)
    return optimisations.share_saved(before)


# Each of these gives another result when the tokens of [rows, length, channels] are rearranged.
DISTORTIONS = (
    lambda states: states + 0.3 * states.roll(1, 1),
    lambda states: states - states.mean(0, keepdim=True) / 2,
    lambda states: (states.transpose(1, -1) * torch.linspace(1, 2, states.shape[1]).to(states)).transpose(1, -1),
)  # fmt: skip


def distorting(distort, function):
    @functools.wraps(function)
    def forward(*args, **kwargs):
        return distort(function(*args, **kwargs))

    return forward


class Wrapper(nn.Module):
    def __init__(self, inner, distort):
        super().__init__()
        self.inner, self.distort = inner, distort

    def forward(self, states):
        return self.distort(self.inner(states))


def as_wrapper(model, path, distort, patch):
    model.set_submodule(path, Wrapper(model.get_submodule(path), distort))


def as_subclass(model, path, distort, patch):
    cls = type(layer := model.get_submodule(path))
    # It even claims its parent's name and module.
    members = {"forward": distorting(distort, cls.forward), "__module__": cls.__module__}
    layer.__class__ = type(cls.__name__, (cls,), members)


def as_class_patch(model, path, distort, patch):
    cls = type(model.get_submodule(path))
    patch.setattr(cls, "forward", distorting(distort, cls.forward))


def as_instance_patch(model, path, distort, patch):
    layer = model.get_submodule(path)
    layer.forward = types.MethodType(distorting(distort, type(layer).forward), layer)


def as_hook(model, path, distort, patch):
    model.get_submodule(path).register_forward_hook(lambda _, __, output: distort(output))


def as_gradient_hook(model, path, distort, patch):
    model.get_submodule(path).register_full_backward_pre_hook(lambda _, gradients: (distort(gradients[0]),))


def as_global_hook(model, path, distort, patch):
    layer = model.get_submodule(path)
    hook = lambda module, _, output: distort(output) if module is layer else None  # noqa: E731
    patch.setitem(nn.modules.module._global_forward_hooks, -1, hook)


def as_module_function(model, path, distort, patch):
    modelling = sys.modules[type(model).__module__]
    rotate = modelling.apply_rotary_pos_emb

    def apply_rotary_pos_emb(*args, **kwargs):
        return tuple(distort(heads.transpose(1, 2)).transpose(1, 2) for heads in rotate(*args, **kwargs))

    patch.setattr(modelling, "apply_rotary_pos_emb", apply_rotary_pos_emb)


def as_loss(model, path, distort, patch):
    loss = model.loss_function
    model.loss_function = lambda logits, **options: loss(logits, **options) + distort(logits).square().mean()


def as_loss_table(model, path, distort, patch):
    table, loss = transformers.loss.loss_utils.LOSS_MAPPING, model.loss_function
    patch.setitem(table, "ForCausalLM", lambda logits, **options: loss(logits, **options) + logits.square().mean())


WAYS = (
    as_wrapper, as_subclass, as_class_patch, as_instance_patch, as_hook, as_gradient_hook, as_global_hook,
    as_module_function, as_loss, as_loss_table,
)  # fmt: skip
PLACES = ("embed_tokens", "mlp", "up_proj", "act_fn", "o_proj", "v_proj", "input_layernorm", "norm", "lm_head")


@pytest.mark.stacks
@pytest.mark.parametrize("seed", range(4 * len(WAYS)))
def test_code_that_mixes_tokens_or_reads_positions_gets_the_unpatched_gradients(seed, monkeypatch):
    draw, batch = random.Random(seed), labelled()
    model = model_for(draw.choice(["llama", "qwen3", "mistral"]))
    # The model is edited after it has been approved once.
    assert tokens_saved_without_changing_the_gradients(model, batch)
    rope_patch.revert()
    paths = [path for path, _ in model.named_modules() if path.endswith(PLACES)]
    WAYS[seed % len(WAYS)](model, draw.choice(paths), draw.choice(DISTORTIONS), monkeypatch)
    assert not tokens_saved_without_changing_the_gradients(model, batch)
    assert said_of("dropped_padding").startswith("off, because")


def test_an_edit_in_the_middle_of_a_run_is_seen(monkeypatch):
    model, batch = model_for("llama"), labelled()
    rope_patch.apply()
    assert tokens_run(lambda: model(**batch))[1] < batch["input_ids"].numel()
    as_class_patch(model, "model.layers.0.mlp", DISTORTIONS[0], monkeypatch)
    assert tokens_run(lambda: model(**batch))[1] == batch["input_ids"].numel()
    assert "It was off for some batches, because the module model.layers.0.mlp" in said_of("shared_prefixes")
    monkeypatch.undo()
    assert tokens_run(lambda: model(**batch))[1] < batch["input_ids"].numel()


@pytest.mark.parametrize("name", ["unsloth_helpers", "kernels", "kernels.mine", "fla", "torch_utils", "UnslothTools"])
def test_a_users_file_that_is_named_like_a_library(name):
    scope = {"__name__": name, "nn": nn}
    exec(inspect.getsource(Wrapper), scope)
    model = model_for("llama")
    model.model.layers[0].mlp = scope["Wrapper"](model.model.layers[0].mlp, DISTORTIONS[0])
    model.model.layers[0].mlp.distort = types.FunctionType(DISTORTIONS[0].__code__, scope)
    assert not tokens_saved_without_changing_the_gradients(model, labelled())


def test_an_embedding_that_scales_its_gradient_by_frequency():
    model = model_for("llama")
    model.get_input_embeddings().scale_grad_by_freq = True
    assert not tokens_saved_without_changing_the_gradients(model, labelled())


def test_layers_that_attend_both_ways():
    model, batch = model_for("llama"), labelled()
    for layer in model.model.layers:
        layer.self_attn.is_causal = False
    batch = {name: value[:, :8] for name, value in without_padding(batch).items()}
    assert not tokens_saved_without_changing_the_gradients(model, batch)


def without_padding(batch):
    return {name: value[:2] for name, value in batch.items() if name != "attention_mask"}


def test_a_forward_on_the_instance_beneath_a_known_wrapper():
    from accelerate.utils import convert_outputs_to_fp32

    model = model_for("llama")
    inner = model.forward

    def forward(**batch):
        output = inner(**batch, output_hidden_states=True)
        output.loss = output.loss + output.hidden_states[-1][:, -1].square().mean()
        return output

    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", enabled=False)(forward))
    assert not tokens_saved_without_changing_the_gradients(model, labelled())


def harmless_subclass(model):
    model.__class__ = type("Mine", (type(model),), {"describe": lambda self: "mine"})


def offloaded(model):
    import accelerate

    accelerate.hooks.attach_align_device_hook(model, execution_device=model.device)


def wrapped_for_checkpointing(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])


@pytest.mark.stacks
@pytest.mark.parametrize(
    "change",
    [harmless_subclass, offloaded, wrapped_for_checkpointing, lambda model: model.enable_input_require_grads()],
)
def test_known_changes_keep_their_savings(change):
    change(model := model_for("qwen3"))
    assert tokens_saved_without_changing_the_gradients(model, labelled())


def test_hub_kernels_keep_their_savings():
    """The real `kernelize`, with a local layer in place of a downloaded GPU kernel."""
    kernels = pytest.importorskip("kernels", exc_type=ImportError)

    class Norm(nn.Module):
        def forward(self, hidden_states):
            return nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)

    class Repository:
        def load(self):
            return Norm

    with kernels.use_kernel_mapping({"RMSNorm": {"xpu": Repository()}}, inherit_mapping=False):
        model = kernels.kernelize(model_for("llama"), mode=kernels.Mode.TRAINING, device="xpu")
    assert model.model.norm.forward.__func__ is Norm.forward
    assert tokens_saved_without_changing_the_gradients(model, labelled())


@pytest.mark.parametrize("owner", [transformers.PreTrainedModel, nn.Module])
@pytest.mark.parametrize("order", ["before", "after"])
def test_another_librarys_wrapper_on_the_call_still_runs(owner, order, monkeypatch):
    model, calls = model_for("llama"), []
    if order == "after":
        rope_patch.apply()
    original = owner.__call__
    monkeypatch.setattr(
        owner, "__call__", lambda self, *args, **kwargs: calls.append(self) or original(self, *args, **kwargs)
    )
    rope_patch.apply()
    model(**labelled())
    assert calls.count(model) == calls.count(model.model) == 1


class Gate(nn.Module):
    def __init__(self, inner, kernel_size):
        super().__init__()
        self.inner, self.mix = inner, nn.Conv1d(64, 64, kernel_size, padding=kernel_size - 1)

    def forward(self, states):
        return self.inner(states + self.mix(states.mT)[..., : states.shape[1]].mT)


@pytest.fixture
def gated(monkeypatch):
    monkeypatch.setattr(support, "declared", copy.copy(support.declared))

    def build(kernel_size):
        model = model_for("llama")
        model.model.layers[0].mlp = Gate(model.model.layers[0].mlp, kernel_size).to(model.device)
        return model

    return build


def test_a_declared_class_saves_tokens_and_check_confirms_it(gated):
    model = gated(kernel_size=1)
    assert not tokens_saved_without_changing_the_gradients(model, labelled())
    assert "model.layers.0.mlp is a Gate" in said_of("shared_prefixes")
    assert "rope_patch.register_module(Gate)" in said_of("shared_prefixes")
    assert rope_patch.register_module(Gate) is Gate
    assert tokens_saved_without_changing_the_gradients(model, labelled())
    result = rope_patch.check(model, labelled())
    assert result.ok and "register_module(Gate) is confirmed" in str(result)


def test_check_finds_a_wrong_declaration_in_a_batch_with_nothing_to_save(gated):
    model, batch = gated(kernel_size=3), {"input_ids": torch.arange(40).view(2, 20)}
    batch = {"input_ids": batch["input_ids"].to(model.device)}
    rope_patch.apply()
    assert rope_patch.check(model, batch).ok
    rope_patch.register_module(Gate)
    result = rope_patch.check(model, batch)
    assert not result.ok and result.stock_ok and "register_module(Gate) is not confirmed" in str(result)
    assert "was not tested" in str(rope_patch.check(model, {"input_ids": batch["input_ids"][:1]}))


def test_check_sees_through_an_adapter_that_starts_at_zero(gated):
    model = gated(kernel_size=3)
    weight = nn.init.zeros_(model.model.layers[0].mlp.mix.weight)
    rope_patch.apply()
    rope_patch.register_module(Gate)
    assert "register_module(Gate) is not confirmed" in str(rope_patch.check(model, labelled()))
    assert not weight.any()


def test_a_declaration_does_not_cover_a_batch_norm(gated):
    model = gated(kernel_size=1)
    model.model.layers[0].mlp.mix = nn.BatchNorm1d(64).to(model.device)
    rope_patch.register_module(Gate)
    assert not tokens_saved_without_changing_the_gradients(model.train(), labelled())


def test_a_declaration_does_not_cover_a_later_patch(gated, monkeypatch):
    model = gated(kernel_size=1)
    rope_patch.register_module(Gate)
    as_class_patch(model, "model.layers.0.mlp", DISTORTIONS[0], monkeypatch)
    assert not tokens_saved_without_changing_the_gradients(model, labelled())


@pytest.mark.parametrize("wrong", [nn.Linear(1, 1), "Gate", int])
def test_only_a_module_class_can_be_declared(wrong):
    with pytest.raises(rope_patch.RopePatchError, match=r"subclass of torch\.nn\.Module"):
        rope_patch.register_module(wrong)
