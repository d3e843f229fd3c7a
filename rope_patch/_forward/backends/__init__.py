"""Attention backends, which keep a batch's samples from attending to each other. Each module holds one."""

from typing import Any

import torch

from rope_patch._batch.arguments import Arguments, has_plain_mask
from rope_patch._batch.record import Batch
from rope_patch._forward.layout import TokenLayout
from rope_patch._models import releases
from rope_patch._patching import Function


class Usage:
    """Records that layers applied the sample boundaries, so that the forward wrapper can verify that all did."""

    def __init__(self, is_required: bool, can_report: bool) -> None:
        # Whether the result is wrong unless every layer uses the metadata.
        self.is_required = is_required
        self.events: list[str] = []
        # What unpatched transformers would have got wrong. It is announced once the events show that it was fixed.
        self.repairs: dict[str, str] = {}
        self._can_report = can_report

    def record(self, event: str) -> None:
        # Compiled code may not change its inputs.
        if not torch.compiler.is_compiling():
            self.events.append(event)

    def repairing(self, kind: str, message: str) -> None:
        """Note a repair, to be announced if every layer goes on to use the metadata."""
        if not torch.compiler.is_compiling() and self._can_report:
            self.repairs[kind] = message

    def repairing_packed_samples(self) -> None:
        self.repairing(
            "packed samples",
            "this batch packs several samples into a row, and transformers would have let them attend to each other. "
            "Each now sees only itself.",
        )


class AttentionBackend:
    """Builds the masks and runs the attention of one batch."""

    def __init__(self, batch: Batch, arguments: Arguments, layout: TokenLayout | None, usage: Usage) -> None:
        self.batch, self.layout, self.usage = batch, layout, usage
        self.mask_is_plain = has_plain_mask(arguments)
        self.has_position_ids = arguments.get("position_ids") is not None
        # A mask such as 1 1 2 2 0 marks samples. Transformers' builders need zeros and ones.
        mask: Any = arguments.get("attention_mask")
        self.attention_mask = (mask != 0).long() if batch.mask_marks_samples and self.mask_is_plain else mask
        # Whether the masks are exactly those that unpatched transformers would have built.
        self.masks_are_unpatched = False

    def create_mask(self, build: Function, options: dict[str, Any], sliding: bool) -> Any:
        """Call one of transformers' causal mask builders with these options."""
        return build(**self._padding_only(options))

    def attend(self, function: Function, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Call transformers' attention `function`. Query, key and value come first, in the batch's own rows."""
        raise NotImplementedError

    def _padding_only(self, options: dict[str, Any]) -> dict[str, Any]:
        """A mask builder's options for the batch's own rows, without the positions from which it guesses boundaries."""
        options = {**options, "attention_mask": self.attention_mask, "position_ids": None}
        if self.layout is not None:
            releases.resize_for_mask(options, self.batch.rows, self.batch.length)
        return options
