"""Scores a batch as patched and on stock, and compares both with its samples alone."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DataParallel, DistributedDataParallel

from rope_patch._batch.arguments import has_mrope_ids, tokens_of
from rope_patch._check import bound, frequencies, gradients, media, ranks, samples, scoring
from rope_patch._check.result import Errors, Finding, Place, Result, Unchecked
from rope_patch._check.samples import Sample
from rope_patch._errors import RopePatchError
from rope_patch._forward import context, support
from rope_patch._integrations.unsloth import fast_models
from rope_patch._models import backbones, distributed, releases
from rope_patch._patching.engine import engine
from rope_patch._reporting import notices, optimisations
from rope_patch._reporting.repairs import REPAIRS

# They say what to return, and have no bearing on the scores.
_ABOUT_THE_OUTPUT = (
    "labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "num_logits_to_keep", "return_dict",
    "output_attentions", "output_hidden_states", "output_router_logits", "router_aux_loss_coef", "fused_lm_head",
    "support_ids", "score_ids", "skip_logits", "return_token_accuracy", "use_token_scaling",
)  # fmt: skip
# Without them, early Unsloth releases score even a single sample wrongly.
_NEEDED_ALONE = ("unsloth_positions", "unsloth_causal_attention")


def check(model: torch.nn.Module, batch: Mapping[str, Any]) -> Result:
    """Whether each sample of a batch scores as it does alone, with the patches as they are now and without them.

    Raises `RopePatchError` if there is nothing to compare with. With sharded weights, every rank must call it.

    Args:
        model: A causal language, vision-language or reward model, in the mode in which it is used.
        batch: The arguments, as they would be passed to the model.
    """
    return check_collated(model, batch, None)


def check_collated(model: torch.nn.Module, batch: Mapping[str, Any], collator: Any) -> Result:
    """`check`, for a batch from this collator of a trainer, or with None for one that the user has built."""
    if not isinstance(model, torch.nn.Module):
        raise RopePatchError(f"model must be a loaded torch.nn.Module, not {type(model).__name__}.")
    tokens = tokens_of(batch) if isinstance(batch, Mapping) else None
    if not isinstance(tokens, Tensor) or tokens.ndim < 2:
        raise RopePatchError("batch must be a dict with input_ids or inputs_embeds as a tensor of [rows, length].")
    called = model.module if isinstance(model, DataParallel | DistributedDataParallel) else model
    inner = next(filter(backbones.is_model, called.modules()), None)
    texts = [each for each in backbones.inside(called) if backbones.is_causal(each, inner)]
    if not texts or not scoring.has_head(inner):
        raise Unchecked(f"{type(inner or called).__name__} is not a causal model of transformers with a head.")
    ranks.refuse_parts_of_rows(texts[0])
    # The labels decide whether padding may be left out.
    current = replace(context.current(), **context.labels_in(batch))
    arguments, notes = _without_output_options(batch), []
    # The flat layout is forced on, since that is where a wrong declaration shows.
    if declared := sorted({type(module).__name__ for module in called.modules() if type(module) in support.declared}):
        current = replace(current, savings=current.savings | context.BOTH_SAVINGS, always_flatten=True)
    if distributed.is_sharded(inner):
        arguments, current = ranks.of_the_first(arguments, current)
        notes.append(Finding("The weights are sharded, so every rank checked the batch of rank 0."))
    with context.updated(**vars(current)), scoring.leaving_no_trace(called), _without_zero_weights(called):
        comparison = _Comparison(called, inner, arguments, collator)
        result = comparison.run()
        if result.ok and engine.applied and not torch.is_inference_mode_enabled():
            result = _with_gradients(result, comparison, batch)
    if declared and engine.applied:
        notes.append(_verdict_on_declarations(", ".join(declared), called, result, len(tokens)))
    if not result.ok and (off := _what_is_off()):
        notes.append(Finding(off))
    return replace(result, notes=(*result.notes, *notes))


@contextlib.contextmanager
def _without_zero_weights(model: torch.nn.Module) -> Iterator[None]:
    """An adapter usually starts at zero, which would hide that a declared module mixes tokens."""
    declared = (module for module in model.modules() if type(module) in support.declared)
    weights = [weight.data for module in declared for weight in module.parameters() if distributed.is_gathered(weight)]
    zeros = [weight for weight in weights if weight.is_floating_point() and not weight.any()]
    try:
        for weight in zeros:
            weight.normal_(std=0.1)
        yield
    finally:
        for weight in zeros:
            weight.zero_()


def _with_gradients(result: Result, scored: "_Comparison", batch: Mapping[str, Any]) -> Result:
    """Where the unpatched scores are wrong, the reference is the patched run that computes every token."""
    is_unpatched = result.stock.ok and not result.causes
    if not is_unpatched and not context.current().savings:
        return result
    if distributed.is_sharded(scored.model):
        return replace(result, notes=(*result.notes, Finding("Gradients are not compared with sharded weights.")))
    try:
        comparison = gradients.Comparison(scored.called, scored.model, scored.arguments, batch, scored.targets)
        if not comparison.weights:
            return result
        error, mismatch = comparison.mismatch(_as_stock if is_unpatched else _computing_every_token)
    except Exception as failure:
        note = Finding(f"Gradients were not compared, because of {type(failure).__name__}: {str(failure)[:200]}")
        return replace(result, notes=(*result.notes, note))
    if mismatch is None:
        return replace(result, gradient_error=error)
    reference = "the unpatched run" if is_unpatched else "a run that computes every token"
    advice = f"Pass skip={sorted(context.BOTH_SAVINGS)}" if context.current().savings else "Call rope_patch.revert()"
    text = f"The scores are right, but against {reference}, {mismatch}. {advice}, and report this."
    return replace(result, gradient_error=error, mismatches=(Finding(text),))


@contextlib.contextmanager
def _computing_every_token() -> Iterator[None]:
    with context.updated(savings=frozenset()), notices.withheld():
        yield


def _verdict_on_declarations(names: str, model: torch.nn.Module, result: Result, rows: int) -> Finding:
    reason = (
        "a batch of one row is not rearranged. Check one with several." if rows == 1 else support.unknown_code(model)
    )
    if reason is not None:
        return Finding(f"register_module({names}) was not tested, because {reason}")
    if result.ok:
        return Finding(f"register_module({names}) is confirmed: the scores are the same with the tokens rearranged.")
    return Finding(f"register_module({names}) is not confirmed. Remove that call, and check again.")


def _without_output_options(batch: Mapping[str, Any]) -> dict[str, Any]:
    cache = releases.cache_of(batch)
    if cache is not None and (not hasattr(cache, "get_seq_length") or cache.get_seq_length()):
        raise Unchecked("The call continues a cache or a tuned prefix, so its samples cannot be scored alone.")
    kept = {key: each for key, each in batch.items() if each is not None and each is not cache}
    # TRL's fused head turns the cache off.
    options = {"use_cache": cache is not None} if cache is not None or batch.get("fused_lm_head") else {}
    return {key: each for key, each in kept.items() if key not in _ABOUT_THE_OUTPUT} | options


@contextlib.contextmanager
def _as_stock(but: Collection[str] = ()) -> Iterator[None]:
    with engine.suspended(but), context.updated(savings=frozenset()), notices.withheld():
        yield


def _what_is_off() -> str | None:
    if not engine.applied:
        return "The plugin is not applied. Call rope_patch.apply(), and check again."
    repairing = {name for repair in REPAIRS.values() for name in repair.patches}
    off = sorted(repairing.intersection(each.name for each in engine.entries() if each.state == "skipped"))
    return f"Patches that are skipped, and might fix this: {', '.join(off)}." if off else None


class _Comparison:
    def __init__(self, called: Any, model: Any, arguments: dict[str, Any], collator: Any) -> None:
        self.called, self.model, self.arguments, self.collator = called, model, arguments, collator
        self.dtypes: set[torch.dtype] = set()
        self.result = Result(type(model).__name__, _name(model.dtype), Errors(), Errors())

    def run(self) -> Result:
        try:
            with _as_stock():
                batch = samples.read(self.arguments)
                found = samples.take_apart(self.arguments, batch)
                notes = media.assign(self.model, self.arguments, samples.left_over(self.arguments, batch), found)
                lost = list(frequencies.lost_settings(self.model))
        except Unchecked:
            raise
        except RopePatchError as error:
            if has_mrope_ids(self.arguments):  # with which a caller may lay images out in any way
                raise Unchecked(f"The batch cannot be taken apart. {error}") from None
            # It is not run, since a GPU may not survive it.
            return replace(self.result, faults=(Finding(f"The batch is malformed. {error}"),))
        self._choose_targets(found)
        tokens_before = optimisations.tokens.copy()
        patched, repairs = self._as_patched()
        if optimisations.share_saved(tokens_before):
            notes.append(Finding("The patched scores are those with each token computed once, as in the run itself."))
        stock = self._on_stock(repairs) if engine.applied else patched
        earlier = {kind: text for kind, text in notices.repairs_made().items() if REPAIRS[kind].outside_forward}
        own_reach = max(_reach(each.arguments) for each in self.samples)
        self.result = replace(
            self.result,
            samples=len(self.samples),
            tokens=sum(self.lengths),
            faults=(
                *media.without_features(self.model, self.arguments, self.collator),
                *frequencies.unlike_the_configs(self.model, _reach(self.arguments)),
                *lost,
            ),
            causes=_findings({kind: text for kind, text in repairs.items() if kind not in earlier}),
            mended_earlier=_findings(earlier),
            notes=(*notes, *frequencies.past_the_limit(self.model, own_reach)),
        )
        with self._plainly():
            return self._compared(patched, stock)

    def _choose_targets(self, found: list[Sample]) -> None:
        """Each token's next one in its sample, but for placeholders, which nothing is trained to predict."""
        self.targets = torch.full(tokens_of(self.arguments).shape[:2], -1)
        self.samples, self.places, self.lengths = [], [], []
        is_reward = scoring.reward_head(self.model) is not None
        for sample in found:
            chosen = torch.arange(len(sample.ids)) if is_reward else (~sample.slots[1:]).nonzero()[:, 0] + 1
            # Without ids, any one token will do.
            self.targets[sample.row, sample.columns[chosen - int(not is_reward)]] = sample.ids[chosen].clamp(min=0)
            if len(chosen):
                self.samples.append(sample)
                self.places.append(chosen)
                self.lengths.append(len(chosen))
        if not self.samples:
            raise Unchecked("No sample of the batch has a token to predict.")

    def _as_patched(self) -> tuple[Tensor | str, dict[str, str]]:
        with notices.withheld() as heard:
            scores = self._try(self.arguments, self.targets)
        repairs = {}
        for topic, text in heard.said.items():
            # The real call may find these said or mended already.
            if REPAIRS[topic].outside_forward if topic in REPAIRS else topic not in heard:
                notices.say_once(topic, text)
            else:
                repairs[topic] = text
        return scores, repairs

    def _on_stock(self, repairs: dict[str, str]) -> Tensor | str:
        if any(REPAIRS[kind].fatal for kind in repairs.keys() & REPAIRS.keys()):
            return "it would read past the end of a tensor, so it was not run."
        with _as_stock():
            return self._try(self.arguments, self.targets)

    def _try(self, arguments: dict[str, Any], targets: Tensor) -> Tensor | str:
        """The scores, or why there are none."""
        try:
            with frequencies.history_kept(self.model), scoring.deltas_kept(self.model):
                return scoring.score(self.called, self.model, arguments, targets)
        except torch.cuda.OutOfMemoryError:
            pass
        except Exception as error:
            return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        raise Unchecked("The device ran out of memory. Check a smaller batch.")

    def _alone(self, sample: Sample, **changes: Any) -> Tensor:
        with contextlib.ExitStack() as stack:
            stack.enter_context(frequencies.fixed_at(self.model, _reach(sample.arguments)))
            if (shown := sample.arguments.get("input_ids")) is not None and not torch.equal(
                shown.cpu(), sample.ids[None]
            ):
                ids = sample.ids[None].to(shown.device)
                restore = lambda _, inputs: (ids,) if inputs[0].shape == ids.shape else None  # noqa: E731
                stack.enter_context(self.model.get_input_embeddings().register_forward_pre_hook(restore))
            scores = self._try({**sample.arguments, **changes}, self.targets[sample.row, sample.columns][None])
        if isinstance(scores, str):
            raise Unchecked(f"The sample in row {sample.row} fails when it is scored alone: {scores}")
        return scores

    @contextlib.contextmanager
    def _plainly(self) -> Iterator[None]:
        with (
            _as_stock(but=_NEEDED_ALONE),
            scoring.not_training(list(filter(backbones.is_model, self.model.modules()))),
            scoring.deltas_kept(self.model, hidden=True),
        ):
            yield

    def _rounded(self, sample: Sample, draw: int, sign: int) -> Tensor:
        with scoring.rounded_otherwise(self.model, draw, sign, bound.least_step(_reach(self.arguments)), self.dtypes):
            return self._alone(sample)

    def _references(self) -> tuple[list[Tensor], bound.Bound]:
        """Each sample's scores alone, and how far from them rounding may take each."""
        alone = list(map(self._alone, self.samples))
        self._look_for_ignored_positions(alone)
        moved = [torch.cat([self._rounded(each, 0, sign) for each in self.samples]) for sign in (1, -1)]
        limit = bound.Bound.of((torch.stack(moved) - torch.cat(alone)).abs().amax(0))
        self._look_for_sight_of_later_tokens(alone, limit)
        if self.dtypes:  # under autocast, not that of the weights
            self.result = replace(self.result, dtype=_name(max(self.dtypes, key=lambda each: torch.finfo(each).eps)))
        return alone, limit

    def _distances(self, alone: list[Tensor], limit: bound.Bound, scores: Tensor, counted: Tensor | int = 1) -> Tensor:
        """Each token's from its score alone.

        Rounding may have tipped a choice of expert that the noise left as it was. So a sample that is off is taken
        against another rounding of itself, if it is within the same bound of that one.
        """
        errors = (scores - torch.cat(alone)).abs() * counted
        draws = range(1, bound.FURTHER_DRAWS + 1) if scoring.chooses_experts(self.model) else ()
        for draw, sign in product(draws, (1, -1)):
            off = limit.used(errors, self.lengths) > 1
            # Ranks that share their weights may round differently, and must still make the same calls.
            again = torch.stack(distributed.from_every_rank(off)).any(0) if distributed.is_sharded(self.model) else off
            if not again.any():
                break
            redrawn = [
                self._rounded(self.samples[at], draw, sign) if again[at] else own for at, own in enumerate(alone)
            ]
            others = (scores - torch.cat(redrawn)).abs() * counted
            explained = off & (limit.used(others, self.lengths) <= 1)
            errors = others.where(explained.repeat_interleave(torch.tensor(self.lengths, device="cpu")), errors)
        return errors

    def _look_for_sight_of_later_tokens(self, alone: list[Tensor], limit: bound.Bound) -> None:
        """Which a sample would have alone as well."""
        for index, sample in enumerate(self.samples):
            if (changed := samples.with_another_ending(sample)) is None:
                continue
            other, start = changed
            scores = list(alone)
            with contextlib.suppress(Unchecked):
                scores[index] = self._alone(other)
            errors = self._distances(alone, limit, torch.cat(scores), torch.cat(self.places) < start)
            if limit.used(errors, self.lengths).max() > 1:
                text = f"Tokens see later ones: another ending moves earlier scores by {errors.max():.2g} nats."
                self._add_fault(Finding(text, "unsloth-non-causal-attention" * bool(fast_models.decoders(self.model))))
            return

    def _add_fault(self, fault: Finding) -> None:
        self.result = replace(self.result, faults=(*self.result.faults, fault))

    def _look_for_ignored_positions(self, alone: list[Tensor]) -> None:
        rotates = any("Rotary" in type(each).__name__ for each in self.model.modules())
        for sample, scores in zip(self.samples, alone, strict=True):
            given = sample.arguments.get("position_ids")
            # The last token's position moves no score.
            if rotates and given is not None and given.ndim == 2 and bool((given[:, :-1].diff() != 1).any()):
                if torch.equal(scores, self._alone(sample, position_ids=None)):
                    self._add_fault(Finding("The model ignores gaps in position_ids.", "unsloth-ignored-position-ids"))
                return

    def _compared(self, patched: Tensor | str, stock: Tensor | str) -> Result:
        try:
            alone, limit = self._references()
        except Unchecked:
            if not isinstance(patched, str) and not self.result.faults:
                raise
            failures = [Errors(failure=each if isinstance(each, str) else None) for each in (patched, stock)]
            return replace(self.result, patched=failures[0], stock=failures[1])
        errors = partial(self._errors, alone, limit)
        mean_bound = float(limit.allowance.mean())
        return replace(
            self.result,
            patched=errors(patched),
            stock=errors(stock),
            token_bound=limit.excess + mean_bound,
            mean_bound=mean_bound + limit.excess * len(self.lengths) / sum(self.lengths),
        )

    def _errors(self, alone: list[Tensor], limit: bound.Bound, scores: Tensor | str) -> Errors:
        if isinstance(scores, str):
            return Errors(failure=scores)
        errors = self._distances(alone, limit, scores)
        used, parts = limit.used(errors, self.lengths), errors.split(self.lengths)
        index = max(range(len(parts)), key=lambda each: (bool(used[each] > 1), float(parts[each].max())))
        sample, at = self.samples[index], self.places[index][parts[index].argmax()]
        token = int(sample.ids[at])
        worst = Place(0, index, sample.row, int(sample.columns[at]), None if token < 0 else token)
        return Errors(int((used > 1).sum()), float(parts[index].max()), worst, float(used.max()))


def _reach(arguments: Mapping[str, Any]) -> int:
    positions = arguments.get("position_ids")
    return tokens_of(arguments).shape[1] if positions is None else int(positions.max()) + 1


def _findings(said: dict[str, str]) -> tuple[Finding, ...]:
    return tuple(Finding(text, REPAIRS[kind].pages if kind in REPAIRS else "") for kind, text in said.items())


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
