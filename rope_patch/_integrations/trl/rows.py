"""A dataset row's images, however its columns spell them."""

from collections.abc import Mapping
from typing import Any


def images_of(row: Mapping[str, Any]) -> list[Any]:
    images = row["images"] if "images" in row else [row.get("image")]
    return [image for image in images or () if image is not None]
