"""A later `apply` gives what its arguments say, whatever came before it."""

import importlib

import pytest

import rope_patch
from rope_patch._patching import Patch, Unsupported
from rope_patch._patching.engine import Engine, Settings, engine
from tests.forward.samples import alone, assert_same, model_for, pack, random_samples, together
from tests.patching.test_apply import import_every_target
from tests.support.models import entry


def test_what_needs_packing_comes_back_with_it():
    model, samples = model_for("qwen3_5", text_only=True), random_samples(5, 3)
    expected = alone(model, samples)
    rope_patch.apply()
    rope_patch.apply(skip=["packing"])
    assert "'packing', which is not active" in entry("linear_attention_packing", "qwen3_5").detail
    rope_patch.apply(skip=["length_warning"], strict=True)
    assert {entry(name, "qwen3_5").state for name in ("linear_attention_packing", "varlen_packing")} == {"active"}
    assert_same(together(model, pack(samples)), expected)


def test_explicit_arguments_undo_earlier_ones():
    rope_patch.apply(skip=["rope"], strict=True)
    rope_patch.apply()
    assert engine.settings == Settings(skip=frozenset({"rope"}), strict=True)
    rope_patch.apply(skip=[], strict=False)
    assert engine.settings == Settings()


def test_families_leaves_nothing_on_for_the_others():
    import_every_target()
    importlib.import_module("transformers.models.qwen3_vl.processing_qwen3_vl")
    rope_patch.apply()
    active = {
        (patch.name, patch.target) for patch in rope_patch.apply(families=["llama"]).entries if patch.state == "active"
    }
    assert not {name for name, _ in active} & {"multimodal_positions", "vision_processor", "trl_vision"}
    rope_patch.apply(families=["qwen3_5"])
    assert entry("vision_processor", "Qwen3VLProcessor").state == "active"


@pytest.mark.parametrize("fails", [False, True])
def test_the_engine_installs_what_is_required_first(fails):
    own, order = Engine(), []

    def patch(name, *requires):
        def install(module, ledger):
            if fails and name == "base":
                raise Unsupported("gone")
            order.append(name)

        return Patch(name, "os", install, requires=requires)

    own.apply(lambda: [patch("top", "middle"), patch("middle", "base"), patch("base")], Settings())
    assert order == ([] if fails else ["base", "middle", "top"])
