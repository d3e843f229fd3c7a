"""Gives each sample the frequencies of its own length, under dynamic NTK and LongRoPE.

Transformers chooses one set for the whole batch, by its largest position id. Under dynamic NTK, it also keeps the
set of the longest call so far.
"""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch import record
from rope_patch._batch.arguments import Arguments, tokens_of
from rope_patch._batch.host import is_traced, under_other_tracer
from rope_patch._forward import context
from rope_patch._models import releases
from rope_patch._patching import Function, Ledger, require
from rope_patch._patching.views import shallow_copy
from rope_patch._reporting import notices
from rope_patch._rotary.settings import read_scaling

_ROPE_UTILS = "transformers.modeling_rope_utils"

# For each layer type, the length whose frequencies the unpatched embedding would hold. It shows when to count a repair.
unpatched_lengths: "weakref.WeakKeyDictionary[torch.nn.Module, dict[str | None, int]]" = weakref.WeakKeyDictionary()
# False for the rest of a call of `generate` whose cache would not follow a row's change of frequencies.
enabled: ContextVar[bool] = ContextVar("sample_lengths", default=True)


@contextlib.contextmanager
def within_generate(*_: Any) -> Iterator[None]:
    token = enabled.set(True)
    try:
        yield
    finally:
        enabled.reset(token)


@dataclass
class _OnPolicyRun:
    shares_frequencies: bool = False


_run: ContextVar[_OnPolicyRun | None] = ContextVar("on_policy_run", default=None)


def install_for_trainers(module: ModuleType, ledger: Ledger) -> None:
    for method in ("train", "evaluation_loop"):
        ledger.around(require(module, "Trainer"), method, _within_run)


@contextlib.contextmanager
def _within_run(trainer: Any, arguments: Arguments) -> Iterator[None]:
    token = _run.set((_run.get() or _OnPolicyRun()) if hasattr(trainer, "reward_funcs") else None)
    try:
        yield
    finally:
        _run.reset(token)


def share_for_the_run() -> None:
    """Rollouts that were sampled with their batch's frequencies must be scored with those, by the reference too."""
    if (run := _run.get()) is not None:
        run.shares_frequencies = True
        notices.say_once(
            "longrope_rollouts",
            "generate() cannot give these rollouts the LongRoPE frequencies of their own lengths. To stay on-policy, "
            "the rest of this run samples and scores each row with those of its batch's longest, as it does unpatched.",
        )


def are_shared() -> bool:
    return (run := _run.get()) is not None and run.shares_frequencies


def follows_length(text_model: Any) -> bool:
    """Whether this model's rotary frequencies change with the length of its input."""
    return depends_on_length(getattr(getattr(text_model, "rotary_emb", None), "rope_type", ""))


def depends_on_length(rope_type: Any) -> bool:
    return "dynamic" in str(rope_type) or "longrope" in str(rope_type)


def of(text_model: Any, arguments: Arguments, is_sharded: bool = False) -> Tensor | None:
    """For each token, on the host, the length that chooses its sample's frequencies, with 0 for the initial ones.

    Returns None if the batch's own frequencies are right for every sample.

    Args:
        is_sharded: The arguments hold whole rows, but the rotary embedding will see only one rank's shard of them.
    """
    if not is_sharded and context.current().shard is not None:
        return context.current().sample_lengths
    tokens, positions, mask = tokens_of(arguments), arguments.get("position_ids"), arguments.get("attention_mask")
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or not tokens.numel() or is_traced(tokens):
        return None
    # The decode steps of a static cache may be compiled, and could then not follow the prefill.
    if not enabled.get() or getattr(releases.cache_of(arguments), "is_compileable", False):
        return None
    scaling, (rows, length) = read_scaling(text_model.config), tokens.shape[:2]
    mask = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
    width = mask.shape[1] if mask is not None else int(releases.past_length(arguments)) + length
    # Short batches need no host sync, unless the caller's position ids may be longer than they are.
    if (scaling.regime(width) is None and (positions is None or length == 1)) or not record.shapes_fit(arguments):
        return None
    ends = None if positions is None else positions.reshape(-1, *positions.shape[-2:])[-3:].amax(0).long().cpu() + 1
    if length == 1:
        lengths = ends if ends is not None or mask is None else (mask != 0).sum(1, keepdim=True).cpu()
    else:
        lengths = _by_sample(record.read(arguments, releases.past_length(arguments)), ends)
    if lengths is None:
        return None
    distinct, indices = lengths.expand(rows, length).unique(return_inverse=True)
    regimes = [scaling.regime(value) or 0 for value in distinct.tolist()]
    # A shard's own frequencies are certain to be right only if they are the initial ones.
    of_batch = 0 if is_sharded else scaling.regime(width if ends is None else int(ends.max())) or 0
    return None if set(regimes) == {of_batch} else torch.tensor(regimes, device="cpu")[indices]


def _by_sample(batch: record.Batch, ends: Tensor | None) -> Tensor:
    """For each token, the largest of `ends` in its sample. `ends` holds each token's position id plus one."""
    if ends is None:
        ends = batch.counted_positions() + 1 + batch.past - (0 if batch.past_padding is None else batch.past_padding)
    ends = ends.expand(batch.rows, -1) * (1 if batch.attention_mask is None else batch.attention_mask)
    samples = (batch.first_tokens().cumsum(1) - 1).clamp(min=0)
    return torch.zeros_like(ends).scatter_reduce(1, samples, ends, "amax").gather(1, samples)


def rotate_by_sample(forward: Function, rotary: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The output of a rotary embedding's `forward`, or None where the batch's own frequencies apply."""
    # This is not checked in `of`, whose result also turns off the savings, which could change the longest position.
    if are_shared():
        return None
    lengths = context.current().sample_lengths
    kind, layer_type = _scaling_of_call(rotary, args, kwargs)
    # PhiMoE's forward works out its frequencies by itself.
    has_own_rule = "long_mscale" in read_scaling(rotary.config).parameters
    if has_own_rule or not depends_on_length(kind) or lengths.shape[1] != position_ids.shape[-1]:
        return None
    initial = getattr(rotary, f"{layer_type}_original_inv_freq" if layer_type else "original_inv_freq").to(x.device)
    on_device, merged = lengths.to(x.device, non_blocking=True)[..., None], None
    for length in lengths.unique().tolist():
        inv_freq = _frequencies_at(length, rotary, kind, layer_type, x.device) if length else initial
        output = forward(_with_frequencies(rotary, layer_type, inv_freq), x, position_ids, *args, **kwargs)
        tables = [output] if isinstance(output, Tensor) else output
        merged = [new.where(on_device == length, old) for new, old in zip(tables, merged or tables, strict=True)]
    assert merged is not None
    if context.current().shard is None:
        notices.repaired(
            "sample_frequencies",
            f"with {kind} scaling, transformers would give every sample the rotary frequencies of the batch's longest "
            "row. Each now gets those of its own length.",
        )
    else:
        notices.repaired(
            "ulysses_frequencies",
            f"with {kind} scaling, each rank would choose the rotary frequencies by its own shard of the row. Each "
            "sample now gets those of its whole length.",
        )
    return merged[0] if isinstance(output, Tensor) else tuple(merged)


def dynamic_call(rotary: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...] | None:
    """The arguments for `for_this_call`, or None if this forward pass uses no dynamic scaling."""
    kind, layer_type = _scaling_of_call(rotary, args, kwargs)
    if "dynamic" not in kind or under_other_tracer(position_ids):
        return None
    return kind, layer_type, position_ids, x.device


def for_this_call(rotary: Any, kind: str, layer_type: str | None, position_ids: Tensor, device: torch.device) -> Any:
    """A copy of the embedding with this call's dynamic NTK frequencies, so that no state passes between calls."""
    prefix = f"{layer_type}_" if layer_type else ""
    seq_len, limit = position_ids.max() + 1, rotary.original_max_seq_len
    length = int(seq_len)
    cached_length = int(max(rotary.max_seq_len_cached, getattr(rotary, f"{layer_type}_max_seq_len_cached", 0)))
    if length > limit:
        inv_freq = _frequencies_at(seq_len, rotary, kind, layer_type, device)
    else:
        name = "original_inv_freq" if cached_length > limit else "inv_freq"
        inv_freq = getattr(rotary, prefix + name).to(device)
    history = unpatched_lengths.setdefault(rotary, {})
    cached_length = history.get(layer_type, cached_length)
    if layer_type is None and releases.loses_dynamic_length(sys.modules[_ROPE_UTILS]):
        history[layer_type] = length if length > limit else cached_length
    else:
        history[layer_type] = limit if length < limit else max(length, cached_length)
    if history[layer_type] > max(length, limit):
        notices.repaired(
            "dynamic_ntk",
            "with dynamic NTK scaling, transformers would have kept the rotary frequencies of an earlier, longer call. "
            "Each call now gets its own.",
        )
    return _with_frequencies(rotary, layer_type, inv_freq)


def _scaling_of_call(rotary: Any, args: tuple[Any, ...], kwargs: Arguments) -> tuple[str, str | None]:
    """The RoPE type of this call of an embedding, and its layer type if the embedding has several."""
    layer_type = None if isinstance(rotary.rope_type, str) else args[0] if args else kwargs.get("layer_type")
    return rotary.rope_type.get(layer_type, "") if isinstance(rotary.rope_type, dict) else rotary.rope_type, layer_type


def _frequencies_at(length: Any, rotary: Any, kind: str, layer_type: str | None, device: torch.device) -> Tensor:
    options = {"layer_type": layer_type} if layer_type else {}
    return sys.modules[_ROPE_UTILS].ROPE_INIT_FUNCTIONS[kind](rotary.config, device, seq_len=length, **options)[0]


def _with_frequencies(rotary: Any, layer_type: str | None, inv_freq: Tensor) -> Any:
    """A shallow copy of the embedding that uses these frequencies. Under the type "default", it never updates them."""
    if not layer_type:
        return shallow_copy(rotary, rope_type="default", inv_freq=inv_freq)
    rope_type = {**rotary.rope_type, layer_type: "default"}
    return shallow_copy(rotary, rope_type=rope_type, **{f"{layer_type}_inv_freq": inv_freq})
