"""Decodes a batch's videos once, so that every pass over a sample has the same frames and timing."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rope_patch._errors import RopePatchError
from rope_patch._integrations.transformers.vision.processor import Clip
from rope_patch._integrations.trl.rows import Row, load_image_source
from rope_patch._reporting import notices


def decode(processor: Any, rows: Sequence[Row]) -> list[list[Clip]]:
    """Each normalised row's videos, with the frames that the processor's own settings choose."""
    clips: dict[Any, Clip] = {}
    for video in (video for row in rows for video in row["videos"]):
        if _identity(video) not in clips:
            clips[_identity(video)] = _decode(processor.video_processor, video)
    if clips:
        notices.repaired("videos", "TRL does not carry videos through to the loss. Each pass now gets their frames.")
    return [[clips[_identity(video)] for video in row["videos"]] for row in rows]


def _identity(video: Any) -> Any:
    """A key that is equal for the rows of a GRPO group, so that their video is decoded once."""
    video = getattr(video, "_hf_encoded", video)
    if isinstance(video, list | Mapping):
        return tuple(map(_identity, video.values() if isinstance(video, Mapping) else video))
    return video if isinstance(video, str | bytes | None) else id(video)


def _decode(video_processor: Any, video: Any) -> Clip:
    sample = video_processor.do_sample_frames
    with _readable(video) as source:
        (frames,), (metadata,) = video_processor._decode_and_sample_videos(
            [source], None, sample, video_processor.sample_frames if sample else None
        )
    if not isinstance(source, str) and len(frames) < len(source):
        notices.say_once(
            "video_frames",
            f"the processor keeps {len(frames)} of a video's {len(source)} listed frames, as it would at inference. To "
            "keep them all, set processor.video_processor.do_sample_frames = False.",
        )
    return Clip(frames, dict(metadata))


@contextlib.contextmanager
def _readable(video: Any) -> Iterator[Any]:
    """Yield the video as a path, a URL, or the frames themselves."""
    from transformers.image_utils import load_image

    # A `Video` column gives decoders, which keep their source in this attribute.
    video = getattr(video, "_hf_encoded", video)
    if isinstance(video, Mapping) and video.get("bytes"):
        with tempfile.NamedTemporaryFile() as file:
            file.write(video["bytes"])
            file.flush()
            yield file.name
    elif isinstance(video, Mapping | str | os.PathLike):
        path = os.fspath(video["path"] if isinstance(video, Mapping) else video).removeprefix("file://")
        if not (path.startswith(("http://", "https://")) or os.path.isfile(path)):
            raise RopePatchError(
                f"A row's video is {path!r}, but there is no such file. If that column only names the video and is "
                "not for the model, rename it."
            )
        yield path
    elif isinstance(video, list | tuple):
        frames = [frame if hasattr(frame, "shape") else load_image(load_image_source(frame)) for frame in video]
        if len(sizes := {str(getattr(frame, "shape", frame.size)) for frame in frames}) != 1:
            raise RopePatchError(f"A video needs frames of one size, but a row's has {sorted(sizes)}. Resize them.")
        yield frames
    elif getattr(video, "ndim", None) == 4:
        yield video
    else:
        raise RopePatchError(
            f"A row's video is a {type(video).__name__}, not a file, a list of frames or an array of them. The column "
            "'videos' holds a list of videos for each row, and 'video' holds one."
        )
