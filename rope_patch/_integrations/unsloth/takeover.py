"""What becomes of the patches to transformers when Unsloth loads a model.

FastLanguageModel gives a few families forwards of its own, with other signatures: there the patches stand down. For
every other family, Unsloth generates a module from the source and swaps its classes in: there they are put back.
"""

import sys
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from rope_patch._patching import Ledger, Patch, require
from rope_patch._patching.engine import engine
from rope_patch._patching.ledger import Function
from rope_patch._registry import Family


def install_loader(loader: ModuleType, ledger: Ledger) -> None:
    for name in ("FastLlamaModel", "FastModel"):
        ledger.wrap(require(loader, name), "from_pretrained", _on_stock_classes)


def _on_stock_classes(from_pretrained: Function) -> Function:
    def load(*args: Any, **kwargs: Any) -> Any:
        with engine.families_paused():
            return from_pretrained(*args, **kwargs)

    return load


def has_taken_over(layer_class: Any) -> bool:
    return getattr(getattr(layer_class, "forward", None), "__module__", "").startswith("unsloth.models")


def give_way(patches: Iterable[Patch], families: Collection[Family]) -> list[Patch]:
    rules = {family.module: partial(_runs_fast_layers, family) for family in families}
    return [replace(patch, superseded=rules.get(patch.module, patch.superseded)) for patch in patches]


def _runs_fast_layers(family: Family, modeling: ModuleType) -> str | None:
    decoder = getattr(modeling, family.class_name(family.text_model), None)
    return "Unsloth runs its own layers" if has_taken_over(decoder) else None


def follow_generated_code(patches: Iterable[Patch], families: Collection[Family]) -> list[Patch]:
    """For patches to functions that the attention layers look up in their own module."""
    by_module = {family.module: family for family in families}
    return [replace(patch, install=partial(_install_where_used, patch, by_module[patch.module])) for patch in patches]


def _install_where_used(patch: Patch, family: Family, modeling: ModuleType, ledger: Ledger) -> None:
    generated = sys.modules.get(f"unsloth_compiled_module_{family.name}")
    attention = family.class_name(family.attention)
    if generated is None or getattr(generated, attention, None) is not require(modeling, attention):
        patch.install(modeling, ledger)
        return
    # It imports only the names that its own code uses.
    for name in vars(modeling).keys() - vars(generated).keys():
        if isinstance(value := vars(modeling)[name], type):
            ledger.replace(generated, name, value)
    ledger.note("put back in the layers that Unsloth generated")
    patch.install(generated, ledger)
