"""Searches a dataset for images and videos, without decoding them where possible, and without using up any row."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch.utils.data

from rope_patch._integrations.trl.rows import KINDS, MEDIA_COLUMNS, MESSAGE_COLUMNS, Row, kinds_in
from rope_patch._patching.views import shallow_copy
from rope_patch._reporting import notices

# A stream may never end, and a transform may be slow.
_ROWS_TO_PEEK_AT = 64
# A stream counts as restarted if a second pass repeats this many rows.
_ROWS_TO_COMPARE = 8


def holds(datasets: Iterable[Any], kinds: Iterable[str] = KINDS) -> bool:
    """Whether any row has one of these kinds of media. Each item is a dataset, a dict of datasets, or None."""
    kinds = set(kinds)
    splits = (split for item in datasets for split in (item.values() if isinstance(item, Mapping) else [item]))
    found = (row for dataset in splits if dataset is not None for row in _candidates(dataset, kinds))
    return any(kinds & kinds_in(row) for row in found if isinstance(row, Mapping))


def first_row(dataset: Any) -> Row:
    """Return the dataset's first row, or an empty dict if it has none or cannot be read safely."""
    return next(iter(_peek(dataset)), {})


def is_plain_table(dataset: Any) -> bool:
    from datasets import Dataset

    return isinstance(dataset, Dataset) and dataset.format["type"] != "custom"


def undecoded(table: Any, features: Any) -> Iterator[dict[str, Any]]:
    """An Arrow table's rows, in which the media columns stay bytes and paths."""
    for row in table.to_pylist():
        yield {**row, **features.decode_example({key: row[key] for key in row if key not in MEDIA_COLUMNS})}


def _candidates(dataset: Any, kinds: set[str]) -> Iterable[Row]:
    if not is_plain_table(dataset):
        return _peek(dataset)
    fields = [
        field for field in dataset.data.schema if field.name in MESSAGE_COLUMNS or field.name.rstrip("s") in kinds
    ]
    # For most text datasets, the schema alone shows that no row can hold media.
    if not re.search("image|video|url|path|base64|json", str(fields)):
        return ()
    tables = dataset.with_format(
        "arrow", columns=[key for key in (*MESSAGE_COLUMNS, *MEDIA_COLUMNS) if key in dataset.features]
    )
    return (row for table in tables.iter(_ROWS_TO_PEEK_AT) for row in undecoded(table, dataset.features))


def _peek(dataset: Any) -> Iterable[Row]:
    """Return a dataset's first rows. A stream that cannot restart gets them back, so training still sees them."""
    from datasets import IterableDataset

    if not isinstance(dataset, IterableDataset):
        if not isinstance(dataset, Iterator | torch.utils.data.IterableDataset):
            return islice(dataset, _ROWS_TO_PEEK_AT)
        notices.say_once(
            "unsearched_stream",
            f"{type(dataset).__name__} was not searched for images and videos, because reading it could use up rows. "
            "TRL may miss media outside an 'images' column. If you have any, use a datasets.IterableDataset.",
        )
        return ()
    # Files, tables and lists of shards are opened again for each pass, but a lone generator may read from a queue.
    if dataset.info.builder_name != "generator" or dataset.num_shards > 1:
        return islice(dataset, _ROWS_TO_PEEK_AT)
    rows, second_pass = (list(islice(dataset, count)) for count in (_ROWS_TO_PEEK_AT, _ROWS_TO_COMPARE))
    if not _are_equal(rows[:_ROWS_TO_COMPARE], second_pass):
        _put_back(dataset, rows + second_pass)
    return rows


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return _are_equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    if hasattr(first, "tobytes") and hasattr(second, "tobytes"):  # PIL images and NumPy arrays
        return first.tobytes() == second.tobytes()
    # Objects such as video decoders cannot be compared by value, so the other columns decide.
    return not isinstance(first, str | bytes | int) or first == second


def _put_back(stream: Any, rows: list[Row]) -> None:
    """Make a stream yield these rows once before its remaining ones. It is edited in place, as reading it was."""
    from datasets.iterable_dataset import ExamplesIterable, IterableDataset

    examples = ExamplesIterable(partial(_resume, deque(rows), shallow_copy(stream)), {})
    vars(stream).update(vars(IterableDataset(examples, info=stream.info, split=stream.split)))


def _resume(unread: deque[Row], stream: Any) -> Iterator[tuple[int, Row]]:
    while unread:
        yield 0, unread.popleft()
    yield from enumerate(stream)
