"""Makes the M-RoPE families' processors accept text-only rows, take a trainer's videos, and explain their errors."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch

from rope_patch._batch.media import IMAGE, MODALITIES
from rope_patch._errors import RopePatchError
from rope_patch._models import FAMILIES, Family
from rope_patch._patching import Function, Ledger, Patch, argument_binder, parameter_names, require
from rope_patch._reporting import notices


class Clip(NamedTuple):
    """A video whose frames have been decoded and chosen."""

    frames: Any
    metadata: dict[str, Any]


_videos: ContextVar[tuple[Any, Sequence[Clip]]] = ContextVar("videos", default=(None, ()))


def patches(families: Collection[Family]) -> Iterator[Patch]:
    users = {family.name: family.media.processor for family in families if family.media}
    for class_name, home in dict.fromkeys(users.values()):
        served = frozenset(name for name, processor in users.items() if processor == (class_name, home))
        module = f"transformers.models.{home}.processing_{home}"
        yield Patch("vision_processor", module, partial(_install, class_name), label=class_name, serves=served)


def is_patched(processor: Any) -> bool:
    return any(hasattr(vars(base).get("__call__"), "_rope_patch_site") for base in type(processor).__mro__)


def is_of_mrope_family(processor: Any) -> bool:
    names = {base.__name__ for base in type(processor).__mro__}
    return any(family.media.processor[0] in names for family in FAMILIES.values() if family.media)


@contextlib.contextmanager
def with_videos(processor: Any, rows: Sequence[Sequence[Clip]]) -> Iterator[None]:
    """TRL passes no videos to the processor. Inside this context, its calls are given these rows' videos."""
    token = _videos.set((processor, [clip for row in rows for clip in row]))
    try:
        yield
    finally:
        _videos.reset(token)


def _install(class_name: str, module: ModuleType, ledger: Ledger) -> None:
    processor_class = require(module, class_name)
    ledger.wrap(processor_class, "__call__", _accept_rows_without_images)
    ledger.wrap(processor_class, "__call__", _match_placeholders)
    # Without this check of upstream's, a truncated image reaches the model, which explains it there.
    if hasattr(processor_class, "_check_special_mm_tokens"):
        ledger.wrap(processor_class, "_check_special_mm_tokens", _explain_truncation)


def _accept_rows_without_images(original: Function) -> Function:
    bind = argument_binder(original, "images", "text")

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = bind(args, kwargs)
        rows = inputs.get("images")
        if not isinstance(rows, list | tuple) or not any(map(_has_no_image, rows)):
            return original(self, *args, **kwargs)
        images = [row for row in rows if not _has_no_image(row)]
        if not images or any(row is None for row in rows):
            notices.repaired("text_only_rows", "the processor was given rows with no image. They are plain text.")
        output = original(self, **{**inputs, "images": images or None})
        if not images and isinstance(output.get("input_ids"), torch.Tensor):
            # Whoever passes images expects these keys, and slices them by row.
            own = self.image_processor
            output[IMAGE.pixels] = torch.empty(0, 3 * own.temporal_patch_size * own.patch_size**2)
            output[IMAGE.grids] = torch.empty(0, 3, dtype=torch.long)
        return output

    return call


def _match_placeholders(original: Function) -> Function:
    bind = argument_binder(original, "text", "videos")

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner, clips = _videos.get()
        if owner is self and clips:
            kwargs = bind(args, kwargs)
            args, kwargs = (), {**kwargs, **_videos_for(kwargs.get("text") or "", self.video_token, clips)}
        try:
            return original(self, *args, **kwargs)
        except StopIteration as error:
            # A data loader would mistake StopIteration for the end of the epoch.
            raise RopePatchError(
                "The text has more image or video placeholders than the processor was given images or videos. Give "
                "each placeholder one, and a text-only row no placeholder."
            ) from error

    return call


def _videos_for(text: str | Sequence[str], token: str, clips: Sequence[Clip]) -> dict[str, Any]:
    if not (placeholders := "".join(text).count(token)):
        return {}
    if placeholders % len(clips):
        raise RopePatchError(
            f"The batch has {len(clips)} videos, but its text has {placeholders} of {token}. Take any that were typed "
            "out of the messages, and use a chat template that writes one for each video."
        )
    # DPO has each prompt twice.
    frames, metadata = zip(*[*clips] * (placeholders // len(clips)), strict=True)
    return {"videos": list(frames), "video_metadata": list(metadata), "do_sample_frames": False}


def _has_no_image(row: Any) -> bool:
    return row is None or (isinstance(row, list | tuple) and all(image is None for image in row))


def _explain_truncation(original: Function) -> Function:
    parameter_names(original, "text", "text_inputs")

    def check(self: Any, text: list[str], text_inputs: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(self, text, text_inputs, *args, **kwargs)
        except ValueError as error:
            for row, (sample, ids) in enumerate(zip(text, text_inputs["input_ids"], strict=False)):
                for name in (modality.name for modality in MODALITIES):
                    kept = int((torch.as_tensor(ids) == getattr(self, f"{name}_token_id")).sum())
                    if kept < (needed := sample.count(getattr(self, f"{name}_token"))):
                        raise RopePatchError(
                            f"Truncation to {len(ids)} tokens cuts into the {name}s of row {row}: {kept} of their "
                            f"{needed} placeholders are left. Raise max_length (SFTConfig, the processor) or "
                            f"max_prompt_length (GRPOConfig) or set it to None, or use smaller {name}s."
                        ) from error
            raise

    return check
