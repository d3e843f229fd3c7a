"""RewardTrainer and OnlineDPOTrainer, which carry few or none of a dataset's media. That is said, not repaired."""

from functools import partial
from types import ModuleType
from typing import Any

from rope_patch._forward import context
from rope_patch._integrations.trl import scan
from rope_patch._patching import Ledger, parameter_names, require
from rope_patch._patching.ledger import Function
from rope_patch._reporting import notices


def install_reward(module: ModuleType, ledger: Ledger) -> None:
    advice = "RewardTrainer leaves out the dataset's images and videos: the reward model learns from the text alone."
    ledger.wrap(require(module, "RewardTrainer"), "__init__", partial(_say_so, advice, None))


def install_online_dpo(module: ModuleType, ledger: Ledger) -> None:
    trainer = require(module, "OnlineDPOTrainer")
    advice = (
        "OnlineDPOTrainer takes one image a row, from a column named 'image', and leaves out this dataset's media. "
        "Move them there, or use GRPOTrainer or RLOOTrainer."
    )
    ledger.wrap(trainer, "__init__", partial(_say_so, advice, "image"))
    require(trainer, "_forward")
    ledger.wrap(trainer, "_forward", _score_completions_as_text)


def _say_so(advice: str, column_taken: str | None, original: Function) -> Function:
    names = parameter_names(original)

    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        dataset = dict(zip(names, args, strict=False), **kwargs).get("train_dataset")
        takes_images = dataset is not None and column_taken in next(iter(dataset), {})
        if scan.holds([dataset], ["video"] if takes_images else ["image", "video"]):
            notices.say_once(advice, advice)
        original(self, *args, **kwargs)

    return init


def _score_completions_as_text(original: Function) -> Function:
    names = parameter_names(original, "prompt_ids", "completion_ids")

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        columns = given["prompt_ids"].shape[1]
        if not given.get("vision_inputs"):  # TRL then cuts the prompt to fit
            columns = min(columns, max(self.max_length - given["completion_ids"].shape[1], 0))
        with context.updated(prompt_length=columns):
            return original(self, *args, **kwargs)

    return forward
