"""Packing for every text model that has no entry of its own: a packed batch is unpacked on its way in."""

import functools
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch import record, regroup
from rope_patch._batch.arguments import Arguments, has_plain_mask, tokens_of
from rope_patch._batch.host import is_traced
from rope_patch._forward import attention, entry, unpacking
from rope_patch._forward.handoff import KEYWORD
from rope_patch._models import backbones, releases, source, third_party
from rope_patch._models.sweep import READ_THEIR_PADDING
from rope_patch._patching import Ledger, origin, parameter_names
from rope_patch._patching.ledger import Function
from rope_patch._reporting import notices

BOUNDARIES = ("position_ids", "cu_seq_lens_q")
_parameters = functools.lru_cache(256)(parameter_names)
_KINDS_OF_LAYER = {"full_attention", "sliding_attention"}


def install(module: ModuleType, ledger: Ledger) -> None:
    """Changes nothing: that the patch is active is what lets `call` run."""


def packs_by_masks(model: Any) -> bool:
    """Whether this very model has an entry, and no layer that its architecture's proof did not have."""
    if not entry.serves(model):
        return False
    kinds = set(getattr(model.config, "layer_types", None) or ()) - _KINDS_OF_LAYER
    return not kinds or (kinds == {"linear_attention"} and any(hasattr(layer, "linear_attn") for layer in model.layers))


def call(model: Any, plain: Function, args: tuple[Any, ...], kwargs: dict[str, Any], outer: Arguments) -> Any:
    """Call a text model.

    Args:
        outer: What the model around it was given. Some keep the boundaries to themselves, or build the masks.
    """
    names = _parameters(type(model).forward) if args else ()
    arguments = dict(zip(names, args, strict=False), **kwargs)
    tokens = tokens_of(arguments)
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or tokens.shape[1] < 2 or len(names) < len(args):
        return plain(*args, **kwargs)
    facts = {**arguments, **{key: outer[key] for key in BOUNDARIES if arguments.get(key) is None and key in outer}}
    may_number = getattr((outer or arguments).get("attention_mask"), "dtype", torch.bool) is not torch.bool
    if not (may_number or any(facts.get(key) is not None for key in BOUNDARIES)):
        return plain(*args, **kwargs)
    if unpacking.is_packed_by_others(model, arguments):
        return plain(*args, **kwargs)
    if has_plain_mask(arguments):
        if packs_by_masks(model) and _attends_plainly(model):
            return plain(*args, **kwargs)
    elif outer and has_plain_mask(outer):
        facts["attention_mask"] = outer.get("attention_mask")
    else:
        return plain(*args, **kwargs)
    if is_traced(tokens) or not tokens.numel() or not record.shapes_fit(facts):
        return plain(*args, **kwargs)

    from_above = arguments.pop(KEYWORD, None)
    still_true = from_above is not None and from_above.describes(facts)
    batch = from_above.batch if still_true else record.read(facts, releases.past_length(arguments))
    if not batch.packed:
        return plain(*args, **kwargs)
    if (obstacle := _obstacle(model, arguments, batch)) is None:
        return unpacking.run(model, plain, arguments, batch)
    notices.say_once(
        f"packing {type(model).__name__}",
        f"this batch packs several samples into a row, and {type(model).__name__} cannot be unpacked {obstacle}. "
        "They may see each other: turn packing and padding_free off to be sure.",
    )
    return plain(*args, **kwargs)


def _attends_plainly(model: Any) -> bool:
    return attention.is_known(model.config._attn_implementation or "eager")


def _obstacle(model: Any, arguments: Arguments, batch: record.Batch) -> str | None:
    if model.config.model_type in READ_THEIR_PADDING:
        return "since its results change with the padding"
    own = backbones.own_class(model)
    if (author := origin(own.forward)) != own.__module__ and own.__module__.startswith("transformers."):
        return f"while it runs the forward of {author}"
    if not _attends_plainly(model):
        return f"under attn_implementation={model.config._attn_implementation!r}"
    table = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    function = table.get(model.config._attn_implementation)
    # It may be sequence parallelism, in which each rank has a part of the row.
    if third_party.several_ranks() and function is not None and not source.is_from_transformers(function):
        return "under another library's attention function"
    mask = arguments.get("attention_mask")
    if not all(
        each is None or isinstance(each, Tensor) for each in (mask.values() if isinstance(mask, dict) else [mask])
    ):
        return "with a mask of this kind"
    for name, value in arguments.items():
        known = name in ("attention_mask", "logits_to_keep", *unpacking.ABOUT_THE_ROW)
        if (
            isinstance(value, Tensor)
            and value.ndim
            and not known
            and not regroup.has_a_value_for_each_token(name, value, batch)
        ):
            return f"with {name}"
    return None
