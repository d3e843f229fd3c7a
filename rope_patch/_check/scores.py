"""Compares a batch's log-probs, patched and unpatched, with those that each of its samples gets alone."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch.arguments import has_mrope_ids, tokens_of
from rope_patch._check import frequencies, isolation, media, rounding, samples, scoring
from rope_patch._check.result import Errors, Finding, Place, Result, Unchecked, describe_error
from rope_patch._check.rounding import Tolerance
from rope_patch._check.samples import Sample
from rope_patch._errors import RopePatchError
from rope_patch._integrations.unsloth import fast_models
from rope_patch._models import backbones, distributed
from rope_patch._patching.engine import engine
from rope_patch._reporting import notices, optimisations
from rope_patch._reporting.repairs import REPAIRS

# Without these patches, early Unsloth releases score even a single sample wrongly.
_NEEDED_ALONE = ("unsloth_positions", "unsloth_causal_attention")


class ScoreComparison:
    """A score is a token's log-prob, or a reward model's output at that token.

    Args:
        outer: The module to call: `model`, or a wrapper around it such as PEFT's.
        model: The transformers model.
    """

    def __init__(self, outer: Any, model: Any, arguments: dict[str, Any], collator: Any) -> None:
        self.outer, self.model, self.arguments, self.collator = outer, model, arguments, collator
        self.dtypes: set[torch.dtype] = set()
        self.result = Result(type(model).__name__, _dtype_name(model.dtype), Errors(), Errors())

    def run(self) -> Result:
        try:
            with isolation.unpatched():
                batch = samples.read(self.arguments)
                found = samples.take_apart(self.arguments, batch)
                notes = media.assign(self.model, self.arguments, samples.media_arguments(self.arguments, batch), found)
                lost = list(frequencies.lost_settings(self.model))
        except Unchecked:
            raise
        except RopePatchError as error:
            if has_mrope_ids(self.arguments):  # With those, a caller may lay images out in any way.
                raise Unchecked(f"The batch cannot be split into samples. {error}") from None
            # The batch is not run, since an index out of range would end the process on a GPU.
            return replace(self.result, faults=(Finding(f"The batch is malformed. {error}"),))
        self._choose_targets(found)
        tokens_before = optimisations.tokens.copy()
        patched, repairs = self._score_patched()
        if optimisations.share_saved(tokens_before):
            notes.append(Finding("The patched pass had each token computed once, as in the run itself."))
        unpatched = self._score_unpatched(repairs) if engine.applied else patched
        earlier = {kind: text for kind, text in notices.repairs_made().items() if REPAIRS[kind].outside_forward}
        longest_sample = max(_position_count(sample.arguments) for sample in self.samples)
        self.result = replace(
            self.result,
            samples=len(self.samples),
            tokens=sum(self.lengths),
            faults=(
                *media.without_features(self.model, self.arguments, self.collator),
                *frequencies.wrong_frequencies(self.model, _position_count(self.arguments)),
                *lost,
            ),
            causes=_findings({kind: text for kind, text in repairs.items() if kind not in earlier}),
            mended_earlier=_findings(earlier),
            notes=(*notes, *frequencies.past_the_limit(self.model, longest_sample)),
        )
        with self._as_reference():
            return self._compared(patched, unpatched)

    def _choose_targets(self, found: list[Sample]) -> None:
        """Score each token's successor in its sample, except placeholders, which no model is trained to predict."""
        self.targets = torch.full(tokens_of(self.arguments).shape[:2], -1)
        # For each sample that has targets: their indices in the sample, and their number.
        self.samples, self.indices, self.lengths = [], [], []
        is_reward = scoring.reward_head(self.model) is not None
        for sample in found:
            chosen = torch.arange(len(sample.ids)) if is_reward else (~sample.slots[1:]).nonzero()[:, 0] + 1
            # A batch of embeddings has no ids, and then any token serves as the target.
            self.targets[sample.row, sample.columns[chosen - int(not is_reward)]] = sample.ids[chosen].clamp(min=0)
            if len(chosen):
                self.samples.append(sample)
                self.indices.append(chosen)
                self.lengths.append(len(chosen))
        if not self.samples:
            raise Unchecked("No sample of the batch has a token to predict.")

    def _score_patched(self) -> tuple[Tensor | str, dict[str, str]]:
        """The scores, and the notice of each fix that the batch needed."""
        with notices.withheld() as withheld:
            scores = self._score(self.arguments, self.targets)
        repairs = {}
        for topic, text in withheld.said.items():
            # The user's own call will not give these notices again, since their cause is fixed or reported by then.
            if REPAIRS[topic].outside_forward if topic in REPAIRS else topic not in withheld:
                notices.say_once(topic, text)
            else:
                repairs[topic] = text
        return scores, repairs

    def _score_unpatched(self, repairs: dict[str, str]) -> Tensor | str:
        if any(REPAIRS[kind].fatal for kind in repairs.keys() & REPAIRS.keys()):
            return "it would read past the end of a tensor, so it was not run."
        with isolation.unpatched():
            return self._score(self.arguments, self.targets)

    def _score(self, arguments: dict[str, Any], targets: Tensor) -> Tensor | str:
        """The scores, or the error that the model raised."""
        try:
            with (
                isolation.restoring_rotary_state(self.model),
                isolation.within_unsloths_tables(self.model, _position_count(arguments)),
            ):
                return scoring.score(self.outer, self.model, arguments, targets)
        except torch.cuda.OutOfMemoryError:
            pass  # Raised below, so that the traceback does not keep the activations alive.
        except Exception as error:
            return describe_error(error)
        raise Unchecked("The device ran out of memory. Check a smaller batch.")

    def _score_alone(self, sample: Sample, **changes: Any) -> Tensor:
        with contextlib.ExitStack() as stack:
            stack.enter_context(frequencies.fixed_at(self.model, _position_count(sample.arguments)))
            # A placeholder that is only text is hidden from the model's search for images, and embedded as itself.
            passed = sample.arguments.get("input_ids")
            if passed is not None and not torch.equal(passed.cpu(), sample.ids[None]):
                ids = sample.ids[None].to(passed.device)
                restore = lambda _, inputs: (ids,) if inputs[0].shape == ids.shape else None  # noqa: E731
                stack.enter_context(self.model.get_input_embeddings().register_forward_pre_hook(restore))
            scores = self._score({**sample.arguments, **changes}, self.targets[sample.row, sample.columns][None])
        if isinstance(scores, str):
            raise Unchecked(f"The sample in row {sample.row} fails when it is scored alone: {scores}")
        return scores

    @contextlib.contextmanager
    def _as_reference(self) -> Iterator[None]:
        """Single samples are scored unpatched, in eval mode, and without the RoPE deltas of an earlier call."""
        with (
            isolation.unpatched(but=_NEEDED_ALONE),
            isolation.not_training(filter(backbones.is_model, self.model.modules())),
            isolation.restoring_rotary_state(self.model, clear_deltas=True),
        ):
            yield

    def _score_perturbed(self, sample: Sample, draw: int, sign: int) -> Tensor:
        with rounding.perturbed(self.model, draw, sign, _position_count(self.arguments)) as dtypes:
            scores = self._score_alone(sample)
        self.dtypes |= dtypes
        return scores

    def _references(self) -> tuple[list[Tensor], Tolerance]:
        """Each sample's scores alone, and how far rounding may move them."""
        alone = list(map(self._score_alone, self.samples))
        self._detect_ignored_positions(alone)
        perturbed = [torch.cat([self._score_perturbed(sample, 0, sign) for sample in self.samples]) for sign in (1, -1)]
        tolerance = Tolerance.from_noise((torch.stack(perturbed) - torch.cat(alone)).abs().amax(0))
        self._detect_non_causal_attention(alone, tolerance)
        if self.dtypes:  # Under autocast, the coarsest dtype is not that of the weights.
            coarsest = max(self.dtypes, key=lambda dtype: torch.finfo(dtype).eps)
            self.result = replace(self.result, dtype=_dtype_name(coarsest))
        return alone, tolerance

    def _token_errors(
        self, alone: list[Tensor], tolerance: Tolerance, scores: Tensor, counted: Tensor | int = 1
    ) -> Tensor:
        """How far each token's score is from its score alone.

        In a MoE, rounding may send a token to another expert. So a sample that seems wrong is scored again with other
        perturbations, and is right if it matches one of those passes.
        """
        errors = (scores - torch.cat(alone)).abs() * counted
        draws = range(1, rounding.FURTHER_DRAWS + 1) if rounding.has_experts(self.model) else ()
        for draw, sign in product(draws, (1, -1)):
            wrong = again = tolerance.share_used(errors, self.lengths) > 1
            # With sharded weights, ranks may round differently but must still make the same calls.
            if distributed.is_sharded(self.model):
                again = torch.stack(distributed.from_every_rank(wrong)).any(0)
            if not again.any():
                break
            redrawn = [
                self._score_perturbed(sample, draw, sign) if repeat else own
                for sample, own, repeat in zip(self.samples, alone, again, strict=True)
            ]
            others = (scores - torch.cat(redrawn)).abs() * counted
            explained = wrong & (tolerance.share_used(others, self.lengths) <= 1)
            errors = others.where(explained.repeat_interleave(torch.tensor(self.lengths, device="cpu")), errors)
        return errors

    def _detect_non_causal_attention(self, alone: list[Tensor], tolerance: Tolerance) -> None:
        """Changing a suffix must not change earlier scores. One sample is enough to test that."""
        for index, sample in enumerate(self.samples):
            if (changed := samples.with_another_suffix(sample)) is None:
                continue
            other, start = changed
            scores = list(alone)
            with contextlib.suppress(Unchecked):
                scores[index] = self._score_alone(other)
            errors = self._token_errors(alone, tolerance, torch.cat(scores), torch.cat(self.indices) < start)
            if tolerance.share_used(errors, self.lengths).max() > 1:
                text = (
                    f"Tokens see later ones: changing the end of a sample moves its earlier log-probs by up to "
                    f"{errors.max():.2g} nats. The attention is not causal, so the model can read its own answers."
                )
                self._add_fault(Finding(text, "unsloth-non-causal-attention" * bool(fast_models.decoders(self.model))))
            return

    def _detect_ignored_positions(self, alone: list[Tensor]) -> None:
        """Position ids with gaps must give other scores than consecutive ones."""
        has_rotary = any("Rotary" in type(module).__name__ for module in self.model.modules())
        for sample, scores in zip(self.samples, alone, strict=True):
            given = sample.arguments.get("position_ids")
            # The last token's position affects no score.
            if has_rotary and given is not None and given.ndim == 2 and bool((given[:, :-1].diff() != 1).any()):
                if torch.equal(scores, self._score_alone(sample, position_ids=None)):
                    self._add_fault(Finding("The model ignores gaps in position_ids.", "unsloth-ignored-position-ids"))
                return

    def _add_fault(self, fault: Finding) -> None:
        self.result = replace(self.result, faults=(*self.result.faults, fault))

    def _compared(self, patched: Tensor | str, unpatched: Tensor | str) -> Result:
        try:
            alone, tolerance = self._references()
        except Unchecked:
            # A crash of the batch, or a fault that was found directly, needs no reference.
            if not isinstance(patched, str) and not self.result.faults:
                raise
            failures = [Errors(failure=run if isinstance(run, str) else None) for run in (patched, unpatched)]
            return replace(self.result, patched=failures[0], stock=failures[1])
        mean_allowance = float(tolerance.allowance.mean())
        return replace(
            self.result,
            patched=self._errors(alone, tolerance, patched),
            stock=self._errors(alone, tolerance, unpatched),
            token_bound=tolerance.excess + mean_allowance,
            mean_bound=mean_allowance + tolerance.excess * len(self.lengths) / sum(self.lengths),
        )

    def _errors(self, alone: list[Tensor], tolerance: Tolerance, scores: Tensor | str) -> Errors:
        if isinstance(scores, str):
            return Errors(failure=scores)
        errors = self._token_errors(alone, tolerance, scores)
        used, by_sample = tolerance.share_used(errors, self.lengths), errors.split(self.lengths)
        worst = max(range(len(by_sample)), key=lambda index: (bool(used[index] > 1), float(by_sample[index].max())))
        sample, index = self.samples[worst], self.indices[worst][by_sample[worst].argmax()]
        token = int(sample.ids[index])
        place = Place(0, worst, sample.row, int(sample.columns[index]), None if token < 0 else token)
        return Errors(int((used > 1).sum()), float(by_sample[worst].max()), place, float(used.max()))


def _position_count(arguments: Mapping[str, Any]) -> int:
    positions = arguments.get("position_ids")
    return tokens_of(arguments).shape[1] if positions is None else int(positions.max()) + 1


def _findings(texts: dict[str, str]) -> tuple[Finding, ...]:
    return tuple(Finding(text, REPAIRS[kind].pages if kind in REPAIRS else "") for kind, text in texts.items())


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
