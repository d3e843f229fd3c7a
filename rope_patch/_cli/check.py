"""``rope-patch check``: runs a script until its first training batches are checked, and stops it before it saves."""

import contextlib
import json
import os
import sys
import traceback
from typing import Any, NoReturn

from torch.optim.optimizer import register_optimizer_step_pre_hook

from rope_patch._check.result import Result
from rope_patch._check.watch import BATCHES, Watch
from rope_patch._cli import run
from rope_patch._generation.logprob_gap import LogProbGap
from rope_patch._models import distributed
from rope_patch._patching.ledger import Function

_SAVERS = (
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"),
    ("transformers.trainer", "Trainer", "save_model"),
    ("peft.peft_model", "PeftModel", "save_pretrained"),
    ("torch", "", "save"),
    ("torch.distributed.checkpoint", "", "save"),
    ("safetensors.torch", "", "save_file"),
)
_LAUNCHERS = (("torch.multiprocessing", "", "spawn"), ("torch.multiprocessing", "", "start_processes"))
_OWN_RANKS = "The script starts its own ranks. Start them with `torchrun -m rope_patch check`, or check it on one."


class _Stop(BaseException):
    """Ends the script. It is no `Exception`, since a training loop may catch those."""


class _Stopper:
    """Stops the script once there is a verdict, or when it is about to save a model or start other processes."""

    def __init__(self) -> None:
        self.verdict: Result | str | None = None
        self.steps = 0
        self.watch = Watch(after_each=self._after_batch)
        self.gap: LogProbGap | None = None
        self.watch.wrap("transformers.trainer", "Trainer", "train", self._preparing_for_trainer)
        for place in _SAVERS:
            self.watch.wrap(*place, self._not_after_training)
        for place in _LAUNCHERS:
            self.watch.wrap(*place, lambda _: lambda *args, **kwargs: self._stop(_OWN_RANKS))

    def before_step(self, *_: Any) -> None:
        self.steps += 1
        # Several ranks stop here, since each reaches this point however many batches it has had.
        if distributed.several_ranks() or self.steps >= BATCHES:
            self._stop(self.verdict or self.watch.verdict(of_all_ranks=True))
        if self.gap is not None:  # The rollouts so far are from the weights before this step.
            self.gap.end_step()
            self.gap.begin_step()

    def _preparing_for_trainer(self, train: Function) -> Function:
        def prepare_and_train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            self.watch.intercept()  # Unsloth replaces `training_step` when it loads a model.
            if hasattr(trainer.args, "num_generations"):
                self.gap = LogProbGap(trainer.model, trainer.args)
                self.gap.begin_step()
            return train(trainer, *args, **kwargs)

        return prepare_and_train

    def _after_batch(self) -> None:
        verdict = self.watch.verdict(of_all_ranks=False)
        has_enough = len(self.watch.outcomes) == BATCHES and not self.watch.in_first_step
        if (has_enough or (isinstance(verdict, Result) and not verdict.ok)) and not distributed.several_ranks():
            self._stop()

    def _not_after_training(self, save: Function) -> Function:
        return lambda *args, **kwargs: self._stop() if self.watch.outcomes or self.steps else save(*args, **kwargs)

    def _stop(self, verdict: Result | str | None = None) -> NoReturn:
        self.verdict = self.verdict or verdict or self.watch.verdict(of_all_ranks=False)
        raise _Stop


def main(script: str, *arguments: str, as_json: bool, is_module: bool = False) -> int:
    stopper, failure = _Stopper(), None
    with (
        contextlib.closing(stopper.watch),
        register_optimizer_step_pre_hook(stopper.before_step),
        contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout),
    ):
        try:
            run.as_main(script, *arguments, is_module=is_module)
        except _Stop:
            pass
        except (Exception, SystemExit) as error:
            # An error after the stop comes from the script's own cleanup, and is not its fault.
            if stopper.verdict is None and not (isinstance(error, SystemExit) and not error.code):
                traceback.print_exc()
                failure = f"{type(error).__name__}: {error}"
        verdict = stopper.verdict or stopper.watch.verdict(of_all_ranks=False)
    found: dict[str, Any]
    found = verdict.to_dict() if isinstance(verdict, Result) else {"ok": None, "stock_ok": None, "unchecked": verdict}
    text = str(verdict) if isinstance(verdict, Result) else f"rope_patch.check: nothing was checked. {verdict}"
    if failure:
        found["ok"], text = False, f"{text}\nThe script FAILED with {failure}"
    if failure or os.environ.get("RANK", "0") == "0":
        print(json.dumps({**found, "script_failure": failure}, indent=1) if as_json else text, flush=True)
    return {True: 0, False: 1, None: 2}[found["ok"]]
