"""A model's rotary frequencies and length limit, against what its config defines."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from rope_patch._check.result import Finding
from rope_patch._integrations.unsloth import fast_models, loading
from rope_patch._models.releases import has_rope_parameters
from rope_patch._rotary import config_keys, merging
from rope_patch._rotary.settings import frequencies, read_scaling, text_config


def unlike_the_configs(model: Any, reach: int) -> Iterator[Finding]:
    """A sample alone would be just as wrong with these."""
    depths = {each: path.count(".") for path, each in model.named_modules()}
    rotaries = _rotaries(model)
    for rotary in rotaries:
        # Some releases keep unused ones in the layers, beside the model's own.
        if any(type(each) is type(rotary) and depths[each] < depths[rotary] for each in rotaries):
            continue
        try:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                fresh = type(rotary)(rotary.config)
        except Exception:  # it is built from more than a config
            continue
        for name, right in fresh.named_buffers():
            # Where they follow the length, the first ones are kept under another name.
            held = getattr(rotary, name, None)
            if _follows_length(rotary):
                held = getattr(rotary, name.replace("inv_freq", "original_inv_freq"), held)
            if not name.endswith("inv_freq") or "original" in name or held is None:
                continue
            if held.is_meta or not held.isfinite().all():
                yield Finding(f"The frequencies of {type(rotary).__name__} were never set.", "unset-inv-freq")
                continue
            held, right = held.float().cpu(), right.float()
            if held.shape != right.shape or not torch.allclose(held, right, rtol=1e-5, atol=0):
                rounded = held.shape == right.shape and torch.allclose(held, right, rtol=0.01, atol=1e-7)
                cause = "They were rounded to 16 bits" if rounded else "One was changed or left unset"
                text = f"The frequencies of {type(rotary).__name__} are not those of its config. {cause}."
                yield Finding(text, "rounded-inv-freq" if rounded else "")
    for decoder in fast_models.decoders(model):
        yield from _unsloth_table(decoder, reach)


def lost_settings(model: Any) -> Iterator[Finding]:
    """Those that were given and did not reach the frequencies. Call it with the patches aside."""
    config, text = model.config, text_config(model.config)
    if not config_keys._is_known(type(config)):
        return
    modern = has_rope_parameters(type(text))
    given, used = vars(text).get(merging.THETA), (vars(text).get(merging.PARAMETERS) or {}).get(merging.THETA)
    # A class that declares the older key fills it with a default.
    if modern and given and used and given != used and not hasattr(type(text), merging.THETA):
        message = f"The config was given rope_theta {given:g}, which is ignored: the model has {used:g}."
        yield Finding(message, "rope-arguments-lose-theta")
    rotary = next((each for each in _rotaries(model) if type(each.config) is type(text)), None)
    if rotary is None or not config.name_or_path:
        return
    try:
        revision = getattr(config, "_commit_hash", None) or "main"
        saved = config.get_config_dict(config.name_or_path, revision=revision, local_files_only=True)[0]
        read, meant = (
            text_config(type(config)(**copy.deepcopy(each))) for each in (saved, merging.loaded(saved, modern))
        )
        with torch.device("cpu"):
            held, as_read, as_meant = (
                [each.tolist() for each in type(rotary)(settings).buffers()] for settings in (text, read, meant)
            )
    except Exception:  # its folder has gone, or stock cannot read the file at all
        return
    # Settings that differ from both readings are the user's own.
    if held == as_read != as_meant:
        message = f"transformers has lost rotary settings of the checkpoint's config.json, {read_scaling(meant)}."
        yield Finding(message, "mixed-rope-config-keys hand-typed-rope-config")


def _unsloth_table(decoder: Any, reach: int) -> Iterator[Finding]:
    scaling = read_scaling(decoder.config)
    native = loading._checkpoint_scaling(decoder.config) if scaling.kind == "linear" else None
    if native is not None and native.kind not in ("default", "linear") and scaling.limit > native.limit:
        text = f"Unsloth has replaced the checkpoint's rotary scaling, {native}, by a linear one."
        yield Finding(text, "unsloth-linear-replaces-yarn")
    inv_freq, factor = frequencies(decoder.config, scaling, scaling.regime(reach))
    rows = torch.linspace(0, reach - 1, 64).long()
    for table in (each for each in decoder.rotary_emb.multi_gpu_cos_cached if each is not None):
        if len(table) < reach:
            text = f"Unsloth's rotary table ends at {len(table):,} positions, and the batch reaches {reach:,}."
            yield Finding(text, "unsloth-short-rotary-table")
        elif not torch.allclose(
            table[rows, : len(inv_freq)].float().cpu(), (rows[:, None] * inv_freq).cos() * factor, rtol=0, atol=0.03
        ):
            page = "unsloth-dynamic-ntk" if scaling.follows_length else "unsloth-dropped-scaling"
            yield Finding(f"Unsloth's rotary table does not have the frequencies of the config, {scaling}.", page)


def past_the_limit(model: Any, reach: int) -> Iterator[Finding]:
    config = model.config.get_text_config()
    if (limit := getattr(config, "max_position_embeddings", None)) and 0 < limit < reach:
        with contextlib.suppress(AttributeError, ValueError):  # it has no rotary settings that can be read
            limit = read_scaling(config).covered_length
        if limit < reach:
            yield Finding(
                f"A sample reaches position {reach:,}, past the {limit:,} that the model's config covers. Quality "
                "falls off there, alone as in the batch."
            )


@contextlib.contextmanager
def history_kept(model: Any) -> Iterator[None]:
    """Stock's dynamic NTK remembers its longest call."""
    before = [(each, dict(vars(each)), dict(each._buffers)) for each in _rotaries(model) if _follows_length(each)]
    try:
        yield
    finally:
        for rotary, attributes, buffers in before:
            now, then = {**rotary._buffers, **vars(rotary)}, {**buffers, **attributes}
            if any(value is not then.get(name) for name, value in now.items()):
                vars(rotary).clear()
                vars(rotary).update(attributes)
                rotary._buffers.update(buffers)


@contextlib.contextmanager
def fixed_at(model: Any, reach: int) -> Iterator[None]:
    """Give a sample the frequencies of its own length, whatever longer call the unpatched model remembers."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    with history_kept(model):
        for rotary in _rotaries(model):
            for layer_type in (layer_type for layer_type, kind in _rope_types(rotary).items() if kind == "dynamic"):
                name, options = (
                    (f"{layer_type}_inv_freq", {"layer_type": layer_type}) if layer_type else ("inv_freq", {})
                )
                inv_freq = ROPE_INIT_FUNCTIONS["dynamic"](rotary.config, None, seq_len=reach, **options)[0]
                rope_type = {**rotary.rope_type, layer_type: "default"} if layer_type else "default"
                vars(rotary).update({name: inv_freq.to(getattr(rotary, name).device), "rope_type": rope_type})
        yield


def _rotaries(model: Any) -> list[Any]:
    named = (each for each in model.modules() if any(name.endswith("inv_freq") for name in each._buffers))
    return [each for each in named if hasattr(each, "config") and type(each).__module__.startswith("transformers")]


def _follows_length(rotary: Any) -> bool:
    return any(kind in ("dynamic", "longrope") for kind in _rope_types(rotary).values())


def _rope_types(rotary: Any) -> dict[str | None, Any]:
    """By layer type, or under None if all layers have the same."""
    rope_type = getattr(rotary, "rope_type", None)
    return rope_type if isinstance(rope_type, dict) else {None: rope_type}
