"""Merges `rope_theta`, `rope_scaling` and `rope_parameters` into the keys that the installed release reads."""

from collections.abc import Mapping
from typing import Any

from rope_patch._errors import RopePatchError
from rope_patch._reporting import notices
from rope_patch._rotary.scaling import KEPT_KEYS
from rope_patch._rotary.spelling import (
    UNSCALED,
    by_layer_type,
    kind_of,
    normalise,
    rope_type_for,
    say,
    value_of,
    with_known_keys,
)

THETA, SCALING, PARAMETERS = KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
# The attributes under which a config nests its text model's config.
NESTED = ("text_config", "thinker_config")
# Where settings differ by layer type, a scaling goes to this type, which sees the whole context.
FULL = "full_attention"
# The other config keys that the frequencies depend on.
_RELATED_KEYS = ("max_position_embeddings", "original_max_position_embeddings", "partial_rotary_factor")

Settings = dict[str, Any]


def loaded(given: Mapping[str, Any], is_v5: bool) -> Settings:
    """Return the arguments for a config's constructor.

    Args:
        given: All or part of a config.json.
        is_v5: Whether this transformers version reads ``rope_parameters``.
    """
    found = with_known_keys(given, KEYS)
    for name in NESTED:
        if isinstance(found.get(name), dict):
            return _moved_to_text_config(found, name, is_v5)
    found.update({key: value_of(key, found[key]) for key in _RELATED_KEYS if isinstance(found.get(key), str)})
    theta, scaling, parameters = _read_keys(found)
    if by_layer_type(parameters) and not is_v5:
        say("transformers 4 ignores the config's rope_parameters, which differ by layer type. Use transformers 5.")
        parameters = None
    # Reconcile a top-level rope_theta with the one inside the dicts.
    if theta is not None and not by_layer_type(scaling or parameters):
        if scaling:  # with rope_scaling, transformers uses the top-level theta
            scaling.update({THETA: theta} if (parameters or THETA in scaling) and not scaling.get(THETA) else {})
        elif parameters and not parameters.get(THETA):
            parameters[THETA] = theta
        elif parameters and parameters[THETA] != theta:
            _say_inner_wins(f"rope_theta {theta!r}", parameters[THETA], PARAMETERS)
    # With both dicts, rope_scaling is the scaling, and rope_parameters contributes theta and the M-RoPE layout.
    if parameters and scaling:
        parameters = _with_new_scaling(parameters, scaling, is_v5)
        scaling = None
        del found[SCALING]  # some classes let even a None replace the parameters
    elif scaling:
        scaling = _with_rope_type(scaling, is_v5)
    # A config that was saved by transformers 5 must be converted for transformers 4.
    if not is_v5 and (parameters or THETA in (scaling or ())):
        converted = for_transformers_4(parameters or scaling or {})
        adds_scaling = kind_of(converted[SCALING]) not in (*UNSCALED, kind_of(found.get(SCALING)))
        if adds_scaling or converted.get(THETA, theta) != theta:
            message = (
                f"this transformers version ignores the config's {parameters or scaling}, so rope_patch applied it."
            )
            notices.repaired("config_keys", message)
        if found.get("model_type") in ("phi3", "phi4_multimodal") and "long_factor" in (converted[SCALING] or ()):
            converted |= _for_phi3_on_transformers_4(converted[SCALING], found)
        return {key: value for key, value in found.items() if key != PARAMETERS} | converted
    merged = {THETA: theta, SCALING: scaling, PARAMETERS: parameters or found.get(PARAMETERS) or None}
    return found | {key: value for key, value in merged.items() if key in found}


def assigned(attributes: Mapping[str, Any], key: str, value: Any, is_v5: bool) -> Settings:
    """Return the attributes to set so that an assignment to one of `KEYS` takes effect, and changes nothing else."""
    current = attributes.get(PARAMETERS if is_v5 else SCALING) or {}
    if key == THETA:
        changes = {THETA: value_of(THETA, value)}
        if by_layer_type(current):
            say(f"rope_theta={value!r} does nothing in this config. Set it for each layer type, in rope_parameters.")
        elif is_v5 and value is not None and current.get(THETA) != changes[THETA]:
            changes[PARAMETERS] = {**current, **changes}
            notices.repaired(
                "config_keys",
                "this transformers version ignores assignments to config.rope_theta, so rope_patch copied the value "
                "into rope_parameters.",
            )
        return changes
    new = normalise(key, value, complete=False)
    flattens = (
        by_layer_type(current)
        and not by_layer_type(new)
        and (not current.get(FULL) or (key == PARAMETERS and THETA in (new or ())))
    )
    # A dict that changes the nesting by layer type cannot be merged, so it is stored as given.
    if flattens or (by_layer_type(new) and not by_layer_type(current)):
        return {PARAMETERS if is_v5 else key: value}
    parameters = _with_new_scaling(current, new or {"rope_type": "default"}, is_v5)
    if not is_v5:
        changes = for_transformers_4(parameters) | ({PARAMETERS: None} if PARAMETERS in {*attributes, key} else {})
        # An assigned dict stays a dict, because the user may go on to fill it.
        return changes | ({SCALING: changes[SCALING] or {"rope_type": "default"}} if isinstance(value, Mapping) else {})
    # A rope_theta that was assigned earlier must not go stale.
    return {PARAMETERS: parameters} | (
        {THETA: parameters[THETA]} if THETA in attributes and THETA in parameters else {}
    )


def _say_inner_wins(outer: str, inner: Any, where: str) -> None:
    say(f"the config has {outer} at its top level, and {inner!r} in {where}, which is used. Keep only the right one.")


def _read_keys(found: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    return (
        value_of(THETA, found.get(THETA)),
        normalise(SCALING, found.get(SCALING)),
        normalise(PARAMETERS, found.get(PARAMETERS)),
    )


def _with_new_scaling(current: Mapping[str, Any], new: Settings, is_v5: bool) -> Settings:
    """Merge the `new` scaling with the current settings that do not belong to a scaling, such as theta."""
    if by_layer_type(current):
        if not (by_layer_type(new) or current.get(FULL)):
            raise RopePatchError(
                f"The config's rotary settings differ by layer type, and it is unclear which of {list(current)} is to "
                f"get the scaling {new}. Put it under that name in 'rope_parameters'."
            )
        layers = new if by_layer_type(new) else {**current, FULL: new}
        return {
            name: _with_new_scaling(current.get(name) or {}, layer, is_v5) if isinstance(layer, dict) else layer
            for name, layer in layers.items()
        }
    kept = {key: current[key] for key in KEPT_KEYS if current.get(key) is not None and key not in new}
    if kept:
        notices.say_once("config_keys", f"the config's new rotary scaling does not set {kept}, so those are kept.")
    return _with_rope_type(new, is_v5) | kept


def _with_rope_type(settings: Settings, is_v5: bool) -> Settings:
    """Add ``rope_type``, since not every family reads ``type``. On transformers 4, Phi-3 accepts no extra key."""
    if by_layer_type(settings) or ("long_factor" in settings and not is_v5):
        return settings
    return {**settings, "rope_type": rope_type_for(kind_of(settings))}


def for_transformers_4(parameters: Mapping[str, Any]) -> Settings:
    """Convert ``rope_parameters`` to the top-level keys and the ``rope_scaling`` dict that transformers 4 reads."""
    outer = {key: parameters[key] for key in (THETA, "partial_rotary_factor") if parameters.get(key) is not None}
    scaling = {key: value for key, value in parameters.items() if key not in (THETA, "partial_rotary_factor")}
    return {**outer, SCALING: None if scaling == {"rope_type": "default"} else scaling}


def _for_phi3_on_transformers_4(scaling: Settings, config: Settings) -> Settings:
    """Phi-3's config accepts exactly three keys in the scaling, and takes the factor from the two lengths."""
    limit, original = _RELATED_KEYS[:2]
    trained = config.get(original) or scaling[original]
    if scaling.get("attention_factor") or scaling.get("factor") not in (None, config[limit] / trained):
        raise RopePatchError("On transformers 4, Phi-3 cannot take this config's LongRoPE factor. Use transformers 5.")
    factors = {key: scaling[key] for key in ("short_factor", "long_factor")}
    return {SCALING: {"type": "longrope", **factors}, original: trained}


def _moved_to_text_config(outer: Settings, name: str, is_v5: bool) -> Settings:
    """Move top-level settings into the text config. Transformers ignores them, though some releases save a copy."""
    inner = loaded(outer[name], is_v5)
    if not any(outer.get(key) for key in KEYS):
        return outer | {name: inner}
    if any(isinstance(inner.get(key), dict) for key in NESTED):
        moved = {key: outer.pop(key) for key in KEYS if key in outer}
        return outer | {name: loaded(moved | inner, is_v5)}
    theta, scaling, parameters = _read_keys(outer)
    top, nested = scaling or parameters or {}, inner.get(SCALING) or inner.get(PARAMETERS) or {}
    nested = nested.get(FULL) or {} if by_layer_type(nested) else nested
    theta = top.get(THETA) or theta or (parameters or {}).get(THETA)
    inner_theta = nested.get(THETA) or inner.get(THETA)
    outer_type, inner_type = kind_of(top), kind_of(nested)
    moved = {THETA: theta} if theta and not inner_theta else {}
    if outer_type not in UNSCALED and inner_type in UNSCALED:
        moved[SCALING] = _with_new_scaling(inner.get(SCALING) or {}, top, is_v5)
    elif outer_type not in UNSCALED and (outer_type != inner_type or top.get("factor") != nested.get("factor")):
        _say_inner_wins(f"the rotary scaling {top}", nested, name)
    if theta and inner_theta and theta != inner_theta:
        _say_inner_wins(f"rope_theta {theta!r}", inner_theta, name)
    if moved:
        notices.repaired(
            "config_keys", f"transformers ignores {moved} at the top of the config, so it was moved to {name}."
        )
        outer, inner = {key: value for key, value in outer.items() if key not in KEYS}, loaded(inner | moved, is_v5)
    return outer | {name: inner}
