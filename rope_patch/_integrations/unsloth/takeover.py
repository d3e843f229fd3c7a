"""Adapts the transformers patches when Unsloth loads a model.

For a few families, FastLanguageModel installs its own forwards, with other signatures, so the patches are turned off.
For all others, Unsloth generates a module from the source and swaps its classes in, so they are installed on those.
"""

import contextlib
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from rope_patch._generation import vision_inputs
from rope_patch._integrations.unsloth import trainer
from rope_patch._models import Family, third_party
from rope_patch._models.rope_index_rules import rules_of
from rope_patch._patching import Ledger, NotNeeded, Patch, require
from rope_patch._patching.engine import engine
from rope_patch._patching.ledger import Function, Site
from rope_patch._patching.patch import COPIES


def install_loader(loader: ModuleType, ledger: Ledger) -> None:
    for name in ("FastLlamaModel", "FastModel"):
        ledger.wrap(require(loader, name), "from_pretrained", _on_unpatched_classes)


def install_import_fixes(fixes: ModuleType, ledger: Ledger) -> None:
    """Suspend the patches while Unsloth probes for this bug. Its own fix covers more configs, and survives `revert`."""
    if not hasattr(fixes, name := "fix_transformers_rope_scaling_drops_theta"):
        raise NotNeeded("this Unsloth does not probe how configs keep rope_theta")
    ledger.wrap(fixes, name, engine.suspended())


def install_packing(unsloth: ModuleType, ledger: Ledger) -> None:
    def packs(model: Any, arguments: Any) -> bool:
        return arguments.get("packed_seq_lengths") is not None or has_taken_over(type(model))

    third_party.leave_packing_to(packs, ledger)


def _on_unpatched_classes(from_pretrained: Function) -> Function:
    def load(*args: Any, **kwargs: Any) -> Any:
        with engine.families_paused():
            return from_pretrained(*args, **kwargs)

    return load


def has_taken_over(layer_class: Any) -> bool:
    """Whether FastLanguageModel has replaced this class's `forward` with its own."""
    return getattr(getattr(layer_class, "forward", None), "__module__", "").startswith("unsloth.models")


def adapt(patches: Iterable[Patch], families: Collection[Family]) -> list[Patch]:
    """Return the patches, adapted to Unsloth's classes. They behave as before when Unsloth is not in use."""
    by_module = {family.module: family for family in families}

    def adapted(patch: Patch) -> Patch:
        if patch.module == trainer.TRL_MODULE:
            return replace(patch, superseded=trainer.replaces_trls)
        if (family := by_module.get(patch.module)) is None:
            return patch
        return replace(patch, install=partial(_install, patch, family), superseded=partial(_runs_fast_layers, family))

    return list(map(adapted, patches))


def _runs_fast_layers(family: Family, modeling: ModuleType) -> str | None:
    if family.source == "sweep" and "unsloth" in sys.modules:
        return "Unsloth has patches of its own for this architecture"
    decoder = getattr(modeling, family.class_name(family.text_model), None)
    return "Unsloth runs its own layers" if has_taken_over(decoder) else None


def _install(patch: Patch, family: Family, modeling: ModuleType, ledger: Ledger) -> None:
    if patch.install is None:
        return
    generated = sys.modules.get(name := f"unsloth_compiled_module_{family.name}")
    attention = family.class_name(family.attention or family.text_model)
    if generated is None or getattr(generated, attention, None) is not require(modeling, attention):
        patch.install(modeling, ledger)
        return
    COPIES[name] = modeling.__name__
    with _forwards_linked(generated):
        patch.install(modeling, _Mirroring(ledger, modeling, generated))
    if patch.name == "multimodal_positions":
        _patch_the_class_looked_up_earlier(family, modeling, ledger)
    ledger.note("put back on the classes that Unsloth generated")


class _Mirroring(Ledger):
    """A view of a ledger that also patches the generated module, where the generated layers look functions up."""

    def __init__(self, ledger: Ledger, modeling: ModuleType, generated: ModuleType) -> None:
        vars(self).update(vars(ledger))
        self._modeling, self._generated = modeling, generated

    def _set(self, site: Site, value: Any) -> Site:
        if site.owner is self._modeling and site.name in vars(self._generated):
            self.replace(self._generated, site.name, value)
        return super()._set(site, value)


@contextlib.contextmanager
def _forwards_linked(generated: ModuleType) -> Iterator[None]:
    """Link each generated `forward` to its body, so that installers can inspect it as they do transformers' own."""
    links = Ledger()
    # A generated forward only calls `<Class>_forward`, which has the body.
    for name, body in vars(generated).items():
        if name.endswith("_forward") and (owner := getattr(generated, name.removesuffix("_forward"), None)):
            forward = inspect.unwrap(owner.forward) if hasattr(owner, "forward") else None
            if inspect.isfunction(forward) and name in forward.__code__.co_names:
                links.replace(forward, "__wrapped__", body)
    try:
        yield
    finally:
        links.undo()


def _patch_the_class_looked_up_earlier(family: Family, modeling: ModuleType, ledger: Ledger) -> None:
    """If anything asked for the outer class before Unsloth swapped it, transformers goes on loading the old one."""
    name = family.class_name(family.generation_model)
    earlier = vars(sys.modules[family.module.rpartition(".")[0]]).get(name)
    if earlier not in (None, getattr(modeling, name)) and family.multimodal_model and family.media:
        vision_inputs.install(
            earlier, rules_of(getattr(modeling, family.class_name(family.multimodal_model)), family.media), ledger
        )
