"""Counts the tokens of each sample in a vision dataset, from its text and the sizes of its images."""

import io
import os
from collections.abc import Mapping
from typing import Any

from rope_patch._errors import RopePatchError
from rope_patch._integrations.transformers.vision.processor import is_patched
from rope_patch._integrations.trl import rows, scan


def measure(dataset: Any, collator: Any, name: str, processes: int | None) -> list[int]:
    """Return each sample's length. `Dataset.map` provides the progress bar, the cache and the worker processes."""
    plain = scan.is_plain_table(dataset)
    measured = (dataset.with_format("arrow") if plain else dataset).map(
        _measure_batch,
        fn_kwargs={"features": dataset.features if plain else None, "collator": collator, "name": name},
        with_indices=True,
        batched=True,
        batch_size=64,
        remove_columns=dataset.column_names,
        num_proc=processes,
        desc=f"Measuring {name} dataset",
    )
    return measured.data["length"].to_pylist()


def _measure_batch(batch: Any, indices: list[int], features: Any, collator: Any, name: str) -> dict[str, list[int]]:
    if features is None:
        samples: Any = (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
    else:
        samples = scan.undecoded(batch, features)
    found = []
    for index, sample in zip(indices, samples, strict=True):
        try:
            found.append(_length(sample, collator))
        except (RopePatchError, OSError) as error:
            raise RopePatchError(f"Row {index} of the {name} dataset: {error}") from error
    return {"length": found}


def _length(sample: rows.Row, collator: Any) -> int:
    from trl.data_utils import maybe_apply_chat_template

    processor, row = collator.processor, rows.gather_media(rows.with_preferred_images(collator, sample))
    # Other processors add tokens around an image and between its tiles, so collate the sample to measure it.
    if not is_patched(processor):
        return collator([sample])["input_ids"].shape[1]
    rendered = maybe_apply_chat_template(row, processor)
    keys = ["text" if "messages" in row else collator.dataset_text_field]
    texts = [
        rendered.get(key, row.get(key))
        for key in (keys if keys[0] in {**row, **rendered} else ["prompt", "completion"])
    ]
    sizes = list(map(_size, row["images"]))
    # A video's length depends on the frames that are chosen, and on the timestamps that are written between them.
    if row["videos"] or None in sizes or "".join(texts).count(processor.image_token) != len(sizes):
        return collator([sample])["input_ids"].shape[1]
    placeholders = processor._get_num_multimodal_tokens(image_sizes=sizes).num_image_tokens if sizes else []
    words = processor.tokenizer(texts, add_special_tokens=False)["input_ids"]
    return sum(map(len, words)) + sum(placeholders) - len(sizes)


def _size(image: Any) -> tuple[int, int] | None:
    """Read an image's height and width from its header. Return None if it is not in memory or in a local file."""
    from PIL import Image

    if isinstance(image, Mapping):
        image = io.BytesIO(image["bytes"]) if image.get("bytes") else image["path"]
    if isinstance(image, io.BytesIO) or (isinstance(image, str) and os.path.isfile(image)):
        with Image.open(image) as opened:
            return opened.height, opened.width
    return (image.height, image.width) if isinstance(image, Image.Image) else None
