"""Makes rotary settings take effect however they reach a config: from its file, as arguments, or by assignment."""

import re
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from rope_patch._models import FAMILIES, PROVED, Family, releases
from rope_patch._patching import Function, Ledger, require
from rope_patch._patching.engine import engine
from rope_patch._rotary import merging, settings
from rope_patch._rotary.linked import link
from rope_patch._rotary.merging import KEYS, PARAMETERS, SCALING, THETA

# The ids of the configs whose base constructor is running. Its assignments are not edits by the user.
_being_built: set[int] = set()


def install(configuration_utils: ModuleType, ledger: Ledger) -> None:
    base = releases.config_base(configuration_utils)
    ledger.wrap(base, "__post_init__" if hasattr(base, "__post_init__") else "__init__", _on_construction)
    ledger.replace(base, "from_dict", classmethod(_on_loading(base.from_dict.__func__)))
    # A strict dataclass keeps the `__setattr__` that it inherited when it was defined.
    for config_class in dict.fromkeys(_with_subclasses(base)):
        if "__setattr__" in vars(config_class):
            ledger.wrap(config_class, "__setattr__", _on_assignment)


def install_check(family: Family, module: ModuleType, ledger: Ledger) -> None:
    """Refuse invalid settings only when a model is built, so that such a config can still be loaded and fixed."""

    def build(init: Function) -> Function:
        def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
            config = args[0] if args else kwargs.get("config")
            if _is_known(type(config)):
                key = _scaling_key(config)
                # The user may have edited the config's dict in place, which `__setattr__` does not see.
                if (stored := vars(config).get(key)) and (normalised := merging.normalise(key, stored)) != stored:
                    vars(config)[key] = normalised
            try:
                init(self, *args, **kwargs)
            except (KeyError, TypeError):
                if _is_known(type(config)):
                    # This raises a clearer error if the rotary settings are the cause.
                    settings.frequencies(config, settings.read_scaling(config))
                raise

        return initialise

    ledger.wrap(require(module, family.class_name(family.rotary)), "__init__", build)


def _with_subclasses(base: Any) -> Iterator[type]:
    yield base
    for subclass in base.__subclasses__():
        yield from _with_subclasses(subclass)


def _is_known(config_class: Any) -> bool:
    name = re.sub(r"(_thinker)?(_text)?$", "", getattr(config_class, "model_type", ""))
    chosen = (
        name in FAMILIES or name in PROVED if engine.settings.families is None else name in engine.settings.families
    )
    # Code loaded with trust_remote_code may interpret these keys differently.
    return chosen and not config_class.__module__.startswith("transformers_modules")


def _scaling_key(config: Any) -> str:
    return PARAMETERS if releases.has_rope_parameters(type(config)) else SCALING


def _on_loading(from_dict: Function) -> Function:
    def load(cls: Any, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if not _is_known(cls):
            return from_dict(cls, config_dict, **kwargs)
        edits = {key: kwargs.pop(key) for key in KEYS if key in kwargs}
        if isinstance(text := kwargs.get("text_config"), dict):
            edits.update({key: value for key, value in text.items() if key in KEYS})
            kwargs["text_config"] = {key: value for key, value in text.items() if key not in KEYS}
        result = from_dict(cls, merging.loaded(config_dict, releases.has_rope_parameters(cls)), **kwargs)
        for key, value in edits.items():
            # Unlike an assigned dict, an argument is complete, so a missing type is refused at once.
            setattr(
                result[0] if isinstance(result, tuple) else result,
                key,
                value if key == THETA else merging.normalise(key, value),
            )
        return result

    return load


def _on_construction(init: Function) -> Function:
    def initialise(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_known(type(self)):
            return init(self, *args, **kwargs)
        # The subclass has set some of the keys as attributes, and passes the others as arguments.
        given = {key: value for key, value in (vars(self) | kwargs).items() if key in KEYS}
        kwargs = {key: value for key, value in kwargs.items() if key not in KEYS}
        for key, value in merging.loaded(given, releases.has_rope_parameters(type(self))).items():
            (vars(self) if key in vars(self) else kwargs)[key] = value
        _being_built.add(id(self))
        try:
            return init(self, *args, **kwargs)
        finally:
            _being_built.discard(id(self))

    return initialise


def _on_assignment(set_attribute: Function) -> Function:
    def assign(self: Any, key: str, value: Any) -> None:
        if key == PARAMETERS and torch.compiler.is_compiling() and value is getattr(self, key, None):
            # LongRoPE reassigns the dict in its forward pass, and Dynamo cannot trace the validation of a linked one.
            return None
        if key not in KEYS or not _is_edit(self, key, value):
            return set_attribute(self, key, value)
        text = settings.text_config(self)
        changes = merging.assigned(vars(text), key, value, releases.has_rope_parameters(type(text)))
        if (scaling_key := _scaling_key(text)) in changes:
            # A new theta replaces the config's dict by a copy, and the user may still hold the original.
            changes[scaling_key] = link(changes[scaling_key], vars(text).get(scaling_key) if key == THETA else value)
        vars(text).update(changes)
        if text is self:  # let transformers run its own assignment logic too
            return set_attribute(self, key, changes.get(key, changes.get(PARAMETERS)))
        # A copy at the top of a nested config must not go stale.
        vars(self).update({name: new for name, new in changes.items() if name in vars(self) or name == THETA})

    return assign


def _is_edit(config: Any, key: str, value: Any) -> bool:
    """Whether an assignment is the user's change to the settings, as opposed to transformers' own bookkeeping."""
    if "_name_or_path" not in vars(config) or id(config) in _being_built or not _is_known(type(config)):
        return False
    text = settings.text_config(config)
    # A vision tower's config may have the same model_type as the model, but no rotary settings.
    if _scaling_key(text) not in vars(text) and THETA not in vars(text):
        return False
    if text.model_type == "olmo_hybrid" and (key, value) == (PARAMETERS, None):  # this is how it turns RoPE off
        return False
    # Transformers reassigns a dict after completing it, or starts an empty one. Others copy a text config's to the top.
    is_reassigned = isinstance(value, Mapping) and value is vars(text).get(_scaling_key(text))
    return not is_reassigned and (key, value) != (PARAMETERS, {})
