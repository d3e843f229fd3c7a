"""The `Batch`: everything that the patches know about one model call, copied to the host in a single sync."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rope_patch._batch import samples
from rope_patch._batch.arguments import (
    IGNORED_LABEL,
    TYPES,
    Arguments,
    has_media,
    has_mrope_ids,
    has_plain_mask,
    tokens_of,
)
from rope_patch._batch.host import Array, is_traced, to_host
from rope_patch._batch.media import MODALITIES, Modality, Scheme
from rope_patch._batch.placement import Placed, Tokens, keys_to_read, place_media
from rope_patch._errors import RopePatchError
from rope_patch._forward import context
from rope_patch._forward.context import DROPPED_PADDING, SHARED_PREFIXES


@dataclass(frozen=True)
class Segments:
    """A batch's samples laid end to end, as variable-length attention kernels take them."""

    cu_seqlens: Tensor
    # No segment is longer than this.
    max_seqlen: int
    # Where each of their tokens lies in the flattened batch; None if they are the whole of it, in order.
    indices: Tensor | None = None

    @classmethod
    def of(cls, starts: Tensor, attention_mask: Tensor | None, max_seqlen: int | None = None) -> "Segments":
        starts, indices = starts.flatten(), None
        if attention_mask is not None:
            indices = attention_mask.flatten().nonzero()[:, 0]
            starts = starts[indices]
        cu_seqlens = functional.pad(starts, (0, 1), value=True).nonzero()[:, 0].int()
        return cls(cu_seqlens, max_seqlen or int(cu_seqlens.diff().max()), indices)

    @classmethod
    def of_row_ends(cls, attention_mask: Tensor) -> "Segments":
        """Segments of each row's last token and the padding after it, which attend to all of an unpacked row."""
        last = attention_mask & (attention_mask.flip(1).cumsum(1).flip(1) == 1)
        return cls.of(last, last.cumsum(1) > 0)

    def to(self, device: torch.device) -> "Segments":
        indices = None if self.indices is None else self.indices.to(device, non_blocking=True)
        return Segments(self.cu_seqlens.to(device, non_blocking=True), self.max_seqlen, indices)


@dataclass(frozen=True, eq=False)
class Batch:
    """Its tensors are ``[rows, length]`` and on the host.

    A decode step and a traced call are not synced, so `is_on_host` is False. Their tensors stay on the device, and
    they count as packed whenever they might be.
    """

    rows: int
    length: int
    device: torch.device
    is_on_host: bool
    # How many tokens the cache holds. Before the sync, a static cache's count is a tensor.
    past: Any
    # False at padding; None when there is none.
    attention_mask: Tensor | None
    # [rows, 1]: how many of the cached tokens are padding, where the mask says.
    past_padding: Tensor | None
    # The caller's text positions.
    positions: Tensor | None = None
    # True at the first token of each sample; None if nothing in the call could mark one.
    starts: Tensor | None = None
    packed: bool = False
    # [rows, 1]: the rows whose positions decrease, but not as packed samples do; None when there are none.
    unclear: Tensor | None = None
    # Where the first row of position_ids takes a step other than +1; None when it never does.
    jumps: Tensor | None = None
    # In a traced call, the sample boundaries that the collator passed.
    collated: Segments | None = None
    # Whether the mask gives each sample a number, as in 1 1 2 2 0.
    mask_marks_samples: bool = False
    # True at the tokens that predict a label. Set only if the call may drop its padding and its labels are known.
    scored: Tensor | None = None
    # The ids, if the call has images or may share its prefixes.
    tokens: Tokens | None = None
    # Whether prefixes may be compared by their ids, positions and images alone.
    comparable: bool = False
    # None unless the call was read with a scheme.
    grids: dict[Modality, Array] | None = None
    media: tuple[Placed, ...] = ()

    def on_device(self, tensor: Any) -> Any:
        return None if tensor is None else tensor.to(self.device, non_blocking=True)

    def first_tokens(self) -> Tensor:
        """True at the first token of each sample. Without `starts`, each row is one sample."""
        if self.starts is not None:
            return self.starts
        attention_mask = (
            torch.ones(self.rows, self.length, dtype=torch.bool, device="cpu")
            if self.attention_mask is None
            else self.attention_mask
        )
        return attention_mask & (attention_mask.cumsum(1) == 1)

    def sample_indices(self) -> tuple[Tensor, Tensor]:
        """Return `first_tokens` and each token's sample index in its row, on the device. Padding counts as well."""
        starts = self.on_device(self.first_tokens())
        return starts, (starts.cumsum(1) - 1).clamp(min=0)

    def counted_positions(self) -> Tensor:
        """Positions that restart with each sample."""
        starts = self.first_tokens()
        counts = (torch.ones_like(starts) if self.attention_mask is None else self.attention_mask).cumsum(1)
        return counts - (counts * starts).cummax(1).values

    def segments(self) -> Segments | None:
        return Segments.of(self.first_tokens(), self.attention_mask) if self.is_on_host else self.collated

    def segments_with_padding(self) -> Segments:
        """The flattened batch's samples, each with the padding after it. Left padding joins a row's first sample."""
        restarts = self.first_tokens() & (self.first_tokens().cumsum(1) > 1)
        restarts[:, 0] = True
        return Segments.of(restarts, None)

    def padding(self) -> tuple[bool, bool, bool]:
        """Whether any row has padding before, between and after its tokens."""
        if self.attention_mask is None:
            return False, False, False
        attention_mask = self.attention_mask.numpy()
        stops = (attention_mask[:, :-1] & ~attention_mask[:, 1:]).sum(1)
        return (
            bool((~attention_mask[:, 0] & attention_mask.any(1)).any()),
            bool((stops + attention_mask[:, -1] > 1).any()),
            bool(stops.any()),
        )


def shapes_fit(arguments: Arguments) -> bool:
    """Whether a 2-D mask and the position ids have a value for each token."""
    rows, length = tokens_of(arguments).shape[:2]
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if isinstance(mask, Tensor) and mask.ndim == 2 and (mask.shape[0] != rows or mask.shape[1] < length):
        return False
    if positions is None:
        return True
    return positions.ndim in (2, 3) and positions.shape[-1] == length and _broadcasts(positions, -2, rows)


def _broadcasts(tensor: Tensor, axis: int, rows: int) -> bool:
    # torch 2.11's compiler gets `in` wrong for a tuple of symbolic sizes.
    return tensor.shape[axis] == rows or tensor.shape[axis] == 1


def read(arguments: Arguments, past: Any = 0, scheme: Scheme | None = None, ids: Tensor | None = None) -> Batch:
    """Build the `Batch` of a call. Costs one host sync, and none for a decode step or under a tracer.

    Args:
        scheme: If given, the images, videos and audio are located and checked too.
        ids: The ids of the vision tokens, for a call that has only embeddings.
    """
    tokens = tokens_of(arguments)
    rows, length = tokens.shape[:2]
    position_ids: Any = arguments.get("position_ids")
    wanted: dict[str, Any] = {
        "past": past if isinstance(past, Tensor) else None,
        "mask": _padding_mask(arguments.get("attention_mask"), length, past),
        "positions": position_ids[0] if has_mrope_ids(arguments) and len(position_ids) != 3 else position_ids,
        **{side: _cu_seqlens(arguments, side) for side in ("cu_seq_lens_q", "cu_seq_lens_k") if length > 1},
    }
    is_on_host = scheme is not None or (length > 1 and not is_traced(tokens))
    if is_on_host:
        more = keys_to_read(scheme) if scheme else ()
        current = context.current()
        # Rows with M-RoPE ids or embeddings of the caller's own may differ where their ids do not.
        comparable = SHARED_PREFIXES in current.savings and tokens.ndim == 2 and not has_mrope_ids(arguments)
        wanted.update({key: arguments.get(key) for key in more})
        wanted["ids"] = (tokens if ids is None else ids) if more or comparable else None
        labels = current.labels if DROPPED_PADDING in current.savings else None
        wanted["labels"] = labels if getattr(labels, "shape", ()) == (rows, length) else None
        host = dict(zip(wanted, to_host(list(wanted.values())), strict=True))
        past = past if host["past"] is None else int(host["past"])
        wanted = {key: torch.from_numpy(host[key]) for key in host if key not in more and host[key] is not None}
    else:
        wanted = {key: value.to(tokens.device) for key, value in wanted.items() if value is not None}

    checked = scheme is not None and has_media(arguments)
    attention_mask, past_padding = _split_mask(wanted.get("mask"), rows, length, past, checked)
    attention_mask = None if attention_mask is None or (is_on_host and attention_mask.numpy().all()) else attention_mask
    facts: dict[str, Any] = {}
    numbers = _sample_indices_in(wanted["mask"], length) if is_on_host and "mask" in wanted else None
    if "positions" in wanted or "cu_seq_lens_q" in wanted or numbers is not None:
        facts = _boundaries(arguments, wanted, numbers, attention_mask, past, is_on_host)
    if "labels" in wanted:
        labelled = wanted["labels"][:, current.label_shift :] != IGNORED_LABEL
        facts["scored"] = functional.pad(labelled, (0, current.label_shift))
    if "ids" in wanted:
        host_tokens = Tokens(
            host["ids"],
            None if attention_mask is None else attention_mask.numpy(),
            host.get(TYPES),
            current.prompt_length,
        )
        facts.update(tokens=host_tokens, comparable=comparable)
    if scheme is not None:
        grids = {modality: host[modality.grids] for modality in MODALITIES if host[modality.grids] is not None}
        facts.update(grids=grids, media=place_media(arguments, host_tokens, host, scheme, past))
    return Batch(rows, length, tokens.device, is_on_host, past, attention_mask, past_padding, **facts)


def _padding_mask(mask: Any, length: int, past: Any) -> Tensor | None:
    mask = mask.get("full_attention") if isinstance(mask, dict) else mask
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 4):
        return None
    if mask.ndim == 2:
        return mask
    if mask.shape[2] != length or not isinstance(past, int) or mask.shape[3] < past + length:
        return None
    # Every token but padding attends to itself.
    own = mask[:, 0].diagonal(past, 1, 2)
    return own > torch.finfo(own.dtype).min if own.is_floating_point() else own != 0


def _split_mask(
    mask: Tensor | None, rows: int, length: int, past: Any, checked: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Return the attention mask of this call's tokens, and how many of each row's cached tokens are padding."""
    if mask is None:
        return None, None
    width = mask.shape[1]
    if width < length or not _broadcasts(mask, 0, rows) or (checked and width > length and not past):
        raise RopePatchError(
            f"attention_mask has shape {list(mask.shape)}, but the tokens have {[rows, length]}. Pad and truncate "
            "them together."
        )
    attention_mask = (mask != 0).expand(rows, -1)
    if width == length:
        return attention_mask, None
    # A static cache's mask may go on past these tokens, and that of an evicted cache may begin later.
    columns = torch.arange(width, device=attention_mask.device)
    first = past.clamp(max=width - length) if isinstance(past, Tensor) else min(past, width - length)
    return attention_mask[:, columns[:length] + first], (~attention_mask & (columns < first)).sum(1, keepdim=True)


def _sample_indices_in(mask: Tensor, length: int) -> Tensor | None:
    """Return the mask if it holds sample indices, such as ``1 1 2 2 0``, as some frameworks' packed rows do."""
    values = mask.numpy()[:, -length:]
    if values.dtype == bool or values.max(initial=0) <= 1:
        return None
    rises = ((values == np.maximum.accumulate(values, 1)) | (values == 0)).all() and (values % 1 == 0).all()
    return torch.from_numpy(values.astype(np.int64)) if rises else None


def _cu_seqlens(arguments: Arguments, name: str) -> Tensor | None:
    value = arguments.get(name)
    if value is None or (isinstance(value, Tensor) and value.ndim == 1 and not value.is_floating_point()):
        return value
    found = f"{value.dtype} of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise RopePatchError(
        f"{name} is {found}. Pass a tensor with one row of integers: the cumulative sample lengths over the flattened "
        "batch."
    )


def _boundaries(
    arguments: Arguments,
    values: dict[str, Tensor],
    numbers: Tensor | None,
    attention_mask: Tensor | None,
    past: Any,
    is_on_host: bool,
) -> dict[str, Any]:
    """Return the fields of `Batch` that say where its packed samples start."""
    rows, length = tokens_of(arguments).shape[:2]
    positions = jumps = starts = unclear = collated = None
    if (given := values.get("positions")) is not None:
        # Of (text, t, h, w), only the first row was synced, because the others repeat and decrease within an image.
        first_row = (given if given.ndim == 2 else given[0]).expand(rows, length)
        positions = first_row if arguments["position_ids"].ndim == 2 or len(arguments["position_ids"]) == 4 else None
        if length == 1:
            return {"positions": positions}
        jumps = functional.pad(first_row.diff() != 1, (1, 0))
        jumps = None if is_on_host and not jumps.numpy().any() else jumps
    if (cu_seqlens := values.get("cu_seq_lens_q")) is not None and is_on_host:
        try:
            cu_seqlens = _checked_cu_seqlens(
                cu_seqlens, None if past else values.get("cu_seq_lens_k"), attention_mask, rows, length
            )
        except RopePatchError:
            if has_plain_mask(arguments):
                raise
            cu_seqlens = None  # Attention follows the caller's own mask, in which padding cannot always be recognised.
    if cu_seqlens is not None:
        if not is_on_host and attention_mask is None and isinstance(longest := arguments.get("max_length_q"), int):
            collated = Segments(cu_seqlens.int(), longest)
        starts = samples.starts_from_cu_seqlens(cu_seqlens, rows, length, attention_mask)
    elif positions is not None and jumps is not None:
        starts, unclear = samples.starts_from_positions(positions, attention_mask)
        unclear = None if is_on_host and not unclear.any() else unclear
    elif given is not None and given.ndim == 3 and jumps is not None and is_on_host:
        starts = samples.starts_from_mrope(given.expand(3, rows, length), attention_mask)
    if numbers is not None and cu_seqlens is None:
        by_number = samples.starts_from_indices(numbers.expand(rows, length), attention_mask)
        starts, unclear = by_number if starts is None else by_number | starts, None
    packed = starts is not None and (not is_on_host or bool((np.count_nonzero(starts.numpy(), axis=1) > 1).any()))
    found = {"positions": positions, "jumps": jumps, "starts": starts, "unclear": unclear, "collated": collated}
    return {**found, "packed": packed, "mask_marks_samples": numbers is not None}


def _checked_cu_seqlens(
    queries: Tensor, keys: Tensor | None, attention_mask: Tensor | None, rows: int, length: int
) -> Tensor:
    given = queries.tolist()
    unpadded = attention_mask is not None and given[-1:] == [int(attention_mask.sum())]
    row_ends = (
        attention_mask.sum(1).cumsum(0).tolist()
        if attention_mask is not None and unpadded
        else range(length, rows * length + 1, length)
    )
    samples.check_cu_seqlens(given, row_ends, length)
    if keys is not None and keys.tolist() != given:
        raise RopePatchError(
            "cu_seq_lens_k differs from cu_seq_lens_q, but without a cache the keys are the same tokens as the "
            "queries. Pass the same boundaries for both."
        )
    return samples.with_padding_counted(queries, attention_mask) if attention_mask is not None and unpadded else queries
