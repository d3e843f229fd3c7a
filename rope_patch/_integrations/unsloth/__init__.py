"""The table of patches to Unsloth, and the steps of `apply(model)` for its models."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch

from rope_patch._errors import RopePatchError
from rope_patch._integrations.trl import regrouping, savings
from rope_patch._integrations.unsloth import causal, fast_models, kernels, loading, positions, rows, tables, trainer
from rope_patch._integrations.unsloth.takeover import adapt, install_import_fixes, install_loader, install_packing
from rope_patch._models import Family, with_vision
from rope_patch._patching import Patch

__all__ = ["adapt", "correct_scaling", "patches", "prepare"]

# The families whose layers FastLanguageModel rewrites by hand. All others go through Unsloth's code generator.
_FAST = ("llama", "mistral", "qwen2", "qwen3")


def patches(families: Collection[Family]) -> Iterator[Patch]:
    yield Patch("unsloth_rotary_table", "unsloth.models.llama", fast_models.install_shared, serves=frozenset(_FAST))
    yield Patch("unsloth_loader", "unsloth.models.loader", install_loader)
    yield Patch("config_keys", "unsloth.import_fixes", install_import_fixes)
    yield Patch("trl_vision", "unsloth", trainer.install, serves=with_vision(families))
    yield Patch("packing", "unsloth", install_packing)
    yield Patch("trainer_switches", "unsloth", savings.install_for_unsloth)
    yield Patch("grouped_completions", "unsloth", regrouping.install_for_unsloth, requires=("trainer_switches",))
    for family in families:
        if family.name not in _FAST:
            continue
        installers: dict[str, Any] = {"unsloth_rotary_table": partial(fast_models.install_family, family)}
        if family.name != "mistral":  # its attention has always used position_ids
            installers["unsloth_positions"] = partial(positions.install, family)
        installers["unsloth_rows"] = partial(rows.install, family)
        if family.name in ("mistral", "qwen3"):
            installers["unsloth_causal_attention"] = partial(causal.install, family)
        if family.name == "qwen3":
            installers["unsloth_kernels"] = kernels.install
        for name, install in installers.items():
            yield Patch(name, f"unsloth.models.{family.name}", install, family.name, label=f"unsloth.{family.name}")


def correct_scaling(model: torch.nn.Module, *, yarn: bool) -> None:
    """Undo what Unsloth's loader did to a model's scaling. YaRN, if asked for, then starts from the checkpoint's."""
    for decoder in fast_models.decoders(model):
        if tables.manages(decoder.rotary_emb):
            if yarn or tables.plan_of(decoder.rotary_emb) is None:
                loading.correct_scaling(decoder.config, keep_stretch=not yarn)
        elif yarn:
            raise RopePatchError(
                "On an Unsloth model, scaling= needs the patch 'unsloth_rotary_table', which is not active. "
                "rope_patch.status().details() says why."
            )


def prepare(model: torch.nn.Module) -> None:
    for decoder in fast_models.decoders(model):
        if tables.manages(decoder.rotary_emb):
            fast_models.adopt_tables(decoder)
