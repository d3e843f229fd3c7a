"""Looks through a dataset without decoding its images or videos."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rope_patch._integrations.trl.rows import KINDS, MEDIA_COLUMNS, MESSAGE_COLUMNS, Row, kinds_in

# A stream may never end, and a transform may be slow.
_ROWS_TO_PEEK_AT = 64


def holds(datasets: Iterable[Any], kinds: Iterable[str] = KINDS) -> bool:
    """Whether any row has one of these kinds of media. An entry may be None, or a dict of datasets."""
    kinds = set(kinds)
    each = (one for entry in datasets for one in (entry.values() if isinstance(entry, Mapping) else [entry]))
    found = (row for dataset in each if dataset is not None for row in _candidates(dataset, kinds))
    return any(kinds & kinds_in(row) for row in found if isinstance(row, Mapping))


def is_plain_table(dataset: Any) -> bool:
    from datasets import Dataset

    return isinstance(dataset, Dataset) and dataset.format["type"] != "custom"


def undecoded(table: Any, features: Any) -> Iterator[dict[str, Any]]:
    """An Arrow table's rows, in which the media columns stay bytes and paths."""
    for row in table.to_pylist():
        yield {**row, **features.decode_example({key: row[key] for key in row if key not in MEDIA_COLUMNS})}


def _candidates(dataset: Any, kinds: set[str]) -> Iterable[Row]:
    if not is_plain_table(dataset):
        return itertools.islice(dataset, _ROWS_TO_PEEK_AT)
    fields = [
        field for field in dataset.data.schema if field.name in MESSAGE_COLUMNS or field.name.rstrip("s") in kinds
    ]
    # Most text datasets show by their types alone that no row can hold any.
    if not re.search("image|video|url|path|base64|json", str(fields)):
        return ()
    tables = dataset.with_format(
        "arrow", columns=[key for key in (*MESSAGE_COLUMNS, *MEDIA_COLUMNS) if key in dataset.features]
    )
    return (row for table in tables.iter(_ROWS_TO_PEEK_AT) for row in undecoded(table, dataset.features))
