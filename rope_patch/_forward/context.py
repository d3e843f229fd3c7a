"""What the plugin knows about the model call in progress, beyond that call's own arguments. One per thread."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

# The two ways to compute fewer tokens, by their patch names.
SHARED_PREFIXES, DROPPED_PADDING = "shared_prefixes", "dropped_padding"
BOTH_SAVINGS = frozenset({SHARED_PREFIXES, DROPPED_PADDING})


@dataclass(frozen=True)
class ForwardContext:
    # The outermost transformers model that is being called, and its arguments.
    model: Any = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    # The savings that a trainer or `each_token_once` has asked for, and whether the allowlist has approved them.
    savings: frozenset[str] = frozenset()
    approved: bool = False
    # `check` sets this, to use the flat layout even where it saves too little.
    always_flatten: bool = False
    # The trainer's model with its wrappers, which see the outputs too.
    trainer_model: Any = None
    # Whether a Trainer is training or evaluating, outside `generate` and its callbacks.
    in_trainer: bool = False
    # The labels of the loss, and how many columns they are ahead of the logits.
    labels: Any = None
    label_shift: int = 1
    # Tokens from this column on were generated, so an image placeholder there may be plain text.
    prompt_length: int | None = None
    # Unless the trainer has tools, whose results may put real images there.
    tools_return_images: bool = False
    # Whether the plugin's own collator has packed the batch, and made its position ids.
    packed_by_plugin: bool = False
    # Under dynamic NTK or LongRoPE, the length that chooses each token's frequencies, if those differ in the batch.
    sample_lengths: Any = None
    # What a vision model has found out about this batch, for its tower and its text model.
    media: Any = None
    # Under sequence parallelism, this rank's shard. It is set once the ranks have gathered the whole rows.
    shard: Any = None
    # During a shared prefill: the functions to call in place of the text model and the vision tower.
    prefill_calls: Any = None
    # Whether this is a decode step over the preallocated cache.
    decoding: bool = False


class _Local(threading.local):
    context = ForwardContext()


_local = _Local()


def current() -> ForwardContext:
    return _local.context


@contextlib.contextmanager
def updated(**changes: Any) -> Iterator[None]:
    before = _local.context
    _local.context = replace(before, **changes)
    try:
        yield
    finally:
        _local.context = before


def labels_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The context's fields for the labels among these arguments."""
    for name, shift in (("shift_labels", 0), ("labels", 1)):
        if arguments.get(name) is not None:
            return {"labels": arguments[name], "label_shift": shift}
    return {}
