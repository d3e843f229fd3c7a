"""All that a model family gets from the patches to transformers."""

from collections.abc import Collection, Iterator
from functools import partial

from rope_patch._forward import entry as text_entry
from rope_patch._forward import fallback, linear_attention, once, routes
from rope_patch._forward.vision import model as vision_entry
from rope_patch._generation import guards, position_history, recurrent_cache
from rope_patch._integrations.transformers import architectures, logs
from rope_patch._integrations.transformers.rotary import functions, fusion
from rope_patch._integrations.transformers.vision import indices, processor, tower
from rope_patch._models import Family, trial, with_vision
from rope_patch._patching import Patch
from rope_patch._rotary import agreement, config_keys, dynamic, length, precision

_ALL_MODELS = "transformers.modeling_utils"

# Each patch's name, the fact that a family must have to get it, its installer, and the patches that it requires.
_FOR_EACH_FAMILY = (
    ("rope", "attention", functions.install_text, ()),
    ("qk_norm_rope", "qk_norm", fusion.install, ()),
    ("vision_rope", "vision_attention", functions.install_vision, ()),
    ("config_keys", "rotary", config_keys.install_check, ()),
    ("dynamic_ntk", "rotary", dynamic.install, ()),
    ("fp32_frequencies", "rotary", precision.install, ()),
    ("config_frequencies", "rotary", agreement.install, ()),
    ("length_warning", "rotary", length.install, ()),
    ("packing", "packs_by_masks", text_entry.install, ()),
    ("varlen_packing", "attention", routes.install_varlen, ("packing",)),
    ("varlen_padding", "attention", routes.install_varlen, ("packing",)),
    (once.SHARING, "rotary", once.install, ("packing",)),
    (once.DROPPING, "rotary", once.install, ("packing",)),
    ("linear_attention_packing", "linear_attention", linear_attention.install, ("packing",)),
    ("linear_attention_padding", "linear_attention", linear_attention.install_padding, ()),
    ("vision_indices", "vision_attention", indices.install, ()),
    ("varlen_vision", "vision_attention", tower.install, ()),
    ("multimodal_positions", "media", vision_entry.install, ()),
)


def patches(families: Collection[Family]) -> Iterator[Patch]:
    for family in families:
        given: set[str] = set()
        for name, fact, install, requires in _FOR_EACH_FAMILY:
            if getattr(family, fact) and given.issuperset(requires):
                given.add(name)
                install = partial(trial.on_trial, name, install) if family.source == "user" else install
                yield Patch(
                    name,
                    family.module,
                    partial(install, family),
                    family.name,
                    requires=requires,
                    offered=family.source == "sweep",
                )
    yield Patch("other_architectures", _ALL_MODELS, architectures.install)
    yield Patch("packing", _ALL_MODELS, fallback.install, requires=("other_architectures",))
    yield Patch("other_architectures", "peft.tuners.tuners_utils", architectures.install_for_peft)
    yield Patch("config_keys", "transformers.configuration_utils", config_keys.install)
    yield Patch("linear_attention_packing", "transformers.cache_utils", recurrent_cache.install)
    yield Patch("generation_guards", "transformers.generation.utils", guards.install)
    yield Patch("trainer_logs", "transformers.trainer", logs.install)
    yield Patch(
        "multimodal_positions", "transformers.cache_utils", position_history.install, serves=with_vision(families)
    )
    yield from processor.patches(families)
