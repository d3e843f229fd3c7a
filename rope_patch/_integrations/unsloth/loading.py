"""Keeps the checkpoint's or the caller's RoPE scaling, which FastLanguageModel's loader would replace."""

import math
from collections.abc import Mapping
from typing import Any

from rope_patch._reporting import notices
from rope_patch._rotary.length import yarn_advice
from rope_patch._rotary.scaling import Scaling
from rope_patch._rotary.settings import read_scaling, write_scaling


def correct_scaling(config: Any, requested: Mapping[str, Any] | None = None, *, keep_stretch: bool = True) -> None:
    """Correct the config of a model that Unsloth has loaded.

    If `max_seq_length` exceeds ``max_position_embeddings``, Unsloth replaces the model's own scaling by a linear one,
    called the stretch here. Releases before 2026.10 also ignore their own ``rope_scaling`` argument.
    """
    loaded = read_scaling(config)
    if not (requested or loaded.kind == "linear") or (native := _checkpoint_scaling(config)) is None:
        return
    if requested:
        wanted = native.replaced_by(requested)
        if (wanted.kind, wanted.factor) != (loaded.kind, loaded.factor):
            _write(config, wanted, loaded.limit)
            notices.repaired("unsloth_scaling_argument", f"Unsloth ignored rope_scaling={wanted}, so it was applied.")
    elif loaded.limit > native.limit and math.isclose(loaded.factor, loaded.limit / native.limit):
        if not keep_stretch:
            write_scaling(config, native)
        else:
            _correct_stretch(config, native, loaded)


def _correct_stretch(config: Any, native: Scaling, stretch: Scaling) -> None:
    length = stretch.limit
    if native.kind == "default":
        # No scaling was lost, and the stretch is documented behaviour. Write it again, as some releases drop theta.
        _write(config, native.replaced_by({"rope_type": "linear", "factor": stretch.factor}), length)
        message = f"Unsloth stretches this model's {native.limit:,} positions linearly. {yarn_advice(native, length)}"
        notices.say_once("max_seq_length", message)
        return
    _write(config, native, length)
    message = f"Unsloth replaced the model's rotary scaling, {native}, by a linear one. rope_patch restored it."
    if length > native.covered_length:
        message += f" It covers {native.covered_length:,} of the {length:,} tokens. {yarn_advice(native, length)}"
    notices.repaired("unsloth_native_scaling", message)


def _write(config: Any, scaling: Scaling, length: int) -> None:
    # Unsloth's `generate` stops at max_position_embeddings, so keep it raised, unless dynamic NTK depends on it.
    write_scaling(config, scaling if scaling.kind == "dynamic" else Scaling(scaling.parameters, length))


def _checkpoint_scaling(config: Any) -> Scaling | None:
    revision = getattr(config, "_commit_hash", None) or "main"
    try:
        return read_scaling(type(config).from_pretrained(config.name_or_path, revision=revision, local_files_only=True))
    except (OSError, ValueError):  # built in memory, or its folder has gone
        return None
