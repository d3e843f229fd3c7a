"""Hooks into the model that joins a family's tower to its text model, and into its `generate`."""

from functools import partial
from types import ModuleType

from rope_patch._forward.vision import rope_index
from rope_patch._forward.vision.model import wrap_forward
from rope_patch._generation import rope_deltas, vision_inputs
from rope_patch._models import Family, code_origin, compatibility, releases
from rope_patch._models.rope_index_rules import rules_of
from rope_patch._patching import Ledger, parameter_names, require


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    assert family.multimodal_model and family.media
    model_class = releases.joining_class(family, module)
    outer_class = require(module, family.class_name(family.generation_model))
    parameter_names(
        require(model_class, "get_placeholder_mask"), "input_ids", "inputs_embeds", "image_features", "video_features"
    )
    rules = rules_of(model_class, family.media)
    if family.source != "built in":
        compatibility.check(family, module, model_class, rules)
    for owner in dict.fromkeys((model_class, outer_class)):
        # Our version never calls the one that it replaces, so another library's wrapper is left in place.
        if hasattr(owner, "get_rope_index") and code_origin.is_untouched(owner.get_rope_index):
            ledger.wrap(owner, "get_rope_index", partial(rope_index.build, rules))
    ledger.wrap(model_class, "forward", partial(wrap_forward, rules))
    vision_inputs.install(outer_class, rules, ledger)
    if (own_cache := getattr(module, family.class_name(releases.OWN_CACHE), None)) is not None:
        rope_deltas.follow_edits(own_cache, ledger)
