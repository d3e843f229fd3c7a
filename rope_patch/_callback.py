"""The plugin as a trainer callback."""

from typing import Any

from transformers import TrainerCallback

from rope_patch._api import apply
from rope_patch._check.result import Result
from rope_patch._check.watch import BATCHES, Watch
from rope_patch._errors import RopePatchError
from rope_patch._generation.logprob_gap import LogProbGap
from rope_patch._models import distributed
from rope_patch._patching.engine import engine
from rope_patch._reporting import notices, optimisations
from rope_patch._reporting.report import Report


class RopePatchCallback(TrainerCallback):
    """Applies the plugin for a trainer's model and sequence length, prints the report, and adds to the training logs.

    It needs no call to `apply`, and keeps the settings of an earlier one. It logs these values for its own process:

    - ``rope_patch/<kind>``: how many batches needed that kind of fix since training began.
    - ``rope_patch/tokens_saved``: the share of training tokens that did not have to be computed, since the last log.
    - ``rope_patch/logprob_gap``, in GRPO and RLOO: the mean absolute difference between the sampled tokens' log-probs
      in `generate` and in the training pass. A warning follows if rounding cannot explain it.

    Args:
        check: Run `rope_patch.check` on the first batches, and compare the trainer's own loss and gradients with and
            without the optimisations. If the run is wrong, raise `RopePatchError` before the weights are updated.
    """

    def __init__(self, *, check: bool = False) -> None:
        self._check, self._steps = check, 0
        self._watch: Watch | None = None
        self._gap: LogProbGap | None = None
        self._counts_at_start: dict[str, int] = {}
        self._tokens_at_last_log = optimisations.tokens.copy()

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        # Patched this early, since `evaluate` may be called before `train`.
        _patch(args, model)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        # Patched again, since Liger patches the model in `train`, and `add_callback` skips the event above.
        report = _patch(args, model)
        self._counts_at_start = notices.repair_counts()
        self._tokens_at_last_log = optimisations.tokens.copy()
        if state.is_world_process_zero:
            print(report, flush=True)
        if self._watch is not None:  # The previous run failed during its first batches.
            self._watch.close()
        self._watch, self._steps = Watch(model) if self._check else None, 0
        self._gap = LogProbGap(model, args) if hasattr(args, "num_generations") else None

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._gap is not None:
            self._gap.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._gap is not None:
            self._gap.end_step()

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._conclude(state, is_last_chance=False)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._steps += 1
        self._conclude(state, is_last_chance=self._steps >= BATCHES)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._conclude(state, is_last_chance=True)

    def _conclude(self, state: Any, is_last_chance: bool) -> None:
        """End the check once it has a verdict. Every rank calls this at the same times, so all raise together."""
        if self._watch is None:
            return
        verdict = self._watch.verdict(of_all_ranks=True)
        is_wrong = isinstance(verdict, Result) and not verdict.ok
        # Model calls are counted and not micro-batches, since merged micro-batches share one call.
        has_enough = max(distributed.from_every_rank(len(self._watch.outcomes))) >= BATCHES
        if not (is_wrong or has_enough or is_last_chance):
            return
        self._watch.close()
        self._watch = None
        if is_wrong:
            raise RopePatchError(f"{verdict}\nTraining was stopped. To train all the same, leave out check=True.")
        if isinstance(verdict, str):
            notices.say_once(
                "unchecked", f"check=True compared no batch with its samples, and training goes on. {verdict}"
            )
        elif state.is_world_process_zero:
            print(verdict, flush=True)

    def _repair_logs(self) -> dict[str, float]:
        counts = notices.repair_counts().items()
        logs: dict[str, float] = {kind: count - self._counts_at_start.get(kind, 0) for kind, count in counts}
        if (saved := optimisations.share_saved(self._tokens_at_last_log)) is not None:
            logs["tokens_saved"] = saved
        if self._gap is not None and (gap := self._gap.take_mean()) is not None:
            logs["logprob_gap"] = gap
        self._tokens_at_last_log = optimisations.tokens.copy()
        return {f"rope_patch/{name}": value for name, value in logs.items()}


def _patch(args: Any, model: Any) -> Report:
    def length(name: str) -> int:
        return getattr(args, name, None) or 0

    # This is only a lower bound if prompts have no limit, so a greater length that the user has set is kept.
    longest = max(
        length("max_length"),
        length("max_seq_length"),
        length("max_prompt_length") + length("max_completion_length"),
        engine.settings.max_seq_length or 0,
    )
    return apply(model, max_seq_length=longest or None)
