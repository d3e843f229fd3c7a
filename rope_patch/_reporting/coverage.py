"""Works out which fixes apply to a model and which do not, for the report and the coverage notice."""

import weakref
from typing import Any

import torch

from rope_patch._forward.text_model import packs_by_masks
from rope_patch._models import Family, adapters, all_families, backbones, third_party
from rope_patch._patching import origin, parameter_names
from rope_patch._patching.engine import engine
from rope_patch._reporting import notices
from rope_patch._reporting.report import Coverage

_NOT_HANDLED = "left to the model"
# The reported model and its last known coverage, because the model may be freed before the report is printed.
_reported: list[tuple["weakref.ref[torch.nn.Module]", Coverage]] = []


def report_on(model: torch.nn.Module) -> None:
    _reported[:] = [(weakref.ref(model), of(model))]


def reported() -> Coverage | None:
    if _reported and (model := _reported[0][0]()) is not None:
        report_on(model)
    return _reported[0][1] if _reported else None


def forget() -> None:
    _reported.clear()


def of(model: torch.nn.Module) -> Coverage:
    """Describe what the currently active patches do for this model."""
    outermost: Any = next(filter(backbones.is_model, model.modules()), None)
    texts = [text for text in backbones.inside(model) if backbones.is_causal(text, outermost)]
    families = [family for text in texts if (family := _family_of(text)) is not None]
    name, gaps = type(model if outermost is None else outermost).__name__, []
    if not texts:
        return Coverage(
            name, (), _NOT_HANDLED, ("it contains no causal language model from transformers, so nothing is patched",)
        )
    if not is_wanted(texts[0]):
        return Coverage(name, (), _NOT_HANDLED, ("its family is not named in families=",))
    part, adapter = adapters.find(model)
    builds_masks = adapter is not None and adapter.bidirectional is not None
    covered = [] if (packing := _packing(texts[0], builds_masks)) == _NOT_HANDLED else ["packed samples"]
    modules = backbones.around_the_layers(model)
    mrope_families = [_family_of(module) for module in modules if hasattr(type(module), "get_rope_index")]
    if any(family and _is_active("multimodal_positions", family) for family in mrope_families):
        covered.append("the positions and placeholders of images and videos")
    elif mrope_families and "multimodal_positions" not in engine.settings.skip:
        gaps.append("the positions of its images and videos are transformers' own, and are not checked")
    elif adapter is not None and adapters.is_patched(type(part)):
        covered.append("the placeholders and token types of images")
        gaps += _gaps_of(part, adapter)
    elif not mrope_families and _takes_media(outermost):
        gaps.append("its images and audio are left to transformers, so they are not packed, shared or checked")
    if any(family.rotary and _is_active("config_frequencies", family) for family in families):
        covered.append("rotary frequencies and long context")
    rotaries = ("Rotary" in type(module).__name__ for text in texts for module in text.modules())
    if not any(family.rotary for family in families) and any(rotaries):
        kernels = "" if families else ", and it gets no kernels"
        gaps.append(f"its rotary frequencies are not kept in fp32 or checked against its config{kernels}")
    return Coverage(name, tuple(family.name for family in families), packing, tuple(gaps), tuple(covered))


def is_wanted(text_model: Any) -> bool:
    """Whether the `families=` setting includes this model."""
    chosen = engine.settings.families
    return chosen is None or getattr(_family_of(text_model), "name", _architecture_name(text_model)) in chosen


def say_what_is_missing(model: Any) -> None:
    """Warn once if some fixes do not apply to this model. The first model seen becomes the report's subject."""
    texts = [text for text in backbones.inside(model) if backbones.is_causal(text, model)]
    if texts and not (_reported and _reported[0][0]()):
        report_on(model)
    if texts and is_wanted(texts[0]) and (found := of(model)).not_covered:
        notices.say_once(
            f"coverage {type(texts[0]).__name__}",
            f"{found.name} is not fully covered: {'; '.join(found.not_covered)}. Packed samples are {found.packing}. "
            "If its code has the same structure as a built-in family's, rope_patch.register_family can add the missing "
            "patches. rope_patch.check(model, batch) shows whether your batches get correct log-probs.",
        )


def say_if_compiled_without_packing(model_class: Any) -> None:
    """Warn that packed samples are not separated. This runs at trace time, and adds nothing to the compiled graph."""
    module, chosen = origin(model_class.forward), engine.settings.families
    unprotected = ("packing", module) not in engine.active and "packing" not in engine.settings.skip
    wraps_another = model_class.can_generate() or getattr(model_class.config_class, "sub_configs", None)
    if unprotected and chosen is None and not wraps_another:
        notices.say_once(
            f"compiled {module}",
            f"under torch.compile, packed samples are not kept apart in {model_class.__name__}. If you pack, call "
            "rope_patch.apply(model) before you compile. If this notice remains, compile each layer separately.",
            while_tracing=True,
        )


say_if_compiled_without_packing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def has_our_positions(module: Any) -> bool:
    """Whether rope_patch computes this module's M-RoPE position ids."""
    return hasattr(getattr(type(module), "get_rope_index", None), "_rope_patch_site")


def _is_active(patch: str, family: Family) -> bool:
    return (patch, family.module) in engine.active


def _takes_media(model: Any) -> bool:
    towers = {"vision_config", "audio_config", "vq_config"} & getattr(model.config, "sub_configs", {}).keys()
    return bool(towers) or hasattr(model.base_model, "get_image_features")


def _gaps_of(multimodal: Any, adapter: adapters.MediaAdapter) -> list[str]:
    gaps = []
    if others := sorted(
        {"pixel_values_videos", "input_features"}.intersection(parameter_names(type(multimodal).forward))
    ):
        gaps.append(f"TRL's trainers may not pass on its {' and '.join(others)}, and training then stops with an error")
    if adapter.bidirectional == "prefix":
        gaps.append("its processor needs an image in every sample, so text-only rows stop training with an error")
    return gaps


def _packing(text_model: Any, builds_masks: bool) -> str:
    if packs_by_masks(text_model) and not builds_masks:
        return "kept apart in their row"
    if ("packing", "transformers.modeling_utils") not in engine.active:
        return _NOT_HANDLED
    if third_party.handles_packing(text_model, {}):
        return "left to the library that runs its attention"
    return "each run in a row of their own"


def _family_of(text_model: Any) -> Family | None:
    modules = {origin(vars(base)["forward"]) for base in type(text_model).__mro__ if "forward" in vars(base)}
    modules.update(base.__module__ for base in type(text_model).__mro__)
    return next((family for family in all_families() if family.module in modules), None)


def _architecture_name(text_model: Any) -> str:
    return backbones.own_class(text_model).__module__.rpartition(".modeling_")[2]
