"""Plans one optimiser step of GRPO or RLOO: which rows share a micro-batch, and which micro-batches share a pass."""

from bisect import bisect
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rope_patch._batch import micro_batches
from rope_patch._batch.micro_batches import Row, rows_of
from rope_patch._forward import context, savings
from rope_patch._forward.backends import varlen
from rope_patch._forward.context import BOTH_SAVINGS, DROPPED_PADDING, SHARED_PREFIXES
from rope_patch._integrations.trl import known_trainers
from rope_patch._models import backbones, distributed
from rope_patch._models.code_origin import unknown_method
from rope_patch._patching import Function
from rope_patch._patching.engine import engine
from rope_patch._reporting import optimisations
from rope_patch._rotary import sample_lengths

GROUPING, MERGING = "grouped_completions", "merged_micro_batches"
SCORE = "_get_per_token_logps_and_entropies"
# What the host spends on a forward and backward pass of any size, in tokens. With LoRA it is several times this.
_COST_OF_A_PASS = 1024

Groups = list[list[Row]]


@dataclass
class Plan:
    originals: list[dict[str, Any]]
    # As many groups of rows as TRL has micro-batches, and as large. TRL's loss is taken over each.
    groups: Groups
    # The groups that go through the model together.
    passes: list[range]
    moves_rows: bool
    # The scores of each row, by its place in TRL's micro-batches. The logged metrics are recomputed from them.
    scores: dict[tuple[int, int], list[Tensor | None]] = field(default_factory=dict)

    def pass_at(self, position: int) -> range:
        """The passes take the place of the last micro-batches, so that gradients are synchronised when they were."""
        skipped = len(self.groups) - len(self.passes)
        return self.passes[position - skipped] if position >= skipped else range(0)


class _Option(NamedTuple):
    # The estimated cost with and without that of the passes themselves.
    cost: float
    tokens: float
    groups: Groups
    passes: list[range]


class _Estimates:
    """Estimates the time and the memory that a model needs for some rows."""

    def __init__(self, trainer: Any, model: Any) -> None:
        self._text_model = text_model = next(iter(backbones.inside(model)), model)
        with context.updated(savings=BOTH_SAVINGS, approved=False, trainer_model=model):
            self._allowed = savings.allowed(text_model)
        # Without the fused head, the logits grow with every row.
        self._holds_logits = not known_trainers.has_a_fused_head(type(trainer))
        self.reason = None
        if SHARED_PREFIXES not in self._allowed:
            self.reason = f"it builds on {SHARED_PREFIXES}, which is off."
        elif sample_lengths.follows_length(text_model):
            self.reason = "with dynamic NTK and LongRoPE, rows of different lengths may not share their prompt."
        elif not self._holds_logits and trainer.is_fsdp_enabled and _trains_its_head(model):
            self.reason = (
                "under FSDP, TRL's fused head reduces its gradient for some micro-batches only. Freeze lm_head."
            )

    def cost(self, rows: list[Row]) -> float:
        return savings.estimated_cost(self._text_model, *micro_batches.tokens(rows, DROPPED_PADDING in self._allowed))

    def fits(self, originals: Groups, budget: float) -> Function:
        """A test of whether rows need no more memory than `budget` times the largest of these unpatched passes."""
        # The share of a token's memory that is needed again for each row it is in, and for the padding.
        in_rows = 0.2 if "flash" in self._text_model.config._attn_implementation else 1.0
        in_rows = 0.05 if varlen.takes_flat_rows(self._text_model) else in_rows
        in_rows = 1.0 if backbones.has_linear_attention(self._text_model) else in_rows
        most_tokens = budget * max(micro_batches.tokens(rows, False)[1] for rows in originals)
        most_logits = budget * max(map(micro_batches.logits, originals))

        def test(rows: list[Row]) -> bool:
            computed, padded = micro_batches.tokens(rows, DROPPED_PADDING in self._allowed)
            fits_logits = not self._holds_logits or micro_batches.logits(rows) <= most_logits
            return fits_logits and (1 - in_rows) * computed + in_rows * padded <= most_tokens

        return test


def plan_step(trainer: Any, originals: list[dict[str, Any]], split_pixels: Function) -> Plan | None:
    """None where TRL's own micro-batches are best. All ranks return plans with the same passes."""
    if len(originals) == 1:
        # Checked first, since it costs nothing. A step may also end on one micro-batch of a new generation batch.
        for name in (GROUPING, MERGING):
            if not optimisations.is_recorded(name) and _has_lone_micro_batches(trainer):
                optimisations.record_off(name, "no optimiser step has two micro-batches from one round of generation.")
        return None
    own, reason = None, known_trainers.why_rows_must_stay(trainer)
    if reason is None and (reason := (estimates := _Estimates(trainer, trainer.model)).reason) is None:
        own = micro_batches.split(list(map(split_pixels, originals)))
        reason = "TRL's micro-batches hold a value that does not have one entry for each row." if own is None else None
    if reason := next(filter(None, distributed.from_every_rank(reason)), None):
        for name in (GROUPING, MERGING):
            optimisations.record_off(name, reason)
        return None
    assert own is not None
    fits = None
    if reason := _why_not_merge(trainer):
        optimisations.record_off(MERGING, reason)
    else:
        fits = estimates.fits(own, engine.settings.merge_budget)

    def arrange(groups: Groups, fits: Function | None) -> _Option:
        passes = _passes(groups, fits)
        on_each_rank = distributed.from_every_rank(sum(estimates.cost(rows_of(groups, part)) for part in passes))
        tokens = sum(on_each_rank) / len(on_each_rank)
        return _Option(tokens + _COST_OF_A_PASS * len(passes), tokens, groups, passes)

    # Merging adds padding, for which linear attention pays, so each order of the rows is tried with and without it.
    kept, moved = (
        min((arrange(groups, test) for test in ([None] if fits is None else [None, fits])), key=attrgetter("cost"))
        for groups in (own, micro_batches.by_prompt(own))
    )
    best = moved if kept.cost - moved.cost >= savings.WORTH_SAVING * kept.tokens else kept
    optimisations.record_saving(GROUPING, given=kept.tokens, computed=min(best.tokens, kept.tokens))
    if fits is not None:
        optimisations.record_saving(MERGING, given=len(own), computed=len(best.passes))
    is_unchanged = best is kept and len(best.passes) == len(own)
    return None if is_unchanged else Plan(originals, best.groups, best.passes, moves_rows=best is moved)


def rows_per_scoring_pass(trainer: Any, model: Any, batch: dict[str, Any], size: int) -> int:
    """How many rows the old policy or the reference model may score at once, where TRL would take `size`."""
    count = len(batch["prompt_ids"])
    # With sharded weights, all ranks must make equally many calls.
    if count <= size or _why_not_merge(trainer) or unknown_method(trainer, [SCORE]) or distributed.is_sharded(model):
        return size
    if (estimates := _Estimates(trainer, model)).reason:
        return size
    # The rows are still in the order of their prompts, so a group's index can stand for its images.
    images = torch.arange(count, device=batch["prompt_ids"].device)[:, None] // trainer.num_generations
    rows = (micro_batches.split([{**batch, "pixel_values": images}]) or [[]])[0]
    fits = estimates.fits([rows[:size]], engine.settings.merge_budget)
    for larger in range(count, size, -size):
        if all(fits(rows[start : start + larger]) for start in range(0, count, larger)):
            return larger
    return size


def _passes(groups: Groups, fits: Function | None) -> list[range]:
    """Each pass takes as many groups as fit on every rank."""
    passes, start = [], 0
    while start < len(groups):
        more, stops = 0, range(start + 2, len(groups) + 1)
        if fits is not None:
            more = bisect(stops, False, key=lambda stop: not fits(rows_of(groups, range(start, stop))))
            more = min(distributed.from_every_rank(more))
        passes.append(range(start, start := start + 1 + more))
    return passes


def _has_lone_micro_batches(trainer: Any) -> bool:
    return 1 in (trainer.args.gradient_accumulation_steps, trainer.args.steps_per_generation)


def _trains_its_head(model: Any) -> bool:
    return torch.is_grad_enabled() and any(
        weight.requires_grad for weight in model.get_output_embeddings().parameters()
    )


def _why_not_merge(trainer: Any) -> str | None:
    if not any((MERGING, base.__module__) in engine.active for base in type(trainer).__mro__):
        return f"{type(trainer).__name__} scores its rows inside a loss of its own."
    if not engine.settings.merge_budget:
        return "merge_budget is 0."
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed expects gradients from every micro-batch."
    return None
