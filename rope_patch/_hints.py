"""What a trainer knows of the batch that it is about to score. Its call of the model has no argument for that."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Hints:
    # The tokens from this column on were generated, so any placeholders there may be plain text.
    prompt_columns: int | None = None


class _Local(threading.local):
    hints = Hints()


_local = _Local()


def current() -> Hints:
    return _local.hints


@contextlib.contextmanager
def given(**changes: Any) -> Iterator[None]:
    before = _local.hints
    _local.hints = replace(before, **changes)
    try:
        yield
    finally:
        _local.hints = before
