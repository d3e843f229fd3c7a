"""`expand_turns`: rewrites conversations as one prompt-completion row for each assistant turn."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from rope_patch._errors import RopePatchError
from rope_patch._integrations.trl import rows, scan
from rope_patch._integrations.trl.conversations import COLUMN
from rope_patch._reporting import notices

# The names that ShareGPT and Gemma use for the user and assistant roles.
_NONSTANDARD_ROLES = frozenset({"human", "gpt", "model", "bot"})


def expand_turns(dataset: Any, *, num_proc: int | None = None) -> Any:
    """Turn each conversation in the `messages` column into one row for each assistant turn.

    A row's `prompt` is the conversation so far, and its `completion` is the turn. The chat template therefore renders
    every turn as it would at inference, with its own reasoning and without that of earlier turns. After `apply()`,
    `SFTTrainer` puts a conversation's rows into one micro-batch, and computes their common prefixes once.

    Args:
        dataset: A `datasets.Dataset` or `IterableDataset`, or a dict of them such as a `DatasetDict`.
        num_proc: How many processes expand a `Dataset`.

    Returns:
        A dataset of the same kind. Other columns are repeated, but a row keeps only the images and videos that its
        prompt shows. The column `rope_patch_conversation` names the conversation.
    """
    import datasets

    if isinstance(dataset, dict):
        return type(dataset)({name: expand_turns(split, num_proc=num_proc) for name, split in dataset.items()})
    if not isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        raise RopePatchError(
            f"expand_turns takes a datasets.Dataset, and got a {type(dataset).__name__}. Use Dataset.from_list(rows)."
        )
    columns = dataset.column_names or list(scan.first_row(dataset))
    if "messages" not in columns or "input_ids" in columns:
        raise RopePatchError(
            f"expand_turns needs a 'messages' column and no 'input_ids', and the dataset has {columns}. Call it before "
            "tokenising. For ShareGPT, use dataset.map(trl.maybe_convert_to_chatml), and rename the roles."
        )
    features = None
    if dataset.features is not None:
        features = dataset.features.copy()
        messages = features.pop("messages")
        features.update({"prompt": messages, "completion": messages, COLUMN: datasets.Value("string")})
    options = {"batched": True, "batch_size": 64, "with_indices": True, "remove_columns": columns, "features": features}
    if isinstance(dataset, datasets.IterableDataset):
        notices.say_once(
            "streamed_turns",
            "a streamed dataset's turns are batched in order, so per_device_train_batch_size counts rows, and a "
            "conversation may be split between micro-batches. Load it as a datasets.Dataset to batch conversations.",
        )
        return dataset.map(_expand_batch, fn_kwargs={"source": "stream"}, **options)
    if dataset.format["type"] == "custom":
        raise RopePatchError("expand_turns would lose the dataset's transform. Call with_transform on its result.")
    # The fingerprint keeps conversation ids unique if two expanded datasets are concatenated.
    arguments = {"source": dataset._fingerprint, "features": _without_decoding(dataset.features.copy())}
    expanded = dataset.with_format("arrow").map(
        _expand_table, fn_kwargs=arguments, num_proc=num_proc, desc="Expanding turns", **options
    )
    if not len(expanded):
        raise RopePatchError("No conversation in the dataset has an 'assistant' message after a 'user' message.")
    return expanded.with_format(None)


def _without_decoding(feature: Any) -> Any:
    """Turn off media decoding in a feature, because re-encoding a decoded JPEG is slow and changes its pixels."""
    import datasets

    if isinstance(feature, dict):
        return type(feature)({name: _without_decoding(inner) for name, inner in feature.items()})
    if isinstance(feature, list):
        return list(map(_without_decoding, feature))
    feature = copy.copy(feature)
    if isinstance(feature, datasets.Image | datasets.Video | datasets.Audio):
        feature.decode = False
    elif hasattr(feature, "feature"):
        feature.feature = _without_decoding(feature.feature)
    return feature


def _expand_table(table: Any, indices: list[int], source: str, features: Any) -> dict[str, list[Any]]:
    return _expand_batch(features.decode_batch(table.to_pydict()), indices, source)


def _expand_batch(batch: Mapping[str, list[Any]], indices: list[int], source: str) -> dict[str, list[Any]]:
    names = [name for name in (*batch, "prompt", "completion", COLUMN) if name != "messages"]
    expanded: dict[str, list[Any]] = {name: [] for name in names}
    for offset, index in enumerate(indices):
        conversation = {name: values[offset] for name, values in batch.items()}
        try:
            turns = list(_turns(conversation))
        except RopePatchError as error:
            raise RopePatchError(f"Row {index} of the dataset: {error}") from error
        for turn in turns:
            row = {**conversation, **turn, COLUMN: f"{source}-{index}"}
            for name, values in expanded.items():
                values.append(row[name])
    return expanded


def _turns(conversation: rows.Row) -> Iterator[dict[str, Any]]:
    """Yield the prompt, completion and media columns of each turn. Consecutive assistant messages are one turn."""
    messages, start = conversation["messages"], 0
    if not isinstance(messages, list) or not all(isinstance(item, Mapping) and "role" in item for item in messages):
        raise RopePatchError(f"'messages' must be a list of dicts with a 'role', and is {messages!r:.80}.")
    if others := sorted(_NONSTANDARD_ROLES.intersection(message["role"] for message in messages)):
        raise RopePatchError(
            f"it has the roles {others}, whose turns would be lost. Rename them 'user' and 'assistant'."
        )
    for role, group in groupby(messages, key=lambda message: message["role"]):
        prompt, completion = messages[:start], list(group)
        start += len(completion)
        # Many templates refuse a prompt with no user message, so an opening greeting does not get its own row.
        if role == "assistant" and any(message["role"] == "user" for message in prompt):
            if any(rows.sources_in(completion, kind) for kind in ("image", "video")):
                raise RopePatchError("a completion cannot hold an image or video. Move it to a user's message.")
            media = {key: _media_for(prompt, conversation, key) for key in rows.MEDIA_COLUMNS if key in conversation}
            yield {"prompt": prompt, "completion": completion, **media}


def _media_for(prompt: Sequence[rows.Row], conversation: rows.Row, column: str) -> Any:
    """Return the items of a media column that the prompt's placeholders refer to."""
    kind, value = column.rstrip("s"), conversation[column]
    in_conversation, in_prompt = (rows.sources_in(messages, kind) for messages in (conversation["messages"], prompt))
    # Without placeholders, the media go into the first user message, which every prompt has.
    if not in_conversation or value is None or value == []:
        return value
    # A list in a `video` column is one video's frames.
    is_list = isinstance(value, list) and column != "video"
    given, empty = len(value) if is_list else 1, sum(source is None for source in in_conversation)
    if given not in (len(in_conversation), empty):
        raise RopePatchError(
            f"the messages have {empty} {kind} placeholders, and {column!r} has {given} {kind}s. Give each placeholder "
            "one."
        )
    # The column either repeats what the messages hold, or fills the empty placeholders.
    count = len(in_prompt) if given == len(in_conversation) else sum(source is None for source in in_prompt)
    return value[:count] if is_list else value if count else None
