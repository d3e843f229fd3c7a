"""Collects a dataset row's images and videos from its columns and messages, in the form that TRL's trainers take."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rope_patch._errors import RopePatchError
from rope_patch._reporting import notices

Row = Mapping[str, Any]

KINDS = ("image", "video")
MEDIA_COLUMNS = ("image", "images", "video", "videos")
MESSAGE_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected")
_SOURCE_KEYS = ("image", "video", "image_url", "url", "path", "base64")
# The name or URL of a video file, or of one of its frames.
_MEDIA_FILE = re.compile(r"\.(mp4|m4v|mov|mkv|webm|avi|flv|wmv|mpe?g|ogv|3gp|ts|gif|jpe?g|png|webp|bmp)($|\?)", re.I)


def normalise(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Return copies whose `images` and `videos` list the media in order, and whose messages have the placeholders."""
    columns = [column for column in ("images", "image") if column in rows[0]]
    if columns and any(row.get(columns[0]) is None for row in rows):
        notices.repaired("text_only_rows", "some rows have None for their images, so they are trained as text only.")
    return [{**row, "images": list(map(load_image_source, row["images"]))} for row in map(gather_media, rows)]


def normalise_prompts(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Normalise only the prompts, for a trainer that generates. Other messages are for its reward functions."""
    return normalise([{key: row[key] for key in ("prompt", *MEDIA_COLUMNS) if key in row} for row in rows])


def with_preferred_images(collator: Any, row: Row) -> Row:
    """If a row has both `image` and `images`, choose as this collator does: only TRL's later ones prefer `image`."""
    if row.get("images") is None or not (image := _listed(row.get("image"))):
        return row
    methods = (inspect.unwrap(method) for base in type(collator).__mro__ for method in vars(base).values())
    reads_image = any("image" in method.__code__.co_consts for method in methods if inspect.isfunction(method))
    # TRL would fail on an `image` column that only holds the image's name.
    loadable = not isinstance(image[0], str) or os.path.isfile(image[0]) or re.match(r"(https?|data|file):", image[0])
    return {**row, "images": image} if reads_image and loadable else row


def gather_media(row: Row) -> dict[str, Any]:
    """Normalise one row without opening any file."""
    media = {kind: in_columns(row, kind) for kind in KINDS}
    result = {**row, **{key: _cleaned_messages(row[key], any(media.values())) for key in _conversations(row)}}
    key = next((key for key in MESSAGE_COLUMNS[:2] if key in _conversations(row)), None)
    # If there is a `messages` column, TRL reads no other text column.
    for other in set(_conversations(row)) - {key} if key != "messages" else ():
        if any(part.get("type") in KINDS for part in _parts(result[other])):
            raise RopePatchError(
                f"A row has an image or video in {other!r}, and TRL takes them from the prompt only. Move it to "
                "'prompt'; trl.extract_prompt does that for a preference dataset that has none."
            )
    if key is not None:
        media = {kind: _match_placeholders(result[key], kind, media[kind]) for kind in reversed(KINDS)}
    return {**result, "images": media["image"], "videos": media["video"]}


def kinds_in(row: Row) -> set[str]:
    """Return which of "image" and "video" a row holds, without opening any file."""
    parts = (part for key in _conversations(row) for part in _parts(row[key]))
    return {_kind(part) for part in parts if _source(part) is not None}.intersection(KINDS).union(
        kind for kind in KINDS if in_columns(row, kind)
    )


def has_audio(row: Row, columns: Sequence[str]) -> bool:
    keys = (key for key in _conversations(row) if key in columns)
    return any(part.get("type") == "audio" for key in keys for part in _parts(row[key]))


def sources_in(messages: Sequence[Row], kind: str) -> list[Any]:
    """The source of each image or video in the messages, or None for a placeholder that a column fills."""
    return list(map(_source, _media_parts(messages, kind)))


def _media_parts(messages: Sequence[Row], kind: str) -> list[Any]:
    # TRL leaves images that a tool returned inside their message.
    shown = [message for message in messages if kind == "video" or message.get("role") != "tool"]
    return [part for part in _parts(shown) if _kind(part) == kind]


def in_columns(row: Row, kind: str) -> list[Any]:
    items = _listed(row.get(f"{kind}s"))
    # To TRL, an empty `images` list means a text-only row, whatever `image` holds.
    if not items and (kind == "video" or row.get("images") is None):
        items = _listed(row.get(kind))
        if items and kind == "video":
            items = [row[kind]]  # a list in the `video` column is one video's frames
    if kind == "video" and items and not _is_meant_for_the_model(row, items[0]):
        notices.say_once(
            "video_column",
            f"the video column is left out of the samples: it holds {items[0]!r:.80}. To train on videos, give their "
            "files or frames, and put a {'type': 'video'} part into the row's 'prompt' or 'messages'.",
        )
        return []
    return items


def _is_meant_for_the_model(row: Row, video: Any) -> bool:
    """Many datasets have a column that only describes the video that a row came from, with an id, title or link."""
    if not _conversations(row) or isinstance(video, int | float):
        return False
    parts = (part for key in _conversations(row) for part in _parts(row[key]))
    if any(part.get("type") == "video" for part in parts):
        return True
    first = video[0] if isinstance(video, list | tuple) and video else video
    if isinstance(first, Mapping):
        return "bytes" in first or "path" in first
    if not isinstance(first, str):
        return not isinstance(first, int | float)
    if os.path.isfile(first.removeprefix("file://")):
        return True
    # Beside an image, a file name says which video that frame was taken from.
    return bool(_MEDIA_FILE.search(first)) and (first is not video or not in_columns(row, "image"))


def _match_placeholders(messages: list[dict[str, Any]], kind: str, given: list[Any]) -> list[Any]:
    """Match the messages' placeholders of one kind with the column's items, and return the media in message order."""
    if not (parts := _media_parts(messages, kind)):
        if given:
            first = next((message for message in messages if message.get("role") == "user"), messages[0])
            first["content"] = [*({"type": kind} for _ in given), *first["content"]]
        return given
    sources = list(map(_source, parts))
    empty = sum(source is None for source in sources)
    # A column may repeat the media in the messages. For images, TRL's older releases then use the column.
    if len(given) == len(parts) and (empty or kind == "image"):
        sources = given
    elif empty == len(given) or (kind == "video" and not empty):
        rest = iter(given)
        sources = [next(rest) if source is None else source for source in sources]
    else:
        words = next((part["text"] for part in _parts(messages) if part.get("text")), "")
        raise RopePatchError(
            f"The row that begins {words[:60]!r} has {empty} {kind} placeholders in its messages and {len(given)} "
            f"{kind}s in its columns. Give each placeholder one {kind}, and a text-only row no placeholder."
        )
    for part in parts if kind == "image" else ():
        for key in _SOURCE_KEYS:
            part.pop(key, None)
    return sources


def _cleaned_messages(messages: list[dict[str, Any]], as_parts: bool) -> list[dict[str, Any]]:
    as_parts = as_parts or any(_kind(part) in KINDS for part in _parts(messages))
    copies = [dict(message) for message in messages]
    for message in copies:
        if isinstance(content := message.get("content"), list):
            message["content"] = [_without_nones(part) if isinstance(part, Mapping) else part for part in content]
        elif as_parts and isinstance(content, str):
            message["content"] = [{"type": "text", "text": content}]
    return copies


def _without_nones(part: Row) -> dict[str, Any]:
    """Arrow fills missing keys with None, and Qwen's templates write an image placeholder for any "image" key."""
    return {key: value for key, value in {**part, "type": _kind(part)}.items() if value is not None}


def _conversations(row: Row) -> list[str]:
    values = ((key, row.get(key)) for key in MESSAGE_COLUMNS)
    return [key for key, value in values if isinstance(value, list) and value and isinstance(value[0], Mapping)]


def _parts(messages: Sequence[Row]) -> Iterator[Any]:
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return (part for content in contents for part in content if isinstance(part, Mapping))


def _kind(part: Row) -> Any:
    return "image" if part.get("type") == "image_url" else part.get("type")


def _source(part: Row) -> Any:
    source = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
    return source["url"] if isinstance(source, Mapping) and "url" in source else source


def _listed(value: Any) -> list[Any]:
    values = value if isinstance(value, list | tuple) else [value]
    return [item for item in values if item is not None and not (isinstance(item, str | list) and not item)]


def load_image_source(source: Any) -> Any:
    """Return an image as a processor takes it. Arrow leaves one inside a message or a video as its bytes or path."""
    if isinstance(source, Mapping):
        from datasets import Image

        return Image().decode_example({"bytes": None, "path": None, **source})
    return source.removeprefix("file://") if isinstance(source, str) else source
