"""Checks the first training batches on their way into a model, whatever trainer or loop sends them."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import wrapt

from rope_patch._batch.arguments import tokens_of
from rope_patch._check import scoring
from rope_patch._check.comparison import check_collated
from rope_patch._check.result import Finding, Result, Unchecked, combined
from rope_patch._generation import logprob_gap
from rope_patch._models import backbones, distributed
from rope_patch._patching import Ledger
from rope_patch._patching.ledger import Function
from rope_patch._rotary import sample_lengths
from rope_patch._rotary.settings import read_scaling

BATCHES = 3
# Only the outermost call counts. PEFT calls its model's forward directly, and DataParallel calls copies in threads.
_WAYS_IN = (
    ("transformers.modeling_utils", "PreTrainedModel", "__call__"),
    ("peft.tuners.tuners_utils", "BaseTuner", "forward"),
    ("torch.nn", "DataParallel", "forward"),
)


class Watch:
    """From when it is made until it is closed.

    Args:
        model: Watch only this one.
        after_each: Called once a batch has been checked, before the model gets it.
    """

    def __init__(self, model: Any = None, after_each: Callable[[], None] = lambda: None) -> None:
        # For each batch, its result or why it has none.
        self.outcomes: list[Result | str] = []
        self._only, self._after_each = model, after_each
        self._ledger, self._is_open, self._inside = Ledger(), True, False
        self._models = weakref.WeakSet(() if model is None else filter(backbones.is_model, model.modules()))
        self._trainer: Any = None
        self._rollouts: tuple[str, bool] | None = None
        self._cover_ways_in()
        self.wrap("transformers.trainer", "Trainer", "compute_loss_context_manager", self._noting_the_trainer)
        self.wrap("rope_patch._patching.engine", "Engine", "apply", self._staying_on_top)
        if model is None:
            self.wrap("transformers.modeling_utils", "PreTrainedModel", "post_init", self._remembering)

    def wrap(self, module: str, owner: str, name: str, build: Callable[[Function], Function]) -> None:
        """Wrap a method, or with no owner a function, now or when its module is imported."""

        def install(imported: Any) -> None:
            holder = getattr(imported, owner) if owner else imported
            if self._is_open and not any(site.ours is vars(holder).get(name) for site in self._ledger.sites):
                self._ledger.wrap(holder, name, build)

        wrapt.register_post_import_hook(install, module)

    def close(self) -> None:
        self._is_open, self._only, self._trainer = False, None, None
        self._ledger.undo()

    def verdict(self, of_all_ranks: bool) -> Result | str:
        """The result so far, or why there is none."""
        own = tuple(self._with_rollouts(outcome) for outcome in self.outcomes)
        # Ranks that share their weights have checked the same batches.
        outcomes = [
            each for rank in dict.fromkeys(distributed.from_every_rank(own) if of_all_ranks else [own]) for each in rank
        ]
        reasons = list(dict.fromkeys(each for each in outcomes if isinstance(each, str)))
        if not (results := [each for each in outcomes if isinstance(each, Result)]):
            return " ".join(reasons) or "No model of transformers was given a batch with gradients on."
        result = combined(results)
        return replace(
            result, notes=(*result.notes, *(Finding(f"A batch was not checked. {each}") for each in reasons))
        )

    def _with_rollouts(self, outcome: Result | str) -> Result | str:
        gap = None if self._trainer is None else logprob_gap.running_for(self._trainer.model)
        # The latest is kept, since the gap is forgotten at each log.
        self._rollouts = (gap and gap.verdict()) or self._rollouts
        if isinstance(outcome, str) or self._rollouts is None:
            return outcome
        text, is_fault = self._rollouts
        if is_fault:
            return replace(outcome, faults=(*outcome.faults, Finding(f"The {text}")))
        return replace(outcome, notes=(*outcome.notes, Finding(f"The {text}")))

    def _cover_ways_in(self) -> None:
        for place in _WAYS_IN:
            self.wrap(*place, self._checking)

    def _staying_on_top(self, apply: Function) -> Function:
        """A patch that is put in later, as after `revert`, would take the calls before they are checked."""

        def apply_and_cover(*args: Any, **kwargs: Any) -> None:
            apply(*args, **kwargs)
            self._cover_ways_in()

        return apply_and_cover

    def _noting_the_trainer(self, method: Function) -> Function:
        def note(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            self._trainer = trainer
            return method(trainer, *args, **kwargs)

        return note

    def _remembering(self, post_init: Function) -> Function:
        def remember(model: Any, *args: Any, **kwargs: Any) -> Any:
            self._models.add(model)
            return post_init(model, *args, **kwargs)

        return remember

    def _checking(self, original: Function) -> Function:
        @torch.compiler.disable(recursive=False)
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Some trainers route their loss through the model's `__call__`, with arguments of their own.
            if self._inside or (args and not isinstance(args[0], torch.Tensor | None)):
                return original(module, *args, **kwargs)
            self._inside = True
            try:
                if torch.is_grad_enabled():
                    look_at(module, args, kwargs)
                return original(module, *args, **kwargs)
            finally:
                self._inside = False

        look_at = torch.compiler.disable(self._look_at)
        return call

    def _look_at(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        model: Any = next(filter(backbones.is_model, module.modules()), None)
        if model is None or (self._only is not None and model not in self._models):
            return
        arguments = backbones.named_arguments(model, args, kwargs)
        if tokens_of(arguments) is None:
            return
        if not scoring.has_head(model):
            # A fused loss calls the layers, and applies the head by itself.
            owners = (each for each in self._models if scoring.has_head(each) and model in each.modules())
            module = next(owners, module)
        if len(self.outcomes) < BATCHES:
            try:
                _require_own_frequencies(model, arguments)
                self.outcomes.append(check_collated(module, arguments, getattr(self._trainer, "data_collator", None)))
            except Unchecked as reason:
                self.outcomes.append(str(reason))
            except Exception as error:
                # The other ranks would wait for this one in the middle of their check.
                if distributed.is_sharded(module):
                    raise
                self.outcomes.append(f"The check itself failed with {error!r}.")
        self._after_each()


def _require_own_frequencies(model: Any, arguments: dict[str, Any]) -> None:
    if sample_lengths.are_shared() and read_scaling(model.config).regime(tokens_of(arguments).shape[1]):
        raise Unchecked(
            "Its rows have the LongRoPE frequencies of the longest, as their rollouts had, so they may differ from "
            "the samples alone."
        )
