"""A dataset row's images and videos, wherever it keeps them, in the one form that every trainer takes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rope_patch._errors import RopePatchError
from rope_patch._reporting import notices

Row = Mapping[str, Any]

KINDS = ("image", "video")
MEDIA_COLUMNS = ("image", "images", "video", "videos")
MESSAGE_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected")
_SOURCE_KEYS = ("image", "video", "image_url", "url", "path", "base64")


def normalise(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Copies in which `images` and `videos` list a row's media in order, and its messages have a part for each."""
    columns = [column for column in ("images", "image") if column in rows[0]]
    if columns and any(row.get(columns[0]) is None for row in rows):
        notices.repaired("text_only_rows", "some rows have None for their images. They are plain text.")
    return [{**row, "images": list(map(picture, row["images"]))} for row in map(gather_media, rows)]


def normalise_prompts(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """For a trainer that writes its own completions. Any other messages in a row are for its reward functions."""
    return normalise([{key: row[key] for key in ("prompt", *MEDIA_COLUMNS) if key in row} for row in rows])


def gather_media(row: Row) -> dict[str, Any]:
    """The same for one row, with nothing opened."""
    media = {kind: in_columns(row, kind) for kind in KINDS}
    result = {**row, **{key: _clean(row[key], any(media.values())) for key in _conversations(row)}}
    key = next((key for key in MESSAGE_COLUMNS[:2] if key in _conversations(row)), None)
    # Beside `messages`, TRL reads no other column of text.
    for other in set(_conversations(row)) - {key} if key != "messages" else ():
        if any(part.get("type") in KINDS for part in _parts(result[other])):
            raise RopePatchError(
                f"A row has an image or video in {other!r}, and TRL takes them from the prompt only. Move it to "
                "'prompt'; trl.extract_prompt does that for a preference dataset that has none."
            )
    if key is not None:
        media = {kind: _place(result[key], kind, media[kind]) for kind in reversed(KINDS)}
    return {**result, "images": media["image"], "videos": media["video"]}


def kinds_in(row: Row) -> set[str]:
    """Which of "image" and "video" a row holds, found without opening any."""
    parts = (part for key in _conversations(row) for part in _parts(row[key]))
    return {_kind(part) for part in parts if _source(part) is not None}.intersection(KINDS).union(
        kind for kind in KINDS if in_columns(row, kind)
    )


def in_columns(row: Row, kind: str) -> list[Any]:
    items = _listed(row.get(f"{kind}s"))
    if not items and (items := _listed(row.get(kind))) and kind == "video":
        items = [row[kind]]  # a list there is one video's frames
    if kind == "video" and items and not _is_meant_for_the_model(row, items[0]):
        notices.say_once(
            "video_column",
            f"the video column is left out of the samples: it holds {items[0]!r:.80}. To train on videos, give their "
            "files or frames, in rows whose 'prompt' or 'messages' is a list of messages.",
        )
        return []
    return items


def _is_meant_for_the_model(row: Row, video: Any) -> bool:
    """Datasets of captions or of single frames often have a column that only names the video they came from."""
    if not _conversations(row) or isinstance(video, int | float):
        return False
    parts = (part for key in _conversations(row) for part in _parts(row[key]))
    if not isinstance(video, str) or any(part.get("type") == "video" for part in parts):
        return True
    return os.path.isfile(video) or (not in_columns(row, "image") and ("/" in video or "." in video))


def _place(messages: list[dict[str, Any]], kind: str, given: list[Any]) -> list[Any]:
    """Match the messages' parts of one kind with the column's items, and return the media in the parts' order."""
    # TRL leaves what a tool returned where it is.
    shown = [message for message in messages if kind == "video" or message.get("role") != "tool"]
    parts = [part for part in _parts(shown) if part.get("type") == kind]
    if not parts:
        if given:
            first = next((message for message in messages if message.get("role") == "user"), messages[0])
            first["content"] = [*({"type": kind} for _ in given), *first["content"]]
        return given
    sources = list(map(_source, parts))
    empty = sum(source is None for source in sources)
    # A column may repeat what the messages hold. For images it is the column that TRL's older releases use.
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


def _clean(messages: list[dict[str, Any]], as_parts: bool) -> list[dict[str, Any]]:
    as_parts = as_parts or any(_kind(part) in KINDS for part in _parts(messages))
    copies = [dict(message) for message in messages]
    for message in copies:
        if isinstance(content := message.get("content"), list):
            message["content"] = [_without_nones(part) if isinstance(part, Mapping) else part for part in content]
        elif as_parts and isinstance(content, str):
            message["content"] = [{"type": "text", "text": content}]
    return copies


def _without_nones(part: Row) -> dict[str, Any]:
    """Arrow gives each part every other part's keys, and Qwen's templates draw an image for any "image" key."""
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
    return [each for each in values if each is not None and not (isinstance(each, str | list) and not each)]


def picture(source: Any) -> Any:
    """What a processor takes. Arrow keeps a picture that is nested in a message or a video as its bytes or its path."""
    if isinstance(source, Mapping):
        from datasets import Image

        return Image().decode_example({"bytes": None, "path": None, **source})
    return source.removeprefix("file://") if isinstance(source, str) else source
