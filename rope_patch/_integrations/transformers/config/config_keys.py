"""Configs that mix the keys of transformers 4 and 5. Either release then drops some settings without a word."""

from types import ModuleType
from typing import Any

from rope_patch import _notices
from rope_patch._integrations.transformers import releases
from rope_patch._integrations.transformers.config.settings import read_scaling, write_scaling
from rope_patch._patching import Ledger
from rope_patch._patching.engine import engine
from rope_patch._patching.ledger import Function
from rope_patch._registry import FAMILIES
from rope_patch._scaling import KEPT_KEYS


def install(configuration_utils: ModuleType, ledger: Ledger) -> None:
    base = releases.config_base(configuration_utils)
    if releases.has_rope_parameters(base):
        ledger.wrap(base, "__post_init__" if hasattr(base, "__post_init__") else "__init__", _keep_theta)
    else:
        ledger.wrap(base, "__init__", _read_rope_parameters)


def _is_known(config: Any) -> bool:
    return config.model_type.removesuffix("_text") in (
        FAMILIES if engine.settings.families is None else engine.settings.families
    )


def _keep_theta(init: Function) -> Function:
    """Transformers 5 lets ``rope_scaling``, which model cards say to add, replace all of ``rope_parameters``."""

    def initialise(self: Any, *args: Any, **kwargs: Any) -> Any:
        saved, added = getattr(self, "rope_parameters", None), kwargs.get("rope_scaling")
        if saved and added and _is_known(self):
            lost = {key: saved[key] for key in KEPT_KEYS if key in saved and key not in added and key not in kwargs}
            if lost:
                kwargs["rope_scaling"] = {**lost, **added}
                _notices.repaired("config_keys", f"the config's rope_scaling would have dropped {lost}. That is kept.")
        return init(self, *args, **kwargs)

    return initialise


def _read_rope_parameters(init: Function) -> Function:
    """Transformers 4 ignores ``rope_parameters``, which is all that transformers 5 saves."""

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if not (kwargs.get("rope_parameters") and _is_known(self) and hasattr(self, "rope_theta")):
            return
        scaling = read_scaling(self)
        if self.rope_theta != scaling.parameters["rope_theta"] or (
            scaling.kind != "default" and not getattr(self, "rope_scaling", None)
        ):
            write_scaling(self, scaling)
            _notices.repaired("config_keys", "this transformers would ignore the config's rope_parameters. They count.")

    return initialise
