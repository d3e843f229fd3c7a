"""What one call tells the calls beneath it, through upstream code that has no argument for it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

_local = threading.local()


def current(name: str) -> Any:
    return getattr(_local, name, None)


@contextlib.contextmanager
def setting(name: str, value: Any) -> Iterator[None]:
    before = current(name)
    setattr(_local, name, value)
    try:
        yield
    finally:
        setattr(_local, name, before)


def prompts_end_at(column: int) -> contextlib.AbstractContextManager[None]:
    """Say that the tokens from this column on were generated, so that any placeholders there may be plain text."""
    return setting("prompt_columns", column)
