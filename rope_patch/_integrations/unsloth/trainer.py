"""Patches Unsloth's GRPOTrainer, which is a rewritten copy of TRL's source and so inherits none of TRL's patches."""

import contextlib
import inspect
import itertools
import sys
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

from rope_patch._batch.media import IMAGE, VIDEO
from rope_patch._errors import RopePatchError
from rope_patch._forward import context
from rope_patch._integrations.transformers.vision import processor
from rope_patch._integrations.trl import grpo, rows
from rope_patch._integrations.trl.models import replaced_by_unsloth
from rope_patch._models import adapters
from rope_patch._patching import Ledger, NotNeeded
from rope_patch._patching.ledger import Function
from rope_patch._reporting import notices

TRL_MODULE = "trl.trainer.grpo_trainer"
_NO_VIDEOS = (
    "Unsloth's GRPOTrainer would score these samples without their videos. It takes videos from release 2026.10 on, "
    "and only inside the prompt's messages. Put them there, or train with TRL's own trainer, without importing unsloth."
)
replaces_trls = partial(replaced_by_unsloth, "GRPOTrainer")


def install(unsloth: ModuleType, ledger: Ledger) -> None:
    module = sys.modules.get(TRL_MODULE)
    if module is None or not replaces_trls(module):
        raise NotNeeded("Unsloth has not replaced TRL's GRPOTrainer")
    trainer = module.GRPOTrainer
    if "pixel_values" not in (source := inspect.getsource(trainer.compute_loss)):
        raise NotNeeded("this release's GRPOTrainer takes no images")
    # This changes nothing, but lets the engine notice when loading another model regenerates the trainer.
    ledger.replace(module, "GRPOTrainer", trainer)
    if "num_images" not in source:
        ledger.around(trainer, "_get_per_token_logps_and_entropies", _score_with_each_rows_images)
        ledger.around(trainer, "compute_loss", _loss_with_each_rows_images, "inputs")
    if not (takes_videos := VIDEO.grids in source):
        ledger.wrap(trainer, "__init__", partial(grpo.refuse_videos_at_once, lambda _: RopePatchError(_NO_VIDEOS)))
    ledger.wrap(trainer, "_generate_and_score_completions", partial(_generate_with_images, takes_videos))
    ledger.wrap(trainer, "_get_per_token_logps_and_entropies", grpo.score_completions_as_text)
    ledger.around(trainer, "compute_loss", _loss_on_completions_as_text, "inputs")
    ledger.note("put back on Unsloth's GRPOTrainer")


def _generate_with_images(takes_videos: bool, original: Function) -> Function:
    def generate_and_score(self: Any, inputs: list[dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
        if processor.is_patched(self.processing_class):
            normal = rows.normalise_prompts(inputs)
            prompts = [{"prompt": row["prompt"]} for row in normal if row["videos"]]
            if not all(takes_videos and "video" in rows.kinds_in(prompt) for prompt in prompts):
                raise RopePatchError(_NO_VIDEOS)
            inputs = grpo.rows_for_trl(self, inputs, normal)
        return original(self, inputs, *args, **kwargs)

    return generate_and_score


def _loss_on_completions_as_text(trainer: Any, arguments: Mapping[str, Any]) -> Any:
    """Unsloth's loss calls the model itself, not through the method that scores the other passes."""
    return context.updated(prompt_length=arguments["inputs"]["prompt_ids"].shape[1])


def _loss_with_each_rows_images(trainer: Any, arguments: Mapping[str, Any]) -> Any:
    return _assigning_images(trainer.accelerator.unwrap_model(trainer.model), arguments["inputs"])


def _score_with_each_rows_images(trainer: Any, arguments: Mapping[str, Any]) -> Any:
    return _assigning_images(trainer.accelerator.unwrap_model(arguments["model"]), arguments)


def _assigning_images(model: Any, batch: Mapping[str, Any]) -> Any:
    """Give each chunk of rows its own images. Unsloth runs the chunks in order, and assumes one image per row."""
    counts, grids = batch.get("num_images") or (), batch.get(IMAGE.grids)
    if grids is None or all(count == 1 for count in counts):
        return contextlib.nullcontext()
    starts, host_grids = [0, *itertools.accumulate(counts)], grids.cpu().numpy()

    def of_rows(chunk: range) -> dict[str, Any]:
        own = range(starts[chunk.start], starts[chunk.stop])
        if own != range(min(chunk.start, len(grids)), min(chunk.stop, len(grids))):
            message = "Unsloth's GRPO trainer assumes one image in every row. Each row now gets its own."
            notices.repaired("images_per_row", message)
        return adapters.DEFAULT.select(batch, IMAGE, own, host_grids)

    return grpo.assigning_media(model, of_rows)
