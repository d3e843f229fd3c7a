"""Takes GRPO's micro-batches apart into rows, and joins rows into new micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rope_patch._batch.host import to_host
from rope_patch._batch.media import IMAGE, VIDEO

# The loss takes exp(reference - policy) at the padding too, before it masks it. That must not overflow.
_PADDING_VALUES = {"ref_per_token_logps": -1e4}


@dataclass(frozen=True)
class Row:
    # The index of the micro-batch that it came from, and its index there.
    place: tuple[int, int]
    micro_batch: dict[str, Any]
    # Rows with equal prompts and equal pixels have the same number.
    prompt: int
    prompt_tokens: int
    completion_tokens: int


def split(micro_batches: Sequence[dict[str, Any]]) -> list[list[Row]] | None:
    """The rows of each micro-batch, for one host sync. None if some value cannot be taken apart by row."""
    count, wanted = len(micro_batches[0]["prompt_ids"]), []
    for batch in micro_batches:
        if not all(
            _is_shared(value) or (isinstance(value, Tensor | list) and len(value) == count) for value in batch.values()
        ):
            return None
        sums = [_sum_of_some_pixels(batch, index) for index in range(count)]
        wanted += [batch["prompt_ids"], batch["prompt_mask"], batch["completion_mask"], sums]
    on_host, prompts, groups = iter(to_host(wanted)), dict[Any, int](), []
    for number, batch in enumerate(micro_batches):
        ids, mask, completion_mask, sums = (next(on_host) for _ in range(4))
        rows = []
        for index in range(count):
            prompt = prompts.setdefault((ids[index].tobytes(), sums[index]), len(prompts))
            rows.append(Row((number, index), batch, prompt, int(mask[index].sum()), int(completion_mask[index].sum())))
        groups.append(rows)
    return groups


def by_prompt(groups: list[list[Row]]) -> list[list[Row]]:
    """Equally many groups of the same size, in which the rows of a prompt are next to each other."""
    return _in_groups_of(sorted(chain(*groups), key=lambda row: (row.prompt, row.completion_tokens)), len(groups[0]))


def in_original_order(groups: list[list[Row]]) -> list[list[Row]]:
    return _in_groups_of(sorted(chain(*groups), key=lambda row: row.place), len(groups[0]))


def rows_of(groups: list[list[Row]], chosen: range) -> list[Row]:
    return list(chain.from_iterable(groups[chosen.start : chosen.stop]))


def logits(rows: Sequence[Row]) -> int:
    """The number of tokens for which a pass over these rows computes logits."""
    return len(rows) * max(row.micro_batch["completion_ids"].shape[1] for row in rows)


def tokens(rows: Sequence[Row], drops_padding: bool) -> tuple[int, int]:
    """How many tokens a model computes for these rows when they share their prompts, and how many it is given."""
    widths = (row.micro_batch["prompt_ids"].shape[1] + row.micro_batch["completion_ids"].shape[1] for row in rows)
    padded, completions = len(rows) * max(widths), sum(row.completion_tokens for row in rows)
    padding = 0 if drops_padding else padded - completions - sum(row.prompt_tokens for row in rows)
    return sum({row.prompt: row.prompt_tokens for row in rows}.values()) + completions + padding, padded


def join(rows: Sequence[Row], pixels: bool = True) -> dict[str, Any]:
    """A micro-batch of these rows. TRL trims each micro-batch's completions, so narrow ones get their padding back."""
    joined = {key: value for key, value in rows[0].micro_batch.items() if pixels or "pixel" not in key}
    for key, value in joined.items():
        if _is_shared(value):
            continue
        parts = joined[key] = [row.micro_batch[key][row.place[1]] for row in rows]
        if isinstance(value, Tensor):
            padding = _PADDING_VALUES.get(key, 0)
            joined[key] = pad_sequence(parts, True, padding) if value.ndim > 1 else torch.stack(parts)
    return joined


def _sum_of_some_pixels(batch: dict[str, Any], index: int) -> Tensor:
    """This tells images and videos apart well enough to estimate a cost. Sharing compares them in full."""
    media = [video[VIDEO.pixels] for video in batch["row_videos"][index]] if batch.get("row_videos") else []
    media += [image[IMAGE.pixels] for image in batch["row_images"][index]] if batch.get("row_images") else []
    media += [] if batch.get(IMAGE.pixels) is None else [batch[IMAGE.pixels][index]]
    total = batch["prompt_ids"].new_zeros((), dtype=torch.float32)
    return sum((pixels.flatten()[::97].float().sum().to(total.device) for pixels in media), total)


def _in_groups_of(rows: list[Row], size: int) -> list[list[Row]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _is_shared(value: Any) -> bool:
    return value is None or (isinstance(value, Tensor) and value.ndim == 0)
