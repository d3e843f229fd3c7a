"""The fallback that needs nothing of a model's layers: each packed sample gets a right-padded row of its own."""

from typing import Any

from rope_patch import _notices
from rope_patch._batch import regroup
from rope_patch._batch.arguments import Arguments
from rope_patch._batch.record import Batch
from rope_patch._errors import RopePatchError
from rope_patch._integrations.transformers import releases
from rope_patch._patching.ledger import Function


def run(forward: Function, arguments: Arguments, batch: Batch) -> Any:
    if batch.past:
        raise RopePatchError(
            f"The position ids restart within a row, and the cache already holds {batch.past} tokens. This model's "
            "layers cannot keep packed samples apart behind a cache or a tuned prefix. Pass one sample to a row."
        )
    rows = regroup.Rows.of(batch)
    cache = releases.cache_of(arguments)
    kept = {name: value for name, value in arguments.items() if value is not cache and name not in _PACKING}
    inputs = {
        **regroup.select(kept, batch, rows),
        "attention_mask": batch.on_device(rows.real).long(),
        "use_cache": False,
    }
    output = regroup.restore(forward(**inputs), batch, rows)
    _notices.repaired(
        "unpacked samples",
        "this batch packs several samples into a row, and the model's layers cannot be shown to keep them apart. "
        "Each now runs in a row of its own, and no cache is filled.",
    )
    return output


_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "cache_position")
