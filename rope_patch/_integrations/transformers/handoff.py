"""How a `Batch` gets from the model's entry to its layers, and how they show that they used it."""

import torch
from torch import Tensor

from rope_patch._batch.arguments import Arguments, has_plain_mask
from rope_patch._batch.record import Batch
from rope_patch._batch.segments import Segments
from rope_patch.ops._varlen import Work

# It travels in the call's own arguments, which checkpointing keeps for the backward pass. Mask builders are given no
# keywords, so there it stands in for the mask.
KEYWORD = "rope_patch_handoff"


class Handoff:
    """Not a dataclass, which FSDP would copy for each layer."""

    def __init__(self, batch: Batch, arguments: Arguments) -> None:
        self.batch = batch
        # The arguments that the batch describes.
        self.mask, self.position_ids = arguments.get("attention_mask"), arguments.get("position_ids")
        self.mask_is_plain = has_plain_mask(arguments)
        # Whether the text model's entry has chosen how attention is to run. A tower may get the record before that.
        self.routed = False
        # On the device, for the varlen kernel; for the right padding under it; and for flash attention.
        self.varlen: Work | None = None
        self.varlen_needs_window = False
        self.row_ends: Work | None = None
        self.flash: Segments | None = None
        # On the device, for linear attention: the first tokens of samples, and which sample of its row each is in.
        self.starts: Tensor | None = None
        self.sample: Tensor | None = None
        self.built_masks: list[object] = []
        # Whether those are the very masks that stock would have built.
        self.as_stock = False
        self.receipts: list[str] = []
        # Announced by the entry, once the receipts show that they were made.
        self.repairs: dict[str, str] = {}

    def describes(self, arguments: Arguments) -> bool:
        """False if a hook has put other tensors in their place on the way down."""
        return self.mask is arguments.get("attention_mask") and self.position_ids is arguments.get("position_ids")

    def sign(self, what: str) -> None:
        # Compiled code may not change what it was given.
        if not torch.compiler.is_compiling():
            self.receipts.append(what)

    def repairing(self, kind: str, message: str) -> None:
        if not torch.compiler.is_compiling() and self.batch.was_read:
            self.repairs[kind] = message

    def number_samples(self) -> Tensor:
        if self.sample is None:
            self.starts = self.batch.on_device(self.batch.first_tokens())
            # Padding goes with a neighbour.
            self.sample = (self.starts.cumsum(1) - 1).clamp(min=0)
        return self.sample
