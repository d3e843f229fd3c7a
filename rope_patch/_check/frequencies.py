"""Compares a model's rotary frequencies and length limit with what its config defines."""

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


def wrong_frequencies(model: Any, length: int) -> Iterator[Finding]:
    """Frequencies that differ from the config's. A sample has them alone too, so its scores show nothing."""
    depths = {module: path.count(".") for path, module in model.named_modules()}
    rotaries = _rotaries(model)
    for rotary in rotaries:
        # Some releases keep unused rotary embeddings in the layers, beside the model's own.
        if any(type(other) is type(rotary) and depths[other] < depths[rotary] for other in rotaries):
            continue
        try:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                fresh = type(rotary)(rotary.config)
        except Exception:  # Its constructor needs more than a config.
            continue
        for name, right in fresh.named_buffers():
            # Dynamic NTK and LongRoPE keep their initial frequencies under another name.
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
                cause = "They were rounded to 16 bits" if rounded else "The config or the frequencies were changed"
                text = f"The frequencies of {type(rotary).__name__} are not those of its config. {cause}."
                yield Finding(text, "rounded-inv-freq" if rounded else "")
    for decoder in fast_models.decoders(model):
        yield from _unsloth_table(decoder, length)


def lost_settings(model: Any) -> Iterator[Finding]:
    """Rotary settings in the config or in `config.json` that transformers has ignored. Call it unpatched."""
    config, text = model.config, text_config(model.config)
    if not config_keys._is_known(type(config)):
        return
    modern = has_rope_parameters(type(text))
    given, used = vars(text).get(merging.THETA), (vars(text).get(merging.PARAMETERS) or {}).get(merging.THETA)
    # A class that declares the older key fills it with a default.
    if modern and given and used and given != used and not hasattr(type(text), merging.THETA):
        message = f"The config was given rope_theta {given:g}, which is ignored: the model has {used:g}."
        yield Finding(message, "rope-arguments-lose-theta")
    rotary = next((rotary for rotary in _rotaries(model) if type(rotary.config) is type(text)), None)
    if rotary is None or not config.name_or_path:
        return
    try:
        revision = getattr(config, "_commit_hash", None) or "main"
        saved = config.get_config_dict(config.name_or_path, revision=revision, local_files_only=True)[0]
        read, meant = (
            text_config(type(config)(**copy.deepcopy(keys))) for keys in (saved, merging.loaded(saved, modern))
        )
        with torch.device("cpu"):
            held, as_read, as_meant = (
                [buffer.tolist() for buffer in type(rotary)(version).buffers()] for version in (text, read, meant)
            )
    except Exception:  # The checkpoint's folder is gone, or unpatched transformers cannot read the file at all.
        return
    # Settings that differ from both readings are the user's own.
    if held == as_read != as_meant:
        message = f"transformers has lost rotary settings of the checkpoint's config.json, {read_scaling(meant)}."
        yield Finding(message, "mixed-rope-config-keys hand-typed-rope-config")


def _unsloth_table(decoder: Any, length: int) -> Iterator[Finding]:
    scaling = read_scaling(decoder.config)
    native = loading._checkpoint_scaling(decoder.config) if scaling.kind == "linear" else None
    if native is not None and native.kind not in ("default", "linear") and scaling.limit > native.limit:
        text = f"Unsloth has replaced the checkpoint's rotary scaling, {native}, by a linear one."
        yield Finding(text, "unsloth-linear-replaces-yarn")
    inv_freq, factor = frequencies(decoder.config, scaling, scaling.regime(length))
    rows = torch.linspace(0, length - 1, 64).long()
    for table in (table for table in decoder.rotary_emb.multi_gpu_cos_cached if table is not None):
        if len(table) < length:
            text = f"Unsloth's rotary table ends at {len(table):,} positions, and the batch reaches {length:,}."
            yield Finding(text, "unsloth-short-rotary-table unsloth-positions-past-table")
        elif not torch.allclose(
            table[rows, : len(inv_freq)].float().cpu(), (rows[:, None] * inv_freq).cos() * factor, rtol=0, atol=0.03
        ):
            page = "unsloth-dynamic-ntk" if scaling.follows_length else "unsloth-dropped-scaling"
            yield Finding(f"Unsloth's rotary table does not have the frequencies of the config, {scaling}.", page)


def past_the_limit(model: Any, length: int) -> Iterator[Finding]:
    config = model.config.get_text_config()
    if (limit := getattr(config, "max_position_embeddings", None)) and 0 < limit < length:
        with contextlib.suppress(AttributeError, ValueError):  # The config has no readable rotary settings.
            limit = read_scaling(config).covered_length
        if limit < length:
            yield Finding(
                f"A sample reaches position {length:,}, past the {limit:,} that the model's config covers. Quality "
                "is likely to fall there, though that is no fault of the batching."
            )


@contextlib.contextmanager
def restoring_frequencies(model: Any) -> Iterator[None]:
    """Undo what unpatched dynamic NTK remembers of the calls in this context."""
    rotaries = filter(_follows_length, _rotaries(model))
    before = [(rotary, dict(vars(rotary)), dict(rotary._buffers)) for rotary in rotaries]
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
def fixed_at(model: Any, length: int) -> Iterator[None]:
    """Give a sample the frequencies of its own length, whatever longer call the unpatched model remembers."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    with restoring_frequencies(model):
        for rotary in _rotaries(model):
            for layer_type in (layer_type for layer_type, kind in _rope_types(rotary).items() if kind == "dynamic"):
                name, options = (
                    (f"{layer_type}_inv_freq", {"layer_type": layer_type}) if layer_type else ("inv_freq", {})
                )
                inv_freq = ROPE_INIT_FUNCTIONS["dynamic"](rotary.config, None, seq_len=length, **options)[0]
                rope_type = {**rotary.rope_type, layer_type: "default"} if layer_type else "default"
                vars(rotary).update({name: inv_freq.to(getattr(rotary, name).device), "rope_type": rope_type})
        yield


def _rotaries(model: Any) -> list[Any]:
    return [
        module
        for module in model.modules()
        if any(name.endswith("inv_freq") for name in module._buffers)
        if hasattr(module, "config") and type(module).__module__.startswith("transformers")
    ]


def _follows_length(rotary: Any) -> bool:
    return any(kind in ("dynamic", "longrope") for kind in _rope_types(rotary).values())


def _rope_types(rotary: Any) -> dict[str | None, Any]:
    """By layer type, or under None if all layers have the same."""
    rope_type = getattr(rotary, "rope_type", None)
    return rope_type if isinstance(rope_type, dict) else {None: rope_type}
