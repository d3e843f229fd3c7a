"""What a trainer knows of the batch that it is about to score. Its call of the model has no argument for that."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Hints:
    # The tokens from this column on were generated, so any placeholders there may be plain text.
    prompt_length: int | None = None
    # Whether a beginning that rows share may be computed once, and whether padding may be left out.
    share: bool = False
    drop: bool = False
    # What the loss will be taken against, and by how many columns that is ahead of the outputs.
    labels: Any = None
    label_shift: int = 1
    # The outermost model of the call, while one of the two savings is on.
    model: Any = None


class _Local(threading.local):
    hints = Hints()


_local = _Local()


def current() -> Hints:
    return _local.hints


def labels_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    for name, shift in (("shift_labels", 0), ("labels", 1)):
        if arguments.get(name) is not None:
            return {"labels": arguments[name], "label_shift": shift}
    return {}


@contextlib.contextmanager
def given(**changes: Any) -> Iterator[None]:
    before = _local.hints
    _local.hints = replace(before, **changes)
    try:
        yield
    finally:
        _local.hints = before
