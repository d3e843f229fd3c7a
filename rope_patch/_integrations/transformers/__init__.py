"""The table of patches to transformers."""

from collections.abc import Collection, Iterator
from functools import partial

from rope_patch._forward import left_padding
from rope_patch._forward.context import DROPPED_PADDING, SHARED_PREFIXES
from rope_patch._forward.vision import lost_pixels
from rope_patch._generation import guards, recurrent_cache, rope_deltas
from rope_patch._integrations.transformers import architectures, generation, linear_attention, text_model, trainer
from rope_patch._integrations.transformers.rotary import functions, fusion
from rope_patch._integrations.transformers.vision import adapted, indices, model, processor, tower
from rope_patch._models import Family, trial, with_vision
from rope_patch._patching import Function, Patch
from rope_patch._rotary import config_keys, embedding, sample_lengths

_ALL_MODELS = "transformers.modeling_utils"

# Each row has a patch's name, the `Family` field that must be set for it, its installer, and the patches it requires.
_FOR_EACH_FAMILY: tuple[tuple[str, str, Function | None, tuple[str, ...]], ...] = (
    ("rope", "attention", functions.install_text, ()),
    ("qk_norm_rope", "qk_norm", fusion.install, ()),
    ("vision_rope", "vision_attention", functions.install_vision, ()),
    ("config_keys", "rotary", config_keys.install_check, ()),
    ("dynamic_ntk", "rotary", partial(embedding.install, embedding.DYNAMIC_NTK), ()),
    ("fp32_frequencies", "rotary", partial(embedding.install, embedding.FP32), ()),
    ("config_frequencies", "rotary", partial(embedding.install, embedding.CONFIG), ()),
    ("length_warning", "rotary", partial(embedding.install, embedding.LENGTH), ()),
    ("packing", "packs_by_masks", text_model.install, ()),
    ("varlen_packing", "attention", text_model.check_varlen, ("packing",)),
    ("varlen_padding", "attention", text_model.check_varlen, ("packing",)),
    (SHARED_PREFIXES, "rotary", None, ("packing",)),
    (DROPPED_PADDING, "rotary", None, ("packing",)),
    ("linear_attention_packing", "linear_attention", linear_attention.install, ("packing",)),
    ("linear_attention_padding", "linear_attention", linear_attention.install_padding, ()),
    ("vision_indices", "vision_attention", indices.install, ()),
    ("varlen_vision", "vision_attention", tower.install, ()),
    ("multimodal_positions", "media", model.install, ()),
)


def patches(families: Collection[Family]) -> Iterator[Patch]:
    for family in families:
        given: set[str] = set()
        for name, field, install, requires in _FOR_EACH_FAMILY:
            if getattr(family, field) and given.issuperset(requires):
                given.add(name)
                if install is not None and family.source == "user":
                    install = partial(trial.install_and_verify, name, install)
                yield Patch(
                    name,
                    family.module,
                    install and partial(install, family),
                    family.name,
                    requires=requires,
                    offered=family.source == "sweep",
                )
    yield Patch("other_architectures", _ALL_MODELS, architectures.install)
    yield Patch("packing", _ALL_MODELS, None, requires=("other_architectures",))
    yield Patch(adapted.NAME, _ALL_MODELS, adapted.install, requires=("other_architectures",))
    yield Patch(lost_pixels.NAME, _ALL_MODELS, None, requires=("other_architectures",))
    yield Patch("left_padding", _ALL_MODELS, None, requires=("other_architectures",))
    yield Patch("left_padding", "peft.peft_model", left_padding.install_for_peft)
    yield Patch("left_padding", "transformers.trainer", left_padding.install_for_trainers)
    yield Patch("dynamic_ntk", "transformers.trainer", sample_lengths.install_for_trainers)
    yield Patch("other_architectures", "peft.tuners.tuners_utils", architectures.install_for_peft)
    yield Patch("config_keys", "transformers.configuration_utils", config_keys.install)
    yield Patch("linear_attention_packing", "transformers.cache_utils", recurrent_cache.install)
    yield Patch("generation_guards", "transformers.generation.utils", guards.install)
    yield from generation.patches()
    yield Patch("trainer_logs", "transformers.trainer", trainer.install)
    yield Patch("multimodal_positions", "transformers.cache_utils", rope_deltas.install, serves=with_vision(families))
    yield from processor.patches(families)
