"""Altered or foreign upstream code is noticed and left alone, and undo leaves nothing behind."""

import importlib
import inspect
import linecache
import textwrap

import pytest
from transformers.integrations import flash_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import rope_patch
from rope_patch._models import FAMILIES
from tests.forward.samples import assert_same, model_for, pack, random_samples, together
from tests.support.stack import families


def entry(patch, family):
    return next(item for item in rope_patch.status().entries if (item.name, item.target) == (patch, family))


def rewrite(monkeypatch, family, class_name, old, new, namespace=None):
    """Give a class the forward that a later release might have."""
    module = importlib.import_module(FAMILIES[family].module)
    owner = getattr(module, class_name)
    source = textwrap.dedent(inspect.getsource(inspect.unwrap(owner.forward)))
    source = source[source.index("def forward") :]
    assert old in source
    source, name, defined = source.replace(old, new), f"<{class_name}>", {}
    monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(keepends=True), name))
    exec(compile(source, name, "exec"), vars(module) if namespace is None else {**vars(module), **namespace}, defined)
    monkeypatch.setattr(owner, "forward", defined["forward"])


@pytest.mark.parametrize(
    ("family", "class_name", "old", "new", "patch", "reason"),
    [
        ("llama", "LlamaModel", "position_ids", "places", "packing", "no longer takes position_ids"),
        ("llama", "LlamaModel", "create_causal_mask", "make_mask", "packing", "no longer uses create_causal_mask"),
        ("llama", "LlamaModel", "=attention_mask,", "=attention_mask.bool(),", "packing", "reads attention_mask"),
        ("llama", "LlamaModel", "**kwargs,\n", "\n", "packing", "no longer passes its keyword arguments"),
        ("qwen3", "Qwen3Model", "create_sliding_window_", "create_chunked_", "packing", "create_chunked_causal_mask"),
        ("llama", "LlamaAttention", "ALL_ATTENTION_FUNCTIONS", "TABLE", "varlen_packing", "no longer uses"),
        ("qwen3_5", "Qwen3_5GatedDeltaNet", "torch_chunk_", "new_", "linear_attention_packing", "no longer passes"),
        ("qwen3_vl", "Qwen3VLVisionAttention", "torch.split", "windows", "varlen_vision", "no longer uses split"),
    ],
)
def test_a_changed_forward_skips_its_patch(family, class_name, old, new, patch, reason, monkeypatch):
    rewrite(monkeypatch, family, class_name, old, new)
    rope_patch.apply(families=[family])
    assert entry(patch, family).state == "skipped"
    assert reason in entry(patch, family).detail


@pytest.mark.parametrize(("author", "state"), [("unsloth.models.llama", "replaced"), ("other.library", "skipped")])
def test_another_librarys_forward_is_not_wrapped(author, state, monkeypatch):
    model, batch = model_for("llama"), pack(random_samples(3, 4))
    rewrite(monkeypatch, "llama", "LlamaModel", "def", "def", {"__name__": author})
    expected = together(model, batch, use_cache=False)
    rope_patch.apply(families=["llama"])
    assert entry("packing", "llama").state == state
    assert_same(together(model, batch, use_cache=False), expected)


def test_a_mask_builder_put_back_by_others_gets_an_ordinary_mask(monkeypatch):
    model, batch = model_for("llama"), pack(random_samples(4), random_samples(2))
    module, expected = inspect.getmodule(model), together(model, batch)
    unpatched = module.create_causal_mask
    rope_patch.apply(strict=True)
    module.create_causal_mask = unpatched
    assert_same(together(model, batch), expected)
    assert entry("packing", "llama").state == "replaced"


def test_an_unknown_attention_function_gets_the_unpatched_arguments(monkeypatch):
    seen, sdpa = [], ALL_ATTENTION_FUNCTIONS["sdpa"]
    model = model_for("llama")
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "ring", lambda *a, **k: seen.append(k) or sdpa(*a, **k))
    model.config._attn_implementation = "ring"
    rope_patch.apply(strict=True)
    model(**pack(random_samples(3, 4)))
    assert "position_ids" in seen[0]
    assert not any(name.startswith("rope_patch") for name in seen[0])
    assert "ring" in entry("packing", "llama").detail


def test_a_sequence_parallel_flash_function_still_gets_the_positions(monkeypatch):
    model, batch, seen = model_for("llama", "flash", monkeypatch), pack(random_samples(3, 4)), []
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", lambda q, *a, **k: seen.append(k) or q)
    rope_patch.apply(strict=True)
    model(**batch)
    assert seen[0]["position_ids"] is batch["position_ids"]
    assert "left to other code" in entry("packing", "llama").detail


@pytest.mark.stacks
@pytest.mark.parametrize("family", families("qwen2_5_vl", "qwen3_5"))
def test_nothing_is_left_in_the_library_or_the_model(family, monkeypatch):
    model = model_for(family, "varlen", monkeypatch)

    def state():
        module = inspect.getmodule(model)
        attributes = [set(vars(module)) for module in (*model.modules(), model.config.get_text_config())]
        return attributes, set(ALL_ATTENTION_FUNCTIONS), id(module.ALL_ATTENTION_FUNCTIONS), module.create_causal_mask

    model(**pack(random_samples(3)))
    before = state()
    rope_patch.apply(strict=True)
    model(**pack(random_samples(3, 4)))
    rope_patch.revert()
    assert state() == before
