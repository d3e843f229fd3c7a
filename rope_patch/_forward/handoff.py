"""How a `Batch` gets from the model's entry to its layers, and how they show that they used it."""

from functools import cached_property

import torch
from torch import Tensor

from rope_patch._batch import regroup
from rope_patch._batch.arguments import Arguments, has_plain_mask
from rope_patch._batch.host import Array
from rope_patch._batch.media import Modality
from rope_patch._batch.record import Batch
from rope_patch._batch.segments import Segments
from rope_patch.ops._gather import Repeat, unpad
from rope_patch.ops._varlen import VarlenMetadata

# It travels in the call's own arguments, which checkpointing keeps for the backward pass. Mask builders are given no
# keywords, so there it stands in for the mask.
KEYWORD = "rope_patch_handoff"


class Flat:
    """Moves states between one row of tokens, and rows in which a token may stand any number of times."""

    def __init__(self, places: Tensor, sources: Tensor, device: torch.device) -> None:
        """From the host: which token each place of the rows holds, or -1; and for each token, a place that holds it."""
        self._shape, self._sources = places.shape, sources.to(device, non_blocking=True)
        self._repeat = Repeat(places.flatten(), len(sources), device)

    def to_rows(self, states: Tensor) -> Tensor:
        """``[1, tokens, ...]`` to ``[rows, length, ...]``. A place that holds none gets any token's states."""
        return self._repeat(states[0])[0].unflatten(0, self._shape)

    def from_rows(self, states: Tensor) -> Tensor:
        return unpad(states.flatten(0, 1), self._sources)[None]


class Handoff:
    """Not a dataclass, which FSDP would copy for each layer."""

    def __init__(self, batch: Batch, arguments: Arguments) -> None:
        self.batch = batch
        # The arguments that the batch describes.
        self.mask, self.position_ids = arguments.get("attention_mask"), arguments.get("position_ids")
        self._arguments = {"attention_mask": self.mask, "position_ids": self.position_ids}
        self.mask_is_plain = has_plain_mask(arguments)
        # Whether the text model's entry has chosen how attention is to run. A tower may get the record before that.
        self.routed = False
        # On the device, for the varlen kernel; for the right padding under it; and for flash attention.
        self.varlen: VarlenMetadata | None = None
        self.varlen_needs_window = False
        self.row_ends: VarlenMetadata | None = None
        self.flash: Segments | None = None
        # On the device, for linear attention: the first tokens of samples, and which sample of its row each is in.
        self.starts: Tensor | None = None
        self.sample: Tensor | None = None
        self.most_in_a_row = 1
        # Where linear attention is to pass over the padding: False there.
        self.attention_mask: Tensor | None = None
        # The grids that a tower may be given, each with its copy on the host.
        self.grids: list[tuple[Tensor | None, Array]] = []
        # For each image or video, the first that equals it; and the flat row, where each token is run once.
        self.same_as: dict[Modality, Array] = {}
        self.flat: Flat | None = None
        self.built_masks: list[object] = []
        # Whether those are the very masks that stock would have built.
        self.as_stock = False
        self.receipts: list[str] = []
        # Announced by the entry, once the receipts show that they were made.
        self.repairs: dict[str, str] = {}

    @property
    def needs_receipts(self) -> bool:
        return self.batch.packed or self.flat is not None

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """For linear attention. One tensor serves all layers, since its kernel remembers what it works out from it."""
        return self.batch.on_device(self.batch.stretches().cu_seqlens)

    @cached_property
    def lanes(self) -> tuple[Flat, Tensor, int] | None:
        """The samples in more and shorter rows; True where those hold no token; and the row that ends the batch."""
        if (rows := regroup.side_by_side(self.batch.stretches(), self.batch.rows)) is None:
            return None
        homes = regroup.places_in([rows], self.batch) - 1
        flat = Flat(rows.sources.masked_fill(~rows.attention_mask, -1), homes, self.batch.device)
        return flat, self.batch.on_device(~rows.attention_mask), int(homes[-1]) // rows.attention_mask.shape[1]

    def for_a_pass(self) -> "Handoff":
        """The same facts, with no route and no receipts."""
        fresh = Handoff(self.batch, self._arguments)
        fresh.same_as = self.same_as
        return fresh

    def describes(self, arguments: Arguments) -> bool:
        """False if a hook has put other tensors in their place on the way down."""
        return self.mask is arguments.get("attention_mask") and self.position_ids is arguments.get("position_ids")

    def sign(self, what: str) -> None:
        # Compiled code may not change what it was given.
        if not torch.compiler.is_compiling():
            self.receipts.append(what)

    def repairing(self, kind: str, message: str) -> None:
        if not torch.compiler.is_compiling() and self.batch.is_on_host:
            self.repairs[kind] = message

    def number_samples(self) -> Tensor:
        if self.sample is None:
            self.starts = self.batch.on_device(self.batch.first_tokens())
            # Padding goes with a neighbour.
            self.sample = (self.starts.cumsum(1) - 1).clamp(min=0)
            self.most_in_a_row = max(int(self.batch.first_tokens().sum(1).max()), 1) if self.batch.is_on_host else 1
        return self.sample
