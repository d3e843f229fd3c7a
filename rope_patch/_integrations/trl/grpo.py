"""Hooks for GRPOTrainer and RLOOTrainer, which give the model each row's media and where its completion starts."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

import torch

from rope_patch._batch.arguments import TYPES
from rope_patch._batch.media import SECONDS, VIDEO
from rope_patch._errors import RopePatchError
from rope_patch._forward import context
from rope_patch._integrations.transformers.vision import processor
from rope_patch._integrations.trl import paligemma, row_images, rows, scan, videos
from rope_patch._integrations.trl.collators import can_gather_media, keep_media_columns
from rope_patch._integrations.trl.models import adapter_of, multimodal_model
from rope_patch._models import adapters
from rope_patch._patching import Ledger, NotNeeded, argument_binder, parameter_names, require
from rope_patch._patching.ledger import Function

# In a batch: for each row, a list with the tensors of each of its videos. TRL shuffles and splits it like any list.
ROW_VIDEOS = "row_videos"
_VIDEO_KEYS = (VIDEO.pixels, VIDEO.grids, SECONDS)
_OTHER_GENERATORS = ("use_vllm", "use_transformers_paged", "rollout_func", "environment_factories", "tools")

# The videos or images of each row that is being scored. TRL's scoring methods have no argument for them.
_scored: ContextVar[Sequence[Sequence[Mapping[str, torch.Tensor]]] | None] = ContextVar("scored", default=None)


def install(name: str, module: ModuleType, ledger: Ledger) -> None:
    trainer = require(module, name)
    if name == "RLOOTrainer" and not hasattr(trainer, "_generate_and_score_completions"):
        raise NotNeeded("this release's RLOOTrainer takes no images")
    wrappers: dict[str, Callable[[Function], Function]] = {
        "__init__": partial(refuse_videos_at_once, _cannot_carry_videos),
        "_set_signature_columns_if_needed": keep_media_columns,
        "_generate_and_score_completions": _generate_with_media,
        "_calculate_rewards": _rewards_without_videos,
        "_get_per_token_logps_and_entropies": score_completions_as_text,
    }
    for method, build in wrappers.items():
        require(trainer, method)
        ledger.wrap(trainer, method, build)
    ledger.around(trainer, "compute_loss", _scoring_row_media, "inputs")
    if hasattr(trainer, "_tokenize_prompts"):
        ledger.wrap(trainer, "_tokenize_prompts", row_images.tokenizing_for_other_processors)
    # Older releases compute Liger's loss from here.
    if hasattr(trainer, "_get_last_hidden_state"):
        ledger.wrap(trainer, "_get_last_hidden_state", score_completions_as_text)


def refuse_videos_at_once(refusal_for: Callable[[Any], RopePatchError | None], original: Function) -> Function:
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        refusal = processor.is_patched(self.processing_class) and refusal_for(self)
        if refusal and scan.holds([self.train_dataset, self.eval_dataset], ["video"]):
            raise refusal

    return init


def _cannot_carry_videos(trainer: Any) -> RopePatchError | None:
    if option := next((name for name in _OTHER_GENERATORS if getattr(trainer, name, None)), None):
        return RopePatchError(
            f"The dataset has videos, and TRL cannot generate from them with {option}. Train without that, or give "
            "the frames as images."
        )
    return None


def _generate_with_media(original: Function) -> Function:
    def generate_and_score(self: Any, inputs: list[dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
        if not can_gather_media(own := self.processing_class, inputs):
            return original(self, inputs, *args, **kwargs)
        normal = rows.normalise_prompts(inputs)
        paligemma.require_images(own, normal)
        if any(row["videos"] for row in normal) and (refusal := _cannot_carry_videos(self)):
            raise refusal
        clips = videos.decode(own, normal)
        distinct = {id(clip): clip for clip in itertools.chain(*clips)}
        tensors = {key: _video_tensors(own, clip) for key, clip in distinct.items()}
        row_videos = [[tensors[id(clip)] for clip in row] for row in clips] if tensors else None
        with processor.with_videos(own, clips), _scoring(row_videos):
            output = original(self, rows_for_trl(self, inputs, normal), *args, **kwargs)
        if (adapter := adapter_of(self.model)) is not None and adapter.mrope is None:
            return row_images.with_row_images(self.model, adapter, output)
        return output if row_videos is None else {**output, ROW_VIDEOS: row_videos}

    return generate_and_score


def _video_tensors(own: Any, clip: processor.Clip) -> dict[str, torch.Tensor]:
    with processor.with_videos(own, [[clip]]):
        output = own(text=[own.video_token], return_tensors="pt")
    return {key: torch.as_tensor(output[key]) for key in _VIDEO_KEYS if key in output}


def rows_for_trl(trainer: Any, given: list[dict[str, Any]], normal: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the rows to give to TRL. Reward functions see every column, so only `prompt` and `images` change."""
    from accelerate.utils import gather_object

    here = any(row["images"] for row in normal)
    # TRL gathers images only on ranks where some row's list is not `[]`, and those then wait for the rest.
    elsewhere = trainer.accelerator.num_processes > 1 and any(gather_object([here])) and not here
    # With one image in each row's `image`, or none anywhere, TRL needs no such column.
    as_trl_reads = [[id(row["image"])] if "image" in row else [] for row in given]
    keep = "images" in given[0] or as_trl_reads != [list(map(id, row["images"])) for row in normal]
    keys = ("prompt", "images") if keep else ("prompt",)
    rest = {"images": ()} if elsewhere else {}
    return [
        {**old, **{key: new[key] for key in keys if key in new}, **rest} for old, new in zip(given, normal, strict=True)
    ]


def _rewards_without_videos(original: Function) -> Function:
    """A reward function may call the same processor, and must not be given the rows' videos."""

    def calculate_rewards(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with processor.with_videos(self.processing_class, []), _scoring(None):
            return original(self, *args, **kwargs)

    return calculate_rewards


def _scoring_row_media(trainer: Any, arguments: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    return _scoring(arguments["inputs"].get(ROW_VIDEOS) or arguments["inputs"].get(row_images.KEY))


@contextlib.contextmanager
def _scoring(row_media: Any) -> Iterator[None]:
    token = _scored.set(row_media)
    try:
        yield
    finally:
        _scored.reset(token)


def score_completions_as_text(original: Function) -> Function:
    names, bind = parameter_names(original), argument_binder(original, "input_ids", "logits_to_keep")

    def score(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs, adapter, row_media = bind(args, kwargs), adapter_of(self.model), _scored.get()
        if adapter is not None and TYPES not in names:
            kwargs.pop(TYPES, None)
        # TRL splits the images of an M-RoPE family by their grids, so only their videos are assigned here.
        adapter = adapter if adapter is not None and adapter.mrope is None else None
        input_ids, prompt_length = inputs["input_ids"], inputs["input_ids"].shape[1] - inputs["logits_to_keep"]
        # Tools may return images, whose placeholders then follow the prompt.
        has_tools = bool(getattr(self, "tools", None) or getattr(self, "environment_factories", None))
        if adapter is not None and "labels" not in names:
            kwargs.pop("labels", None)
        if adapter is not None and row_media is None and (kwargs.keys() - names or row_images.are_uneven(kwargs)):
            row_media = row_images.by_row_of(
                self.model, adapter, kwargs, input_ids[:, : None if has_tools else prompt_length]
            )
        with contextlib.ExitStack() as stack:
            stack.enter_context(context.updated(prompt_length=prompt_length, tools_return_images=has_tools))
            if row_media is not None:
                replaced = _VIDEO_KEYS if adapter is None else adapters.IMAGE_KEYS
                kwargs = {key: value for key, value in kwargs.items() if key not in replaced}
                stack.enter_context(_assigning_by_row(inputs[names[0]], row_media, input_ids))
            return original(self, *args, **kwargs)

    return score


def _assigning_by_row(model: Any, row_media: Sequence[Any], input_ids: torch.Tensor) -> Any:
    if len(row_media) != len(input_ids):
        raise RopePatchError(
            f"The trainer scores {len(input_ids)} rows of a batch that has videos or images for {len(row_media)}. "
            f"Whatever adds or drops rows must do the same to the batch's {ROW_VIDEOS!r} or {row_images.KEY!r}."
        )

    def of_rows(chunk: range) -> dict[str, Any]:
        joined = adapters.join(item for row in chunk for item in row_media[row])
        return {key: value.to(input_ids.device) for key, value in joined.items()}

    return assigning_media(multimodal_model(model), of_rows)


def assigning_media(model: torch.nn.Module, of_rows: Callable[[range], Mapping[str, Any]]) -> Any:
    """A context in which the model is called on chunks of rows, in order, and each call gains its own rows' media."""
    end = 0

    def assign(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        nonlocal end
        start, end = end, end + len(args[0] if args else kwargs["input_ids"])
        return args, {**kwargs, **of_rows(range(start, end))}

    # `check` makes calls of its own, which must not use up any rows.
    vars(assign)["upcoming_media"] = lambda rows: of_rows(range(end, end + rows))
    return model.register_forward_pre_hook(assign, with_kwargs=True)
