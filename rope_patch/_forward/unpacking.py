"""The fallback that needs nothing of a model's layers: each packed sample gets a right-padded row of its own."""

from typing import Any

from rope_patch._batch import regroup
from rope_patch._batch.arguments import Arguments, has_plain_mask
from rope_patch._batch.record import Batch
from rope_patch._errors import RopePatchError
from rope_patch._models import releases, third_party
from rope_patch._patching.ledger import Function
from rope_patch._reporting import notices

ABOUT_THE_ROW = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "cache_position")
# Up to this many tokens, padding costs less than a second call does.
_SMALL = 4096


def is_packed_by_others(model: Any, arguments: Arguments) -> bool:
    cache = releases.cache_of(arguments)
    # Continuous batching packs requests itself, over a cache that has no single length.
    paged = "paged" in (model.config._attn_implementation or "") or "Paged" in type(cache).__name__
    return paged or third_party.one_packs_for_itself(model, arguments)


def run(model: Any, forward: Function, arguments: Arguments, batch: Batch) -> Any:
    name, cache = type(model).__name__, releases.cache_of(arguments)
    if batch.past or (cache is not None and not hasattr(cache, "get_seq_length")):
        raise RopePatchError(
            f"The position ids restart within a row, and the cache is not empty. {name} cannot keep packed samples "
            "apart behind a cache or a tuned prefix. Pass one sample to a row."
        )
    if arguments.get("output_attentions"):
        raise RopePatchError(f"{name} runs each packed sample apart, so it has no attentions for the row. Unpack it.")
    kept = {key: value for key, value in arguments.items() if value is not cache and key not in ABOUT_THE_ROW}
    last = kept.pop("logits_to_keep", 0)
    kept.update({"use_cache": False} if "use_cache" in arguments or getattr(model.config, "use_cache", False) else {})

    def run_on(rows: regroup.Rows) -> Any:
        given = arguments.get("attention_mask")
        mask = (
            batch.on_device(rows.attention_mask).long()
            if has_plain_mask(arguments)
            else regroup.select_mask(given, batch, rows)
        )
        return forward(**{**regroup.select({**kept, "attention_mask": None}, batch, rows), "attention_mask": mask})

    parts = _parts(model, arguments, batch)
    output = regroup.restore(list(map(run_on, parts)), parts, batch.on_device(regroup.places_in(parts, batch)), batch)
    if "logits" in getattr(output, "keys", tuple)():
        output["logits"] = output["logits"][:, slice(-last, None) if isinstance(last, int) else last]
    notices.repaired(
        "unpacked samples",
        f"this batch packs several samples into a row, and the layers of {name} are not known to keep them apart. "
        "Each now runs in a row of its own, and no cache is filled.",
    )
    return output


def _parts(model: Any, arguments: Arguments, batch: Batch) -> list[regroup.Rows]:
    segments = batch.segments()
    assert segments is not None
    tokens, padded = int(segments.cu_seqlens[-1]), (len(segments.cu_seqlens) - 1) * segments.max_seqlen
    if padded <= max(2 * tokens, _SMALL):
        return [regroup.Rows.of(segments)]
    if arguments.get("labels") is None and not third_party.ranks_run_in_step(model):
        return regroup.by_length(segments)
    if padded > max(16 * tokens, 16 * _SMALL):
        raise RopePatchError(
            f"{type(model).__name__} runs each packed sample in a row of its own, here all in one call, which would "
            f"pad {tokens:,} tokens to {padded:,}. Turn packing and padding_free off, and group samples by length."
        )
    return [regroup.Rows.of(segments)]
