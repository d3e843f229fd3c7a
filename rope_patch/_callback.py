"""The plugin as a trainer callback."""

from typing import Any

from transformers import TrainerCallback

from rope_patch._api import apply
from rope_patch._check.result import Result
from rope_patch._check.watch import BATCHES, Watch
from rope_patch._errors import RopePatchError
from rope_patch._generation.logprob_gap import LogProbGap
from rope_patch._patching.engine import engine
from rope_patch._reporting import notices, optimisations
from rope_patch._reporting.report import Report


class RopePatchCallback(TrainerCallback):
    """Patches for a trainer's model and length, prints the report, and logs how many batches were repaired.

    It needs no call to `apply`, and keeps the settings of one that was made. Each training log gains
    ``rope_patch/<kind>``: this process's repairs of that kind since training began, and
    ``rope_patch/tokens_saved``: the share of its tokens that did not have to be computed, since the last log.
    Under GRPO and RLOO it also gains ``rope_patch/logprob_gap``: the mean absolute difference between the sampled
    tokens' log-probs in `generate` and in the training pass. A warning follows if that exceeds rounding.

    Args:
        check: Run `rope_patch.check` on the first micro-batches, and raise `RopePatchError` if the run is wrong.
    """

    def __init__(self, *, check: bool = False) -> None:
        self._check, self._batches_left = check, 0
        self._watch: Watch | None = None
        self._gap: LogProbGap | None = None
        self._counts_at_start: dict[str, int] = {}
        self._tokens_at_last_log = optimisations.tokens.copy()

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        # Already here, since `evaluate` may come before `train`.
        _patch(args, model)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        # Again, since `train` lets others patch, such as Liger, and `add_callback` skips the event above.
        report = _patch(args, model)
        self._counts_at_start = notices.repair_counts()
        self._tokens_at_last_log = optimisations.tokens.copy()
        if state.is_world_process_zero:
            print(report, flush=True)
        if self._watch is not None:  # the last run failed in its first batches
            self._watch.close()
        self._watch, self._batches_left = Watch(model) if self._check else None, BATCHES
        self._gap = LogProbGap(model, args) if hasattr(args, "num_generations") else None

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._gap is not None:
            self._gap.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._gap is not None:
            self._gap.end_step()

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Every rank comes here after each micro-batch, so all of them raise together.
        if self._watch is None:
            return
        verdict = self._watch.verdict(of_all_ranks=True)
        is_wrong = isinstance(verdict, Result) and not verdict.ok
        self._batches_left -= 1
        if self._batches_left and not is_wrong:
            return
        self._watch.close()
        self._watch = None
        if is_wrong:
            raise RopePatchError(f"{verdict}\nTo train all the same, leave out check=True.")
        if isinstance(verdict, str):
            notices.say_once("unchecked", f"check=True checked nothing. {verdict}")
        elif state.is_world_process_zero:
            print(verdict, flush=True)

    on_pre_optimizer_step = on_substep_end

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._batches_left = 1
        self.on_substep_end(args, state, control)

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

    # Where prompts have no limit this is only a lower bound, so it never replaces a greater length of the user's.
    longest = max(
        length("max_length"),
        length("max_seq_length"),
        length("max_prompt_length") + length("max_completion_length"),
        engine.settings.max_seq_length or 0,
    )
    return apply(model, max_seq_length=longest or None)
