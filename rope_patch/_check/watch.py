"""Checks the first training batches on their way into a model, whatever trainer or loop sends them."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import wrapt
from torch.utils.hooks import RemovableHandle

from rope_patch._batch.arguments import tokens_of
from rope_patch._check import scoring, trainer_step
from rope_patch._check.batch import check_collated
from rope_patch._check.result import Errors, Finding, Result, Unchecked, combined
from rope_patch._forward import support
from rope_patch._generation import logprob_gap
from rope_patch._models import backbones, distributed
from rope_patch._models.code_origin import describe
from rope_patch._patching import Ledger
from rope_patch._patching.ledger import Function
from rope_patch._reporting import notices
from rope_patch._rotary import sample_lengths
from rope_patch._rotary.settings import read_scaling

BATCHES = 3
# Only the outermost of these calls is checked. PEFT skips its model's `__call__`, and DataParallel calls replicas.
_MODEL_CALLS = (
    ("transformers.modeling_utils", "PreTrainedModel", "__call__"),
    ("peft.tuners.tuners_utils", "BaseTuner", "forward"),
    ("torch.nn", "DataParallel", "forward"),
)


class Watch:
    """Intercepts model calls and a trainer's first step, from when it is created until it is closed.

    Args:
        model: The only model to check. By default, any model is.
        after_each: Called once a batch has been checked, before the model gets it.
    """

    def __init__(self, model: Any = None, after_each: Callable[[], None] = lambda: None) -> None:
        # For each batch, its result or why it has none.
        self.outcomes: list[Result | str] = []
        self._only, self._after_each = model, after_each
        # Whether a trainer's first `training_step` is running, after which its loss is compared.
        self.in_first_step = False
        self._ledger, self._is_open, self._inside = Ledger(), True, False
        self._models = weakref.WeakSet(() if model is None else filter(backbones.is_model, model.modules()))
        self._trainer: Any = None
        # Hooks with this id or a higher one were registered while the trainer computed its current loss.
        self._first_new_hook = float("inf")
        # What was found about the trainer's "step" and its "rollouts", and whether that is a fault.
        self._findings: dict[str, tuple[Finding, bool] | None] = {}
        self.intercept()
        self.wrap("transformers.trainer", "Trainer", "compute_loss_context_manager", self._noting_the_trainer)
        self.wrap("rope_patch._patching.engine", "Engine", "apply", self._staying_on_top)
        if model is None:
            self.wrap("transformers.modeling_utils", "PreTrainedModel", "post_init", self._remembering)

    def wrap(self, module: str, owner: str, name: str, build: Callable[[Function], Function]) -> None:
        """Wrap a method, or a function if `owner` is empty, as soon as its module is imported."""

        def install(imported: Any) -> None:
            holder = getattr(imported, owner) if owner else imported
            if self._is_open and not any(site.ours is vars(holder).get(name) for site in self._ledger.sites):
                self._ledger.wrap(holder, name, build)

        wrapt.register_post_import_hook(install, module)

    def intercept(self) -> None:
        """Put the wrappers in place, or back on top of those that other code has added since."""
        for place in _MODEL_CALLS:
            self.wrap(*place, self._checking)
        self.wrap("transformers.trainer", "Trainer", "training_step", self._comparing_the_first_step)

    def close(self) -> None:
        self._is_open, self._only, self._trainer = False, None, None
        self._ledger.undo()

    def verdict(self, of_all_ranks: bool) -> Result | str:
        """The result so far, or why there is none."""
        gap = None if self._trainer is None else logprob_gap.running_for(self._trainer.model)
        # The latest gap is kept, since it is reset at each log.
        if gap is not None and (rollouts := gap.verdict()):
            self._findings["rollouts"] = Finding(f"The {rollouts[0]}"), rollouts[1]
        own = tuple(self.outcomes), tuple(self._findings.items())
        ranks = distributed.from_every_rank(own) if of_all_ranks else [own]
        # Ranks with sharded weights have checked the same batches, which count once.
        outcomes = [outcome for of_rank in dict.fromkeys(rank[0] for rank in ranks) for outcome in of_rank]
        # One finding on each topic is enough, and a fault on any rank comes first.
        findings: dict[str, tuple[Finding, bool]] = {}
        for topic, found in (item for _, items in ranks for item in items):
            if found is not None and (topic not in findings or found[1] > findings[topic][1]):
                findings[topic] = found
        faults = {topic: finding for topic, (finding, is_fault) in findings.items() if is_fault}
        reasons = list(dict.fromkeys(outcome for outcome in outcomes if isinstance(outcome, str)))
        notes = [finding for finding, is_fault in findings.values() if not is_fault]
        if results := [outcome for outcome in outcomes if isinstance(outcome, Result)]:
            result = combined(results)
        elif reasons and "step" in faults:
            result = Result(type(self._trainer.model).__name__, "", Errors(), Errors(), batches=0)
        elif reasons:
            return " ".join([*reasons, *(finding.text for finding, _ in findings.values())])
        else:
            return "No model of transformers was given a batch with gradients on."
        notes += [Finding(f"A batch was not checked. {reason}") for reason in reasons]
        return replace(
            result,
            # Wrong rollouts may be wrong unpatched too, while a wrong step is due to the optimisations.
            faults=(*result.faults, *filter(None, [faults.get("rollouts")])),
            mismatches=(*result.mismatches, *filter(None, [faults.get("step")])),
            notes=(*result.notes, *notes),
        )

    def _staying_on_top(self, apply: Function) -> Function:
        """A patch that is installed later, as after `revert`, would get the calls before they are checked."""

        def apply_and_intercept(*args: Any, **kwargs: Any) -> None:
            apply(*args, **kwargs)
            self.intercept()

        return apply_and_intercept

    def _comparing_the_first_step(self, training_step: Function) -> Function:
        def step(trainer: Any, model: Any, inputs: Any, num_items_in_batch: Any = None, **kwargs: Any) -> Any:
            is_watched = self._only is None or self._only is trainer.model
            if not is_watched or self.in_first_step or "step" in self._findings:
                return training_step(trainer, model, inputs, num_items_in_batch, **kwargs)
            self.in_first_step = True
            try:
                loss = training_step(trainer, model, inputs, num_items_in_batch, **kwargs)
                self._inside = True
                self._findings["step"] = trainer_step.check_step(trainer, inputs, num_items_in_batch)
                return loss
            finally:
                self.in_first_step = self._inside = False

        return step

    def _noting_the_trainer(self, method: Function) -> Function:
        def note(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            self._trainer, self._first_new_hook = trainer, RemovableHandle.next_id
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
            # Some trainers send their loss through the model's `__call__`, with arguments of their own.
            if self._inside or (args and not isinstance(args[0], torch.Tensor | None)):
                return original(module, *args, **kwargs)
            self._inside = True
            try:
                if torch.is_grad_enabled():
                    check_call(module, args, kwargs)
                return original(module, *args, **kwargs)
            finally:
                self._inside = False

        check_call = torch.compiler.disable(self._check_call)
        return call

    def _check_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        model: Any = next(filter(backbones.is_model, module.modules()), None)
        if model is None or (self._only is not None and model not in self._models):
            return
        arguments = backbones.named_arguments(model, args, kwargs)
        if tokens_of(arguments) is None:
            return
        if not scoring.has_head(model):
            # A fused loss calls the backbone and applies the head itself, so the model with that head is checked.
            owners = (owner for owner in self._models if scoring.has_head(owner) and model in owner.modules())
            module = next(owners, module)
        if len(self.outcomes) < BATCHES:
            try:
                _require_own_frequencies(model, arguments)
                with _without_new_hooks(module, self._first_new_hook, len(tokens_of(arguments))) as media:
                    collator = getattr(self._trainer, "data_collator", None)
                    self.outcomes.append(check_collated(module, {**arguments, **media}, collator))
            except Unchecked as reason:
                self.outcomes.append(str(reason))
            except Exception as error:
                # The other ranks would wait for this one in the middle of their check.
                if distributed.is_sharded(module):
                    raise
                self.outcomes.append(f"The check itself failed with {error!r}.")
        self._after_each()


@contextlib.contextmanager
def _without_new_hooks(model: Any, first_id: float, rows: int) -> Iterator[dict[str, Any]]:
    """A hook that lasts for one loss expects that loss's calls only. Yields the media that the plugin's hook adds."""
    media: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        for hooks in (hooks for part in model.modules() for hooks in (part._forward_pre_hooks, part._forward_hooks)):
            for key, hook in [(key, hook) for key, hook in hooks.items() if key >= first_id]:
                if hasattr(hook, "upcoming_media"):
                    with notices.withheld():
                        media.update(hook.upcoming_media(rows))
                    stack.callback(hooks.__setitem__, key, hook)
                    hooks[key] = lambda *_: None
                elif not support._KNOWN_HOOKS.match(name := describe(hook)):
                    raise Unchecked(
                        f"The hook {name.replace(' ', '.')} was added for this call, and would get the check's calls "
                        "too. Pass a batch to rope_patch.check(model, batch) instead."
                    )
        yield media


def _require_own_frequencies(model: Any, arguments: dict[str, Any]) -> None:
    if sample_lengths.are_shared() and read_scaling(model.config).regime(tokens_of(arguments).shape[1]):
        raise Unchecked(
            "To match their rollouts, all its rows use the LongRoPE frequencies of the longest. They are therefore "
            "expected to differ from the samples alone."
        )
