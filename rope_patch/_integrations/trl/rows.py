"""A dataset row's images, however its columns spell them."""

from collections.abc import Mapping, Sequence
from typing import Any

from rope_patch import _notices


def images_of(row: Mapping[str, Any]) -> list[Any]:
    images = row["images"] if "images" in row else [row.get("image")]
    return [] if images is None else [image for image in images if image is not None]


def note_rows_with_none(rows: Sequence[Mapping[str, Any]]) -> bool:
    """Whether any row has None for its images, which TRL hands on to the processor."""
    found = any(row.get("images", row.get("image", ())) is None for row in rows)
    if found:
        _notices.repaired("text_only_rows", "some rows have None for their images. They are plain text.")
    return found
