"""Keeps the checkpoint's or the caller's scaling where FastLanguageModel's loader would put its own."""

import math
from collections.abc import Mapping
from typing import Any

from rope_patch._reporting import notices
from rope_patch._rotary.length import yarn_advice
from rope_patch._rotary.scaling import Scaling
from rope_patch._rotary.settings import read_scaling, write_scaling


def correct_scaling(config: Any, requested: Mapping[str, Any] | None = None, *, keep_stretch: bool = True) -> None:
    """Correct the config of a model that Unsloth has loaded.

    Asked for more than ``max_position_embeddings``, Unsloth stretches positions linearly in place of whatever scaling
    the model was trained with. Releases before 2026.10 also ignore their own ``rope_scaling`` argument.
    """
    loaded = read_scaling(config)
    if not (requested or loaded.kind == "linear") or (native := _checkpoint_scaling(config)) is None:
        return
    if requested:
        wanted = native.replaced_by(requested)
        if (wanted.kind, wanted.factor) != (loaded.kind, loaded.factor):
            _write(config, wanted, loaded.limit)
            notices.repaired("unsloth_scaling_argument", f"Unsloth ignored rope_scaling={wanted}. It is on now.")
    elif loaded.limit > native.limit and math.isclose(loaded.factor, loaded.limit / native.limit):
        if not keep_stretch:
            write_scaling(config, native)
        else:
            _correct_stretch(config, native, loaded)


def _correct_stretch(config: Any, native: Scaling, stretch: Scaling) -> None:
    length = stretch.limit
    if native.kind == "default":
        # There was no scaling to lose, and the stretch is Unsloth's documented way. Some releases lose theta over it.
        _write(config, native.replaced_by({"rope_type": "linear", "factor": stretch.factor}), length)
        message = f"Unsloth stretches this model's {native.limit:,} positions linearly. {yarn_advice(native, length)}"
        notices.say_once("max_seq_length", message)
        return
    _write(config, native, length)
    message = f"Unsloth replaced the model's rotary scaling, {native}, by a linear one. The model's own is kept."
    if length > native.covered_length:
        message += f" It covers {native.covered_length:,} of the {length:,} tokens. {yarn_advice(native, length)}"
    notices.repaired("unsloth_native_scaling", message)


def _write(config: Any, scaling: Scaling, length: int) -> None:
    # Unsloth's `generate` refuses to pass the limit, so it stays raised, except where it defines the frequencies.
    write_scaling(config, scaling if scaling.kind == "dynamic" else Scaling(scaling.parameters, length))


def _checkpoint_scaling(config: Any) -> Scaling | None:
    revision = getattr(config, "_commit_hash", None) or "main"
    try:
        return read_scaling(type(config).from_pretrained(config.name_or_path, revision=revision, local_files_only=True))
    except (OSError, ValueError):  # built in memory, or its folder has gone
        return None
