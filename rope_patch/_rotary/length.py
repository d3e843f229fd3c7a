"""Warns if `max_seq_length` exceeds the context length of a config, or sets YaRN if the user asks for it."""

import copy
import weakref
from typing import Any

import torch

from rope_patch._errors import RopePatchError
from rope_patch._models import all_families
from rope_patch._patching.engine import engine
from rope_patch._reporting import notices
from rope_patch._rotary.scaling import Scaling
from rope_patch._rotary.settings import read_scaling, text_config, write_scaling

# The text models that have been given YaRN.
extended_models: "weakref.WeakSet[Any]" = weakref.WeakSet()


def cover_max_seq_length(model: torch.nn.Module, *, yarn: bool) -> None:
    if (length := engine.settings.max_seq_length) is None:
        return
    decoders = text_models(model)
    if yarn and not decoders:
        raise RopePatchError(f"scaling= needs a model of a known family, and {type(model).__name__} holds none.")
    for decoder in decoders:
        if yarn:
            set_yarn(decoder, length)
        warn_if_uncovered(decoder.config)


def text_models(model: torch.nn.Module) -> list[Any]:
    """The decoders of known families inside a model, whatever wraps them."""
    names = {family.class_name(family.text_model) for family in all_families()}
    return [module for module in model.modules() if names.intersection(cls.__name__ for cls in type(module).__mro__)]


def warn_if_uncovered(config: Any) -> None:
    if (length := engine.settings.max_seq_length) is None or "length_warning" in engine.settings.skip:
        return
    if length > text_config(config).max_position_embeddings and length > (now := read_scaling(config)).covered_length:
        advice = yarn_advice(now, length)
        if any(read_scaling(model.config).covered_length >= length for model in extended_models):
            advice = "YaRN was set on another model only. If this one is its reference or teacher, give it the same."
        notices.say_once(
            "max_seq_length",
            f"max_seq_length is {length:,}, but the model's config covers {now.covered_length:,} tokens, and quality "
            f"falls off past that. Nothing was changed. {advice}",
        )


def yarn_advice(scaling: Scaling, length: int) -> str:
    if (yarn := scaling.yarn_for(length)) is None:
        return f"Its scaling, {scaling}, cannot be turned into YaRN on a loaded model: load it with a larger factor."
    return (
        f'YaRN with {yarn} would cover it; rope_patch.apply(model, max_seq_length={length}, scaling="yarn") sets that.'
    )


def set_yarn(text_model: Any, length: int) -> None:
    now = read_scaling(text_model.config)
    if length <= now.covered_length:
        if now.kind != "yarn":
            notices.say_once("yarn", f"the config covers {now.covered_length:,} tokens already, so YaRN was not set.")
        return
    if (yarn := now.yarn_for(length)) is None:
        raise RopePatchError(f"The model covers {now.covered_length:,} tokens. {yarn_advice(now, length)}")
    if not hasattr(text_model, "rotary_emb") or not _can_be_saved(text_model.config, yarn):
        raise RopePatchError(
            f"This transformers cannot give {type(text_model).__name__} YaRN once it is built, or could not load it "
            "again afterwards. Use a checkpoint that was made for long context."
        )
    write_scaling(text_model.config, yarn)
    extended_models.add(text_model)
    for module in text_model.modules():
        # Unsloth's embedding has no config of its own, and reads the text model's.
        config = vars(module).get("config") if type(module) is type(text_model.rotary_emb) else None
        if config is text_model.config or (config is not None and module is text_model.rotary_emb):
            rebuild(module, text_model.config)
        elif config is not None:  # Gemma 3's sliding-window embedding on transformers 4, which covers any length
            config.max_position_embeddings = length


def _can_be_saved(config: Any, scaling: Scaling) -> bool:
    """Whether the scaling survives saving and loading. Phi-3's config reads "yarn" as an old name for longrope."""
    write_scaling(probe := copy.deepcopy(config), scaling)
    try:
        return read_scaling(type(probe).from_dict(probe.to_dict())).kind == scaling.kind
    except Exception:  # each release's validation raises errors of its own
        return False


def rebuild(rotary: Any, config: Any) -> None:
    """Give a rotary embedding the state of a new one. The module itself stays, with its hooks and its device."""
    with torch.inference_mode(False), torch.device("cpu"):
        fresh = type(rotary)(config).to(next(rotary.buffers()).device)
    vars(rotary).update(
        {name: value for name, value in vars(fresh).items() if not name.startswith("_")} | {"training": rotary.training}
    )
    rotary._buffers.update(fresh._buffers)
