"""Normalises hand-typed rotary settings to what transformers expects. Valid settings are returned unchanged."""

import contextlib
import math
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

from rope_patch._errors import RopePatchError
from rope_patch._reporting import notices

_LENGTHS = ("max_position_embeddings", "original_max_position_embeddings")
_POSITIVE = (*_LENGTHS, "rope_theta", "factor", "short_factor", "long_factor", "low_freq_factor", "high_freq_factor")
_NUMBERS = (
    *_POSITIVE, "partial_rotary_factor", "mrope_section", "attention_factor", "attn_factor", "beta_fast", "beta_slow",
    "mscale", "mscale_all_dim",
)  # fmt: skip
_LISTS = ("mrope_section", "short_factor", "long_factor")
_FLAGS = ("mrope_interleaved", "truncate")
_TYPES = ("rope_type", "type")
# "mrope" is Qwen2-VL's name for a layout, not for a scaling.
UNSCALED = (None, "default", "mrope")


def kind_of(settings: Mapping[str, Any] | None) -> str | None:
    """Return the scaling's type, from ``rope_type`` or from the older key ``type``."""
    return settings.get("rope_type") or settings.get("type") if settings else None


def rope_type_for(kind: str | None) -> str | None:
    return "default" if kind in UNSCALED else kind


def by_layer_type(settings: Any) -> bool:
    """Whether the settings are nested, with one dict for each layer type."""
    return isinstance(settings, Mapping) and any(isinstance(value, Mapping) for value in settings.values())


def with_known_keys(settings: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Return a copy in which the known keys are in lower case and have no surrounding spaces."""
    found = dict(settings)
    for typed, value in settings.items():
        if (key := str(typed).strip().lower()) != typed and key in known:
            if found.get(key) not in (None, value):
                raise RopePatchError(f"The config has both {typed!r}: {value!r} and {key!r}: {found[key]!r}. Keep one.")
            found[key] = found.pop(typed)
            _say_read_as("key", typed, key)
    return found


def value_of(key: str, typed: Any) -> Any:
    """Validate one setting's value, and convert a quoted number or flag."""
    value = typed
    if key in _LISTS and isinstance(typed, list | tuple):
        value = type(typed)(_number(key, item) for item in typed)
    elif key in _LISTS and typed is not None:
        raise _refusal(key, "a list of numbers", typed)
    elif key in _NUMBERS and typed is not None:
        value = _number(key, typed)
    elif key in _FLAGS and isinstance(typed, str):
        if (value := {"true": True, "false": False}.get(typed.strip().lower())) is None:
            raise _refusal(key, "true or false", typed)
    elif key in _TYPES and typed is not None:
        if not isinstance(typed, str):
            raise _refusal(key, "a name such as 'yarn'", typed)
        # Other names may have been registered by the user, in any case.
        if (name := typed.strip().lower()) in ("", *UNSCALED, "linear", "dynamic", "yarn", "longrope", "llama3"):
            value = name or None
    if value != typed:
        _say_read_as(key, typed, value)
    return value


def normalise(name: str, typed: Any, complete: bool = True) -> dict[str, Any] | None:
    """Normalise a ``rope_scaling`` or ``rope_parameters`` dict. If it is not `complete`, its type may be set later."""
    if not typed:
        return None
    if not isinstance(typed, Mapping):
        raise _refusal(name, "a dict such as {'rope_type': 'yarn', 'factor': 4.0}", typed)
    if by_layer_type(typed):
        return {
            key: normalise(name, layer, complete) if layer and isinstance(layer, Mapping) else layer
            for key, layer in typed.items()
        }
    settings = with_known_keys(typed, (*_NUMBERS, *_FLAGS, *_TYPES))
    settings = {key: value_of(key, value) for key, value in settings.items()}
    settings = {key: value for key, value in settings.items() if value or key not in (*_TYPES, *_LENGTHS)}
    kind, older, factor = kind_of(settings), settings.get("type"), settings.get("factor") or 1
    if kind is None and factor != 1 and complete:
        raise RopePatchError(
            f"The config's {name} has 'factor': {factor!r} but no 'rope_type', so it is not clear how to scale. Add "
            "one, such as 'yarn' or 'linear'."
        )
    if kind is None:
        settings["rope_type"] = "default"
    elif older and older in UNSCALED and kind not in UNSCALED:
        settings["type"] = kind
        say(f"the config's scaling has 'type': {older!r} beside 'rope_type': {kind!r}, which is used.")
    elif older not in (*UNSCALED, kind, "su"):  # Phi-3's "su" is longrope
        say(
            f"the config's scaling has 'type': {older!r} beside 'rope_type': {kind!r}. Transformers 5 goes by "
            "'rope_type', and transformers 4 mostly by 'type'. Keep only the one that is meant."
        )
    elif kind in UNSCALED and factor != 1:
        say(f"the config's scaling has 'factor': {factor!r}, which does nothing under the type {kind!r}.")
    if kind == "yarn" and settings.get("attn_factor") not in (None, 1) and not settings.get("attention_factor"):
        meant = settings["attn_factor"] * (1 + 0.1 * math.log(max(factor, 1)))
        say(
            f"the config's scaling has 'attn_factor': {settings['attn_factor']!r}, which transformers ignores, and so "
            f"does rope_patch. To have it multiply YaRN's own attention factor, add 'attention_factor': {meant:.4f}."
        )
    return settings


def say(message: str) -> None:
    notices.say_once(message, message)


def _number(key: str, typed: Any) -> Any:
    value = typed
    if isinstance(typed, str):
        with contextlib.suppress(ValueError):
            value = float(typed)
    if key in (*_LENGTHS, "mrope_section") and isinstance(value, float) and value.is_integer():
        value = int(value)
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not abs(value) < 1e300 or (key in _POSITIVE and value <= 0):
        raise _refusal(key, "a positive number" if key in _POSITIVE else "a finite number", typed)
    return value


def _say_read_as(key: str, typed: Any, value: Any) -> None:
    say(f"the config's {key} {typed!r:.80} is read as {value!r:.80}. Correct it, since other tools may not accept it.")


def _refusal(key: str, wanted: str, typed: Any) -> RopePatchError:
    return RopePatchError(f"The config's rotary setting {key!r} must be {wanted}, not {typed!r:.80}.")
